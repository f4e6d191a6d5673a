"""Fused FFN. Up to a hidden size of 256 it is one launch, and the intermediate stays on chip."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.dropout_add import dropout_add, new_seed
from fusewright.ops.ffn import reference
from fusewright.ops.linear_gelu import linear_activation
from fusewright.ops.linear_gelu.reference import ACTIVATIONS
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear, is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import matrix_shape
from fusewright.runtime.op import Op
from fusewright.runtime.target import target_of

MAX_FUSED_HIDDEN_SIZE = 256  # a program keeps whole rows of its input and output in registers

_checks = Checks("ffn")


def ffn(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    residual: Tensor | None = None,
    activation: str = "gelu",
    dropout_p: float = 0.0,
    activation_dropout_p: float = 0.0,
) -> Tensor:
    """Return `residual + dropout(activation(x @ w1.T + b1) @ w2.T + b2)`.

    `activation` is `gelu` (the erf form), `gelu_tanh`, `relu` or `silu`. Dropout applies whenever
    `dropout_p` is above 0, and follows `torch.manual_seed`. `activation_dropout_p` is for a second
    dropout, of the activation's output.
    """
    seed = act_seed = None
    if not isinstance(activation_dropout_p, float) or activation_dropout_p:
        act_seed = _seed_for("activation_dropout_p", activation_dropout_p, x)
    if not isinstance(dropout_p, float) or dropout_p:
        seed = _seed_for("dropout_p", dropout_p, x)
    if is_autocasting():
        x, w1, b1, w2, b2 = autocast_like_linear(x, w1, b1, w2, b2)
        if isinstance(residual, Tensor) and isinstance(x, Tensor):  # autocast type-promotes additions
            residual = residual.to(torch.promote_types(residual.dtype, x.dtype))
    elif (
        residual is not x
        and isinstance(residual, Tensor)
        and residual.dtype != getattr(x, "dtype", residual.dtype)
    ):
        _checks.fail("residual", f"have the input's dtype, {x.dtype}", residual.dtype, TypeError)
    # With a skip connection the forward kernel reads x once, and dgrad adds the residual gradient itself.
    skip = residual is x
    residual = None if skip else residual
    return _op(x, w1, b1, w2, b2, residual, seed, skip, activation, dropout_p, act_seed, activation_dropout_p)


def _seed_for(name: str, p: float, x: Tensor) -> Tensor | None:
    _checks.number(name, p, 0, 1)
    _checks.float_tensor("x", x)
    return new_seed(x.device) if p else None


def _check(
    x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, residual: Any, seed: Any, skip: bool,
    activation: str, p: float, act_seed: Any, act_p: float,
) -> None:  # fmt: skip
    _checks.float_tensor("x", x)
    _checks.matching("w1", w1, x, ("hidden", x.shape[-1]))
    _checks.matching("w2", w2, x, ("outputs", w1.shape[0]))
    for name, bias, weight in (("b1", b1, w1), ("b2", b2, w2)):
        if bias is not None:
            _checks.matching(name, bias, x, (weight.shape[0],))
    if skip or residual is not None:
        _checks.matching(
            "residual", x if skip else residual, x, (*x.shape[:-1], w2.shape[0]), or_float32=True
        )
    _checks.choice("activation", activation, tuple(ACTIVATIONS))


def _is_supported(x: Tensor, w1: Tensor, b1: Any, w2: Tensor, *_: object) -> bool:
    return max(x.shape[-1], w2.shape[0]) <= MAX_FUSED_HIDDEN_SIZE


def _is_profitable(x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, *_: object) -> bool:
    """The thresholds were measured on an H100."""
    num_tokens, num_weights = matrix_shape(x)[0], w1.numel() + w2.numel()
    narrow, training = max(x.shape[-1], w2.shape[0]) <= 128, gradients.requires_grad(x, w1, b1, w2, b2)
    if x.dtype == torch.float32:
        if num_tokens > 2048 and _split_products_pay(x):
            if narrow:
                return num_tokens >= 4096 or num_weights <= 300_000
            return not training and num_tokens >= 16_384
        # 3xTF32 GEMMs are only slightly faster than cuBLAS, which does not pay for the recomputation.
        if training:
            return narrow and num_tokens <= 2048 and num_weights <= 300_000
        return (num_tokens <= 2048 and num_weights <= 600_000) or (
            narrow and (num_tokens > 4096 or num_weights <= 300_000)
        )
    if training and not narrow:
        return num_tokens >= 16_384  # above 128, each layer's wgrad recomputes the intermediate activations
    return num_tokens >= 4096 or num_weights <= 1_200_000  # few tokens give too few CTAs to read more weights


def _split_products_pay(x: Tensor) -> bool:
    """They are tuned for Hopper, and lose to cuBLAS with TF32. Dynamo cannot read that setting."""
    if is_dynamo_compiling() or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return False
    return target_of(x.device).name == "sm_90"


def _decomposition(
    x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, residual: Any, seed: Any, skip: bool,
    activation: str, p: float, act_seed: Any, act_p: float,
) -> Tensor:  # fmt: skip
    act = linear_activation(x, w1, b1, activation)
    if act_seed is not None:
        act = dropout_add(act, None, act_seed, act_p)
    y, residual = F.linear(act, w2, b2), x if skip else residual
    if seed is not None:
        return dropout_add(y, residual, seed, p)
    return y if residual is None else residual + y


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any,
    residual: None, seed: Any, skip: bool, activation: str, p: float, act_seed: Any, act_p: float,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    needs_grad_x, needs_grad_w1, needs_grad_b1, needs_grad_w2, needs_grad_b2 = needs[:5]
    grad = grads[0].contiguous()
    grad_y = (grad if seed is None else dropout_add(grad, None, seed, p)).to(x.dtype)
    grad_x = grad_w1 = grad_b1 = grad_w2 = grad_b2 = None
    if needs_grad_x:
        grad_x = _input_gradient(grad_y, x, w1, b1, w2, grad if skip else None, activation, act_seed, act_p)
    if needs_grad_w1 or needs_grad_b1 or needs_grad_w2:
        grad_w1, grad_b1, grad_w2 = _weight_gradients(grad_y, x, w1, b1, w2, activation, act_seed, act_p)
    if needs_grad_b2:
        grad_b2 = _bias_gradient(grad_y)
    return gradients.mask_grads((grad_x, grad_w1, grad_b1, grad_w2, grad_b2, grad), needs)


_op = Op(
    "ffn(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? residual, Tensor? seed, bool skip,"
    " str activation, float p, Tensor? act_seed=None, float act_p=0.0) -> Tensor",
    check=_check,
    reference=reference.ffn,
    backward=_backward,
    unsaved_args=(5,),
    is_supported=_is_supported,
    is_profitable=_is_profitable,
    decomposition=_decomposition,
)
_input_gradient = Op(
    "ffn_input_gradient(Tensor grad, Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? grad_residual,"
    " str activation, Tensor? act_seed=None, float act_p=0.0) -> Tensor",
    reference=reference.input_gradient,
    plan="ffn.backward:plan_dgrad",
)
_bias_gradient = Op(
    "ffn_bias_gradient(Tensor grad) -> Tensor",
    reference=lambda grad: as_matrix(grad).sum(0),
    plan="common.sums:plan_column_sum",
)
_weight_gradients = Op(
    "ffn_weight_gradients(Tensor grad, Tensor x, Tensor w1, Tensor? b1, Tensor w2, str activation,"
    " Tensor? act_seed=None, float act_p=0.0) -> (Tensor, Tensor, Tensor)",
    reference=reference.weight_gradients,
    plan="ffn.backward:plan_wgrad",
)
