"""The AdamW step in plain PyTorch, one tensor at a time."""

import math

import torch
from torch import Tensor

from fusewright.ops.common.hashing.reference import GOLDEN_RATIO, fmix32
from fusewright.optim.entry import ParamEntry
from fusewright.runtime.layout import upcast, upcast_all


def norm_and_clip_coef(
    sumsq: Tensor, max_norm: float, grad_scale: Tensor | None, found_inf: Tensor | None, skipped: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient norm, and the coefficient that unscales and clips the gradients (NaN skips the step)."""
    inv_scale = 1.0 if grad_scale is None else 1 / grad_scale.reshape(())
    norm = sumsq.sum().sqrt() * inv_scale
    skip = ~norm.isfinite() if found_inf is None else ~norm.isfinite() | (found_inf.reshape(()) != 0)
    skipped += skip
    return norm, ((max_norm / (norm + 1e-6)).clamp(max=1) * inv_scale).masked_fill(skip, torch.nan)


class Bucket:
    """Parameters with the same device and dtypes."""

    def __init__(self, entries: list[ParamEntry]) -> None:
        self.entries = entries

    def grad_sumsq(self) -> Tensor:
        """Partial sums of the squared gradient norm."""
        return torch.stack([upcast(entry.grad).square().sum() for entry in self.entries])

    def update(self, clip_coef: Tensor) -> None:
        clip_coef = clip_coef.to(self.entries[0].param.device)
        skip = clip_coef.isnan()
        if clip_coef.is_cpu and skip:
            return
        for entry in self.entries:
            stored = entry.param, entry.exp_avg, entry.exp_avg_sq
            has_bfloat16 = any(tensor.dtype == torch.bfloat16 for tensor in stored)
            noise = _rounding_noise(entry) if has_bfloat16 else (None,) * 3
            for old, new, bits in zip(stored, _adamw_update(entry, clip_coef), noise, strict=True):
                if old.dtype == torch.bfloat16 and bits is not None:
                    new = _stochastic_round(new, bits)
                old.copy_(new if clip_coef.is_cpu else torch.where(skip, old, new))
            entry.step.add_(~skip)


def _adamw_update(entry: ParamEntry, clip_coef: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The new parameter and moments, before rounding."""
    param, grad, exp_avg, exp_avg_sq = upcast_all(entry.param, entry.grad, entry.exp_avg, entry.exp_avg_sq)
    group = entry.group
    lr, (beta1, beta2), grad = group["lr"], map(float, group["betas"]), grad * clip_coef
    lr = lr.reshape(()).to(param) if isinstance(lr, Tensor) else lr
    exp_avg = exp_avg.lerp(grad, 1 - beta1)
    exp_avg_sq = (exp_avg_sq * beta2).addcmul_(grad, grad, value=1 - beta2)
    # 1 − βᵗ by expm1, because the subtraction would cancel in float32
    correction1, correction2 = (
        -(log_beta(beta) * (entry.step.to(param.dtype) + 1)).expm1() for beta in (beta1, beta2)
    )
    update = (exp_avg * (lr / correction1)).div_((exp_avg_sq / correction2).sqrt_().add_(group["eps"]))
    return (param * (1 - lr * group["weight_decay"])).sub_(update), exp_avg, exp_avg_sq


def log_beta(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def _rounding_noise(entry: ParamEntry) -> tuple[Tensor, Tensor, Tensor]:
    """16 random bits per element for the parameter and each moment, hashed from the step and the index.

    There is no RNG state, so replicas stay equal and a resumed run rounds as an uninterrupted one does.
    """
    i = torch.arange(entry.param.numel(), device=entry.param.device).view(entry.param.shape)
    key = fmix32(fmix32(entry.step.long() + GOLDEN_RATIO) + entry.param_index)
    bits = fmix32(fmix32(key + (i >> 32)) + i * GOLDEN_RATIO)
    return bits >> 16, bits & 0xFFFF, (bits >> 8) & 0xFFFF


def _stochastic_round(value: Tensor, bits: Tensor) -> Tensor:
    """Round to one of the two nearest bfloat16 values, without bias."""
    rounded = ((value.float().view(torch.int32) + bits.int()) & -65536).view(torch.float32)
    return torch.where(value.isnan(), value, rounded)
