"""A linear layer with its activation fused into the GEMM's epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common.linear import (
    fused_backward_is_profitable,
    fused_epilogue_is_profitable,
    linear_gradients,
)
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
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, save_preact: bool
) -> tuple[Any, ...]:
    return x, weight, bias, activation, save_preact or gradients.requires_grad(x, weight, bias)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, save_preact: bool) -> None:
    _checks.float_tensor("x", x)
    _checks.matching("weight", weight, x, ("out_features", x.shape[-1]))
    if bias is not None:
        _checks.matching("bias", bias, x, (weight.shape[0],))


def _is_profitable(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, save_preact: bool
) -> bool:
    if save_preact:
        return x.dtype == torch.float32 or weight.shape[0] % 8 == 0 or fused_backward_is_profitable(x, weight)
    return fused_epilogue_is_profitable(x, weight)


def _backward(
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    save_preact: bool,
    preact: Tensor,
) -> tuple[Tensor | None, ...]:
    needs_grad_x, needs_grad_weight, needs_grad_bias = needs[:3]
    if fused_backward_is_profitable(x, weight):
        results = _fused_backward(
            grads[0], preact, x, weight, activation, needs_grad_x, needs_grad_weight, needs_grad_bias
        )
        return gradients.mask_grads(results, needs)
    grad_preact, bias_partials = _activation_backward(grads[0], preact, activation)
    grad_bias = bias_partials.sum(0) if needs_grad_bias else None
    return *linear_gradients(needs, (grad_preact,), x, (weight,)), grad_bias, None, None


# The second output is the pre-activation if `save_preact`, for the backward pass, and otherwise empty.
_op = Op(
    "linear_gelu(Tensor x, Tensor weight, Tensor? bias, str activation, bool save_preact)"
    " -> (Tensor, Tensor)",
    normalize_args=_normalize_args,
    check=_check,
    reference=reference.linear_activation,
    backward=_backward,
    saved_outputs=(1,),
    is_profitable=_is_profitable,
)
_activation_backward = Op(
    "activation_backward(Tensor grad, Tensor preact, str activation) -> (Tensor, Tensor)",
    reference=reference.activation_backward,
    plan="linear_gelu.backward:plan_activation",
)
_fused_backward = Op(
    "linear_gelu_gradients(Tensor grad, Tensor preact, Tensor x, Tensor weight, str activation,"
    " bool needs_grad_x, bool needs_grad_weight, bool needs_grad_bias) -> (Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="linear_gelu.backward:plan_fused",
)
