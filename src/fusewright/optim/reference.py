"""The step in plain PyTorch, a tensor at a time."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.ops.common.hashing.reference import STEP, mix
from fusewright.runtime.layout import upcast, upcast_all

if TYPE_CHECKING:
    from fusewright.optim.step import Entry


def judge(
    squares: Tensor, max_norm: float, scale: Tensor | None, overflowed: Tensor | None, skipped: Tensor
) -> tuple[Tensor, Tensor]:
    """The norm, and what to multiply the gradients by. That is NaN if the step is to be skipped."""
    unscale = 1.0 if scale is None else 1 / scale.reshape(())
    norm = squares.sum().sqrt() * unscale
    skip = ~norm.isfinite() if overflowed is None else ~norm.isfinite() | (overflowed.reshape(()) != 0)
    skipped += skip
    return norm, ((max_norm / (norm + 1e-6)).clamp(max=1) * unscale).masked_fill(skip, torch.nan)


class Bucket:
    """Entries that have their device and dtypes in common."""

    def __init__(self, entries: list["Entry"]) -> None:
        self.entries = entries

    def squares(self) -> Tensor:
        """Numbers that add up to the squared norm."""
        return torch.stack([upcast(entry.grad).square().sum() for entry in self.entries])

    def update(self, factor: Tensor) -> None:
        factor = factor.to(self.entries[0].param.device)
        skip = factor.isnan()
        if factor.is_cpu and skip:
            return
        for entry in self.entries:
            stored = entry.param, entry.exp_avg, entry.exp_avg_sq
            rounds = any(tensor.dtype == torch.bfloat16 for tensor in stored)
            noise = _noise(entry) if rounds else (None,) * 3
            for old, new, bits in zip(stored, _updated(entry, factor), noise, strict=True):
                new = _rounded(new, bits) if old.dtype == torch.bfloat16 and bits is not None else new
                old.copy_(new if factor.is_cpu else torch.where(skip, old, new))
            entry.step.add_(~skip)


def _updated(entry: "Entry", factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (param, grad, first, second), group = upcast_all(*entry[:4]), entry.group
    lr, (beta1, beta2), grad = group["lr"], map(float, group["betas"]), grad * factor
    lr = lr.reshape(()).to(param) if isinstance(lr, Tensor) else lr
    first, second = first.lerp(grad, 1 - beta1), (second * beta2).addcmul_(grad, grad, value=1 - beta2)
    # 1 − βᵗ, which in float32 would cancel
    bias1, bias2 = (-(log(beta) * (entry.step.to(param.dtype) + 1)).expm1() for beta in (beta1, beta2))
    change = (first * (lr / bias1)).div_((second / bias2).sqrt_().add_(group["eps"]))
    return (param * (1 - lr * group["weight_decay"])).sub_(change), first, second


def log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def _noise(entry: "Entry") -> tuple[Tensor, Tensor, Tensor]:
    """16 bits an element for the parameter and each moment: a hash of the step and the element's place.

    It draws on no generator, so replicas stay equal, and a resumed run rounds as the first would have.
    """
    i = torch.arange(entry.param.numel(), device=entry.param.device).view(entry.param.shape)
    key = mix(mix(entry.step.long() + STEP) + entry.number)
    bits = mix(mix(key + (i >> 32)) + i * STEP)
    return bits >> 16, bits & 0xFFFF, (bits >> 8) & 0xFFFF


def _rounded(value: Tensor, bits: Tensor) -> Tensor:
    """To one of the two nearest bfloat16 numbers, with the chances that keep its mean."""
    moved = ((value.float().view(torch.int32) + bits.int()) & -65536).view(torch.float32)
    return torch.where(value.isnan(), value, moved)
