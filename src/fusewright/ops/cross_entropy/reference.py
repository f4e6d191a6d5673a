from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.layout import upcast
from fusewright.runtime.op import can_read_values


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, softcap: float | None
) -> tuple[Tensor, ...]:
    losses, record = row_losses(logits, target, ignore_index, smoothing, softcap)
    loss, divisor = reduced(losses, target, ignore_index, reduction)
    return loss, record, divisor


def row_losses(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    counted, labels, poison = _labels(target, logits.shape[-1], ignore_index)
    z = _capped(logits, softcap)
    peak = z.detach().amax(-1, keepdim=True)
    if not (can_read_values(z) and peak.isfinite().all()):  # an ignored row may hold anything
        z, peak = z.masked_fill(~counted, 0), peak.masked_fill(~counted, 0)
    log_p = z.log_softmax(-1)
    losses = -log_p.gather(-1, labels)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(-1, keepdim=True)
    record = torch.cat([peak, -log_p.detach().amax(-1, keepdim=True)], -1)
    return (losses * poison).masked_fill(~counted, 0)[..., 0], record


def reduced(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss, and what it was divided by."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(), losses.new_ones(())
    divisor = (target.long() != ignore_index).sum().clamp(min=1).to(losses.dtype)
    return losses.sum() / divisor, divisor


def gradient(logits: Tensor, target: Tensor, *rest: Any) -> Tensor:
    ignore_index, _, smoothing, softcap, _, divisor, grad = rest
    found = slopes(logits, target, ignore_index, smoothing, softcap)
    return (found * (grad / divisor)[..., None]).to(logits.dtype)


def slopes(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> Tensor:
    """The gradient of each row's own loss."""
    classes, z = logits.shape[-1], _capped(logits, softcap)
    counted, labels, poison = _labels(target, classes, ignore_index)
    found = z.softmax(-1).scatter_add(-1, labels, z.new_full(labels.shape, smoothing - 1))
    found = found - smoothing / classes
    if softcap is not None:
        found = found * (1 - (z / softcap).square())
    return (found * poison).masked_fill(~counted, 0)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return upcast(logits) if softcap is None else softcap * (upcast(logits) / softcap).tanh()


def _labels(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """As columns: whether each counts, a label that is safe to index with, and 1, or NaN if it was not."""
    target = target.long()[..., None]
    counted, labels = target != ignore_index, target.clamp(0, classes - 1)
    return counted, labels, torch.where(counted & (labels != target), torch.nan, 1.0)
