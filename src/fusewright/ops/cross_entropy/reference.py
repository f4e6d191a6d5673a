import torch
from torch import Tensor

from fusewright.runtime.layout import upcast
from fusewright.runtime.op import can_read_values


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, softcap: float | None
) -> tuple[Tensor, ...]:
    losses, lse = row_losses(logits, target, ignore_index, smoothing, softcap)
    loss, divisor = reduce_losses(losses, target, ignore_index, reduction)
    return loss, lse, divisor


def row_losses(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    active, labels, nan_if_invalid = _labels(target, logits.shape[-1], ignore_index)
    z = _apply_softcap(logits, softcap)
    row_max = z.detach().amax(-1, keepdim=True)
    if not (can_read_values(z) and row_max.isfinite().all()):  # an ignored row may hold NaN or infinity
        z, row_max = z.masked_fill(~active, 0), row_max.masked_fill(~active, 0)
    log_p = z.log_softmax(-1)
    losses = -log_p.gather(-1, labels)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(-1, keepdim=True)
    lse = torch.cat([row_max, -log_p.detach().amax(-1, keepdim=True)], -1)
    return (losses * nan_if_invalid).masked_fill(~active, 0)[..., 0], lse


def reduce_losses(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> tuple[Tensor, Tensor]:
    """The reduced loss, and its divisor."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(), losses.new_ones(())
    divisor = (target.long() != ignore_index).sum().clamp(min=1).to(losses.dtype)
    return losses.sum() / divisor, divisor


def gradient(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float,
    softcap: float | None, lse: Tensor, divisor: Tensor, grad: Tensor,
) -> Tensor:  # fmt: skip
    dz = logit_grads(logits, target, ignore_index, smoothing, softcap)
    return (dz * (grad / divisor)[..., None]).to(logits.dtype)


def logit_grads(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> Tensor:
    """The gradient of each row's unreduced loss."""
    num_classes, z = logits.shape[-1], _apply_softcap(logits, softcap)
    active, labels, nan_if_invalid = _labels(target, num_classes, ignore_index)
    dz = z.softmax(-1).scatter_add(-1, labels, z.new_full(labels.shape, smoothing - 1))
    dz = dz - smoothing / num_classes
    if softcap is not None:
        dz = dz * (1 - (z / softcap).square())
    return (dz * nan_if_invalid).masked_fill(~active, 0)


def _apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    return upcast(logits) if softcap is None else softcap * (upcast(logits) / softcap).tanh()


def _labels(target: Tensor, num_classes: int, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each `[..., 1]`: whether the row is not ignored, its clamped label, and 1, or NaN for a bad label."""
    target = target.long()[..., None]
    active, labels = target != ignore_index, target.clamp(0, num_classes - 1)
    return active, labels, torch.where(active & (labels != target), torch.nan, 1.0)
