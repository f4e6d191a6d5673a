"""A linear layer with its activation applied before the result leaves the chip."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common.linear import fused_epilogue_wins, is_small, linear_gradients
from fusewright.ops.linear_gelu import reference
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear, is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

_checks = Checks("linear_gelu")


def linear_gelu(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, approximate: str = "none"
) -> Tensor:
    """Return `gelu(x @ weight.T + bias)`: the erf form, or with `approximate="tanh"` the tanh form."""
    if approximate != "none":
        _checks.choice("approximate", approximate, ("none", "tanh"))
    if is_autocasting():
        x, weight, bias = autocast_like_linear(x, weight, bias)
    return _op(x, weight, bias, "gelu" if approximate == "none" else "gelu_tanh", False)[0]


def linear_activation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return _op(x, weight, bias, activation, False)[0]


def _normalize_args(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, keep: bool
) -> tuple[Any, ...]:
    return x, weight, bias, activation, keep or gradients.requires_grad(x, weight, bias)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> None:
    _checks.float_tensor("x", x)
    _checks.matching("weight", weight, x, ("outputs", x.shape[-1]))
    if bias is not None:
        _checks.matching("bias", bias, x, (weight.shape[0],))


def _is_profitable(x: Tensor, weight: Tensor, _: Tensor | None, activation: str, keep: bool) -> bool:
    if keep:
        return x.dtype == torch.float32 or weight.shape[0] % 8 == 0 or is_small(x, weight)
    return fused_epilogue_wins(x, weight)


def _backward(
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    keep: bool,
    before: Tensor,
) -> tuple[Tensor | None, ...]:
    if is_small(x, weight):
        found = _small_gradients(grads[0], before, x, weight, activation, *needs[:3])
        return gradients.mask_grads(found, needs)
    grad_before, sums = _through_activation(grads[0], before, activation)
    grad_bias = sums.sum(0) if needs[2] else None
    return *linear_gradients(needs, (grad_before,), x, (weight,)), grad_bias, None, None


# The second result is the activation's input if `keep`, for the backward pass, and otherwise empty.
_op = Op(
    "linear_gelu(Tensor x, Tensor weight, Tensor? bias, str activation, bool keep) -> (Tensor, Tensor)",
    normalize_args=_normalize_args,
    check=_check,
    reference=reference.linear_activation,
    backward=_backward,
    saved_outputs=(1,),
    is_profitable=_is_profitable,
)
_through_activation = Op(
    "activation_backward(Tensor grad, Tensor before, str activation) -> (Tensor, Tensor)",
    reference=reference.activation_backward,
    plan="linear_gelu.backward:plan_activation",
)
_small_gradients = Op(
    "linear_gelu_gradients(Tensor grad, Tensor before, Tensor x, Tensor weight, str activation, bool for_x,"
    " bool for_weight, bool for_bias) -> (Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="linear_gelu.backward:plan_small",
)
