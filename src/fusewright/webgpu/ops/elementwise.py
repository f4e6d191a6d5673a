"""Elementwise ops. They broadcast as PyTorch's do, and either operand of add, sub or mul may be a number."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.reduce import sum_to_size
from fusewright.webgpu.tensor import Shape, Tensor, coalesce_dims, contiguous_strides

Operand = Tensor | float
Gradients = tuple[Tensor | None, Tensor | None]  # None for an operand that is a number
Mask = Sequence[bool] | None  # which gradients to compute, by default all; the others are None


def add(self: Core, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """Return `a + b`, broadcast as in PyTorch. Either may be a number."""
    return pointwise(self, "add", _broadcast_shape(self, "add", out, a=a, b=b), a, b, out=out)


def sub(self: Core, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """Return `a - b`, broadcast as in PyTorch. Either may be a number."""
    return pointwise(self, "sub", _broadcast_shape(self, "sub", out, a=a, b=b), a, b, out=out)


def mul(self: Core, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    """Return `a * b`, broadcast as in PyTorch. Either may be a number."""
    return pointwise(self, "mul", _broadcast_shape(self, "mul", out, a=a, b=b), a, b, out=out)


def relu(self: Core, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `max(x, 0)`."""
    return pointwise(self, "relu", same_shape(self, "relu", out, x=x), x, out=out)


