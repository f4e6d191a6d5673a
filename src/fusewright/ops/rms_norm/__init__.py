"""RMS normalisation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.rms_norm import reference
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.layout import upcast
from fusewright.runtime.op import Op

MAX_ONE_PASS_COLS = 16_384  # the widest row that one program holds

_checks = Checks("rms_norm")


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x²) + eps) * weight` over the last dimension, in the dtype of `x`."""
    if is_autocasting():
        weight = upcast_if_mixed(weight, x)
    return _op(x, weight, eps)


def rms_norm_and_input(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Also returns `x` as the residual, so that the backward kernel can add the residual's gradient."""
    result = _op_with_input(x, weight, eps)
    return result if isinstance(result, tuple) else (result, x)


def upcast_if_mixed(weight: Any, x: Any) -> Any:
    """Upcast a weight whose dtype differs from that of `x`, as under autocast. Float32 works with any."""
    mismatched = isinstance(weight, Tensor) and isinstance(x, Tensor) and weight.dtype != x.dtype
    return upcast(weight) if mismatched and weight.is_floating_point() else weight


def check(checks: Checks, x: Tensor, weight: Tensor | None, eps: float) -> None:
    checks.float_tensor("x", x)
    checks.integer("the last dimension of x", x.shape[-1], 1)
    checks.number("eps", eps, 0)
    if weight is not None:
        checks.matching("weight", weight, x, (x.shape[-1],), or_float32=True)


def _backward(
    needs: Sequence[bool], grads: Sequence[Any], x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor | None, ...]:
    grad_residual = grads[1] if len(grads) > 1 else None
    needs_grad_weight = needs[1]
    return mask_grads(gradients(grads[0], x, weight, grad_residual, eps, needs_grad_weight), needs)


_op = Op(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    check=lambda *args: check(_checks, *args),
    reference=reference.rms_norm,
    backward=_backward,
)
_op_with_input = Op(
    "rms_norm_and_input(Tensor x, Tensor? weight, float eps) -> Tensor",
    check=_op.check,
    reference=reference.rms_norm,
    plan="rms_norm.kernels:plan",
    backward=_backward,
    returns_input=True,
)
# `grad_residual` is added to the gradient of x. The weight's gradient is empty unless it is requested.
gradients = Op(
    "rms_norm_gradients(Tensor grad, Tensor x, Tensor? weight, Tensor? grad_residual, float eps,"
    " bool needs_grad_weight) -> (Tensor, Tensor)",
    reference=reference.gradients,
    plan="rms_norm.backward:plan",
)
