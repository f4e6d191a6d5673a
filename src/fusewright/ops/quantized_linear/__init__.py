"""Linear layers with quantised weights.

A registered operator takes only tensors and scalars, so a `QuantizedWeight` is passed as its `data`, its
`in_features`, and then the fields of its `Format` (`*format`).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.quantized_linear import reference
from fusewright.ops.quantized_linear.format import Format, Layout
from fusewright.ops.quantized_linear.weight import QuantizedWeight, quantize
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.checks import FLOAT_DTYPES, Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.layout import without_autocast
from fusewright.runtime.op import Op

__all__ = ["QuantizedWeight", "dequantize", "dequantize_rows", "quantize", "quantized_linear"]


def quantized_linear(x: Tensor, qweight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Return `x @ dequantize(qweight).T + bias`. The weight gets no gradient."""
    _check_type("quantized_linear", qweight)
    x, bias = autocast_like_linear(x, bias)
    return _op(x, qweight.data, bias, qweight.width, *qweight.format)


def dequantize(qweight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix that `qweight` represents. In float32 its values are exact."""
    _check_type("dequantize", qweight)
    if dtype not in FLOAT_DTYPES:
        Checks("dequantize").fail("dtype", "be float32, float16, bfloat16 or float64", dtype, TypeError)
    return dequantize_rows(qweight, None, dtype)


def dequantize_rows(qweight: QuantizedWeight, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Gather and dequantise the rows `ids`, which must be in range, or every row if `ids` is None."""
    return _dequantize(
        qweight.data.new_empty(0, dtype=dtype), qweight.data, ids, qweight.width, *qweight.format
    )


def _check_type(op: str, qweight: Any) -> None:
    if not isinstance(qweight, QuantizedWeight):
        Checks(op).fail("qweight", "be a QuantizedWeight", type(qweight).__name__, TypeError)


def _check_data(checks: Checks, data: Tensor, in_features: int, *format: Any) -> None:
    words = Layout.of(Format(*format), in_features).words
    if data.dtype != torch.int32 or data.ndim != 2 or data.shape[1] != words:
        checks.fail("qweight.data", f"be int32 [out, {words}]", f"{data.dtype} {list(data.shape)}")


def _check(x: Tensor, data: Tensor, bias: Tensor | None, in_features: int, *format: Any) -> None:
    checks = Checks("quantized_linear")
    checks.float_tensor("x", x)
    _check_data(checks, data, in_features, *format)
    if x.shape[-1] != in_features:
        checks.fail("x", f"have a last dimension of {in_features}, as qweight has", x.shape[-1])
    checks.on_device("qweight", data, x)
    if bias is not None:
        checks.matching("bias", bias, x, (data.shape[0],))


@without_autocast
def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: None, data: Tensor, bias: Tensor | None,
    in_features: int, *format: Any,
) -> tuple[Any, ...]:  # fmt: skip
    (grad,), (needs_grad_x, _, needs_grad_bias) = grads, needs[:3]
    grad_x = grad @ _dequantize(grad.new_empty(0), data, None, in_features, *format) if needs_grad_x else None
    return mask_grads([grad_x, None, as_matrix(grad).sum(0) if needs_grad_bias else None], needs)


_FORMAT = (
    "int in_features, int bits, int group, int zero, bool offsets, int nested, str values, str scale_type,"
    " bool zero_points"
)
_op = Op(
    f"quantized_linear(Tensor x, Tensor data, Tensor? bias, {_FORMAT}) -> Tensor",
    check=_check,
    reference=reference.quantized_linear,
    backward=_backward,
    unsaved_args=(0,),
    meta_impl=lambda x, data, *options: x.new_empty(*x.shape[:-1], data.shape[0]),
)
_dequantize = Op(
    f"dequantize(Tensor like, Tensor data, Tensor? ids, {_FORMAT}) -> Tensor",
    check=lambda like, data, ids, *options: _check_data(Checks("dequantize"), data, *options),
    reference=reference.dequantize,
    plan="quantized_linear.dequant:plan",
    meta_impl=lambda like, data, ids, in_features, *format: like.new_empty(
        (data if ids is None else ids).shape[0], in_features
    ),
)