def silu(self: Core, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `x * sigmoid(x)`."""
    return pointwise(self, "silu", same_shape(self, "silu", out, x=x), x, out=out)


def tanh(self: Core, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the hyperbolic tangent of `x`."""
    return pointwise(self, "tanh", same_shape(self, "tanh", out, x=x), x, out=out)


def gelu(self: Core, x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """Return the GELU of `x`: the erf form, or with `approximate="tanh"` the tanh form."""
    return pointwise(self, gelu_formula("gelu", approximate), same_shape(self, "gelu", out, x=x), x, out=out)


def swiglu(self: Core, gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `silu(gate) * up`."""
    return pointwise(self, "swiglu", same_shape(self, "swiglu", out, gate=gate, up=up), gate, up, out=out)


def add_backward(
    self: Core, grad_out: Tensor, a: Operand, b: Operand, *, output_mask: Mask = None
) -> Gradients:
    """Return the gradients of `add` for `a` and `b`. A number, or a False in `output_mask`, gets None."""
    return _binary_backward(self, "add_backward", grad_out, a, b, (1.0, 1.0), output_mask)


def sub_backward(
    self: Core, grad_out: Tensor, a: Operand, b: Operand, *, output_mask: Mask = None
) -> Gradients:
    """Return the gradients of `sub` for `a` and `b`. A number, or a False in `output_mask`, gets None."""
    return _binary_backward(self, "sub_backward", grad_out, a, b, (1.0, -1.0), output_mask)


def mul_backward(
    self: Core, grad_out: Tensor, a: Operand, b: Operand, *, output_mask: Mask = None
) -> Gradients:
    """Return the gradients of `mul` for `a` and `b`. A number, or a False in `output_mask`, gets None."""
    return _binary_backward(self, "mul_backward", grad_out, a, b, (b, a), output_mask)


def relu_backward(self: Core, grad_out: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of `relu` for `x`."""
    shape = same_shape(self, "relu_backward", None, x=x, grad_out=grad_out)
    return pointwise(self, "relu_backward", shape, x, grad_out)


def silu_backward(self: Core, grad_out: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of `silu` for `x`."""
    shape = same_shape(self, "silu_backward", None, x=x, grad_out=grad_out)
    return pointwise(self, "silu_backward", shape, x, grad_out, 1.0)


def tanh_backward(self: Core, grad_out: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of `tanh` for `x`."""
    shape = same_shape(self, "tanh_backward", None, x=x, grad_out=grad_out)
    return pointwise(self, "tanh_backward", shape, x, grad_out)


def gelu_backward(self: Core, grad_out: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    """Return the gradient of `gelu` for `x`."""
    shape = same_shape(self, "gelu_backward", None, x=x, grad_out=grad_out)
    return pointwise(self, f"{gelu_formula('gelu_backward', approximate)}_backward", shape, x, grad_out)


def swiglu_backward(self: Core, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `swiglu` for `gate` and `up`."""
    shape = same_shape(self, "swiglu_backward", None, gate=gate, up=up, grad_out=grad_out)
    grad_gate = pointwise(self, "silu_backward", shape, gate, grad_out, up)
    grad_up = pointwise(self, "swiglu", shape, gate, grad_out)
    return grad_gate, grad_up


def pointwise(
    core: Core, formula: str, shape: Shape, *operands: Operand, out: Tensor | None = None
) -> Tensor:
    """Apply one of the formulas in `elementwise.wgsl`, which calls the operands a, b and c. No checks."""
    out = core.empty(shape, op=formula) if out is None else out
    named = dict(zip("abc", operands, strict=False))
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    uniforms = {name: float(x) for name, x in named.items() if not isinstance(x, Tensor)}
    uniforms["count"] = out.size
    broadcast = tuple(name for name, x in tensors.items() if x.size != out.size)
    dims = []
    if broadcast:
        dims = coalesce_dims(shape, *[contiguous_strides(tensors[name].shape, shape) for name in broadcast])
    for i, (size, strides) in enumerate(dims):
        uniforms[f"size{i}"] = size
        uniforms |= {f"{name}_stride{i}": stride for name, stride in zip(broadcast, strides, strict=True)}
    core.run(
        "elementwise",
        cdiv(out.size, 4 * 256),
        tensors,
        {"out": out},
        uniforms,
        FORMULA=formula,
        OPERANDS="".join(named),
        BROADCAST=broadcast,
        DIMS=len(dims),
    )
    return out


def gelu_formula(op: str, approximate: str) -> str:
    Checks(op).choice("approximate", approximate, ("none", "tanh"))
    return "gelu" if approximate == "none" else "gelu_tanh"


def check_operand(core: Core, op: str, name: str, value: Operand, shape: Shape) -> None:
    """A tensor of this shape, or a finite number."""
    if isinstance(value, Tensor):
        core.check(op, name, value, shape)
    else:
        Checks(op).number(name, value, -3e38)


def check_mask(op: str, output_mask: Mask, count: int) -> Sequence[bool]:
    if output_mask is not None and (not isinstance(output_mask, Sequence) or len(output_mask) != count):
        Checks(op).fail("output_mask", f"be {count} booleans, one for each gradient", repr(output_mask))
    return output_mask or [True] * count


def same_shape(core: Core, op: str, out: Tensor | None, **tensors: Tensor) -> Shape:
    """Check that the tensors and `out` have one shape, and return it."""
    shape = None
    for name, tensor in tensors.items():
        core.check(op, name, tensor, shape)
        shape = tensor.shape
    return _broadcast_shape(core, op, out, **tensors)


def _broadcast_shape(core: Core, op: str, out: Tensor | None, **operands: Any) -> Shape:
    """Check that the operands broadcast, to the shape of `out` if it is given, and return that shape."""
    shapes = []
    for name, x in operands.items():
        if not isinstance(x, numbers.Real):
            core.check(op, name, x)
            shapes.append(x.shape)
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        Checks(op).fail(
            " and ".join(operands), "broadcast together", " and ".join(str(list(s)) for s in shapes)
        )
    if out is not None:
        core.check(op, "out", out, shape, dtypes=("float32",))
    return shape


def _binary_backward(
    core: Core, op: str, grad_out: Tensor, a: Operand, b: Operand, derivatives: tuple[Operand, Operand],
    output_mask: Mask,
) -> Gradients:  # fmt: skip
    """The gradients never alias `grad_out` or each other, since they may be updated in place."""
    shape = _broadcast_shape(core, op, None, a=a, b=b)
    core.check(op, "grad_out", grad_out, shape)
    grad_a, grad_b = (
        sum_to_size(core, pointwise(core, "mul", shape, grad_out, derivative), x.shape)
        if wanted and isinstance(x, Tensor)
        else None
        for x, derivative, wanted in zip((a, b), derivatives, check_mask(op, output_mask, 2), strict=True)
    )
    return grad_a, grad_b
