"""A residual add fused with the RMS norm that follows it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.rms_norm import (
    MAX_ONE_PASS_COLS,
    check,
    gradients,
    reference,
    rms_norm,
    upcast_if_mixed,
)
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("add_rms_norm")


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual), x + residual)`. Under autocast the sum takes the wider dtype."""
    if is_autocasting():
        weight = upcast_if_mixed(upcast_if_mixed(weight, x), residual)
    elif isinstance(x, Tensor) and isinstance(residual, Tensor) and x.dtype != residual.dtype:
        _checks.float_tensor("x", x)
        _checks.fail("residual", f"have the input's dtype, {x.dtype}", residual.dtype, TypeError)
    return _op(x, residual, weight, eps)


def _check(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    check(_checks, x, weight, eps)
    _checks.matching("residual", residual, x, tuple(x.shape), any_float=x.dtype != torch.float64)


def _unfused(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    residual_out = x + residual
    return rms_norm(residual_out, weight, eps), residual_out


def _backward(
    needs: Sequence[bool], grads: Sequence[Any], x: None, residual: None, weight: Tensor | None, eps: float,
    residual_out: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    (grad_out, grad_residual), needs_grad_weight = grads, needs[2]
    norm_backward = reference.gradients if torch.is_grad_enabled() else gradients
    grad_x, grad_weight = norm_backward(grad_out, residual_out, weight, grad_residual, eps, needs_grad_weight)
    return mask_grads((grad_x, grad_x, grad_weight), needs)


_op = Op(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
    check=_check,
    reference=reference.add_rms_norm,
    plan="rms_norm.kernels:plan_with_residual",
    backward=_backward,
    unsaved_args=(0, 1),
    backward_uses_result=True,
    is_supported=lambda x, *_: x.shape[-1] <= MAX_ONE_PASS_COLS,
    decomposition=_unfused,
)
