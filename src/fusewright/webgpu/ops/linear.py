"""`matmul`, the fused linear layers, and their gradients. `gemm.py` launches their kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.runtime.checks import Checks
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.elementwise import (
    Mask,
    add,
    check_mask,
    gelu_backward,
    gelu_formula,
    swiglu_backward,
)
from fusewright.webgpu.ops.gemm import Epilogue, GemmOperand, Projection, gemm, project
from fusewright.webgpu.ops.reduce import sum_to_size
from fusewright.webgpu.tensor import Shape, Tensor, contiguous_strides

Gradients = tuple[Tensor | None, ...]


def matmul(
    self: Core, a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """Return `a @ b`, as `torch.matmul` does. The flags swap an operand's last two dimensions, at no cost."""
    lhs, rhs, out_shape = _check_matmul(self, "matmul", a, b, transpose_a, transpose_b, in_parts=True)
    trans_a, trans_b = bool(transpose_a) and a.ndim > 1, bool(transpose_b) and b.ndim > 1
    return _bmm(self, lhs, rhs, trans_a, trans_b).reshape(out_shape)


def matmul_backward(
    self: Core, grad_out: Tensor, a: Tensor, b: Tensor, *, transpose_a: bool = False,
    transpose_b: bool = False, output_mask: Mask = None,
) -> Gradients:  # fmt: skip
    """Return the gradients of `matmul` for `a` and `b`. A False in `output_mask` gives None."""
    wants_a, wants_b = check_mask("matmul_backward", output_mask, 2)
    in_parts = not (wants_b or transpose_a)
    lhs, rhs, out_shape = _check_matmul(
        self, "matmul_backward", a, b, transpose_a, transpose_b, in_parts=in_parts
    )
    self.check("matmul_backward", "grad_out", grad_out, out_shape)
    trans_a, trans_b = bool(transpose_a) and a.ndim > 1, bool(transpose_b) and b.ndim > 1
    if rhs.ndim == 2 and not trans_a:  # a linear layer: its weight's gradient is one GEMM over all rows
        lhs = lhs.reshape(math.prod(lhs.shape[:-1]), lhs.shape[-1])
    batch_shape, m, n = _out_dims(lhs, rhs, trans_a, trans_b)
    grad = grad_out.reshape(*batch_shape, m, n)
    for_a = (rhs, grad, trans_b, True) if trans_a else (grad, rhs, False, not trans_b)
    for_b = (grad, lhs, True, trans_a) if trans_b else (lhs, grad, not trans_a, False)
    return (
        sum_to_size(self, _bmm(self, *for_a), lhs.shape).reshape(a.shape) if wants_a else None,
        sum_to_size(self, _bmm(self, *for_b), rhs.shape).reshape(b.shape) if wants_b else None,
    )


def qkv_projection(
    self: Core, x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, bq: Tensor | None = None,
    bk: Tensor | None = None, bv: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return `(x @ wq.T + bq, x @ wk.T + bk, x @ wv.T + bv)`."""
    projections = _check_qkv(self, "qkv_projection", x, (wq, wk, wv), (bq, bk, bv))
    q, k, v = project(self, x, projections, op="qkv_projection")
    return q, k, v


def qkv_projection_backward(
    self: Core, grad_out: Any, x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, bq: Tensor | None = None,
    bk: Tensor | None = None, bv: Tensor | None = None, *, output_mask: Mask = None,
) -> Gradients:  # fmt: skip
    """Return the gradients of `qkv_projection` for `x`, the three weights and the three biases.

    `grad_out` has three tensors, one for each result.
    """
    op = "qkv_projection_backward"
    projections = _check_qkv(self, op, x, (wq, wk, wv), (bq, bk, bv))
    if not isinstance(grad_out, (tuple, list)) or len(grad_out) != 3:
        Checks(op).fail("grad_out", "be three tensors, one for each result", repr(grad_out), TypeError)
    for i, (grad, (weight, _)) in enumerate(zip(grad_out, projections, strict=True)):
        self.check(op, f"grad_out[{i}]", grad, (*x.shape[:-1], weight.shape[0]))
    return _project_backward(self, grad_out, x, projections, check_mask(op, output_mask, 7))


def gate_up_swiglu(self: Core, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """Return `silu(x @ w_gate.T) * (x @ w_up.T)`."""
    projections = _check_gate_up(self, "gate_up_swiglu", x, w_gate, w_up)
    return project(self, x, projections, activation="swiglu", op="gate_up_swiglu")[0]


def gate_up_swiglu_backward(
    self: Core, grad_out: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor, *, output_mask: Mask = None
) -> Gradients:
    """Return the gradients of `gate_up_swiglu` for `x`, `w_gate` and `w_up`, recomputing both projections."""
    op = "gate_up_swiglu_backward"
    projections, wanted = _check_gate_up(self, op, x, w_gate, w_up), check_mask(op, output_mask, 3)
    self.check(op, "grad_out", grad_out, (*x.shape[:-1], w_gate.shape[0]))
    grads = swiglu_backward(self, grad_out, *project(self, x, projections, op=op))
    return _project_backward(self, grads, x, projections, [*wanted, False, False])[:3]


def linear_gelu(
    self: Core, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, approximate: str = "none"
) -> Tensor:
    """Return `gelu(x @ weight.T + bias)`: the erf form, or with `approximate="tanh"` the tanh form."""
    projection = _check_projection(self, "linear_gelu", x, weight, bias)
    activation = gelu_formula("linear_gelu", approximate)
    return project(self, x, [projection], activation=activation, op="linear_gelu")[0]


def linear_gelu_backward(
    self: Core, grad_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, *,
    approximate: str = "none", output_mask: Mask = None,
) -> Gradients:  # fmt: skip
    """Return the gradients of `linear_gelu` for `x`, `weight` and `bias`, recomputing the projection."""
    op = "linear_gelu_backward"
    projections, wanted = [_check_projection(self, op, x, weight, bias)], check_mask(op, output_mask, 3)
    self.check(op, "grad_out", grad_out, (*x.shape[:-1], weight.shape[0]))
    gelu_formula(op, approximate)
    grad = gelu_backward(self, grad_out, project(self, x, projections, op=op)[0], approximate=approximate)
    return _project_backward(self, [grad], x, projections, wanted)


def _project_backward(
    core: Core, grads: Sequence[Tensor], x: Tensor, projections: Sequence[Projection], wanted: Sequence[bool]
) -> Gradients:
    """The gradients of `x`, then of each weight, and then of each bias. `wanted` has the same order."""
    grad_x, grad_weights, grad_biases = None, [], []
    for i, (grad, (weight, bias)) in enumerate(zip(grads, projections, strict=True), 1):
        part, grad_weight = matmul_backward(
            core, grad, x, weight, transpose_b=True, output_mask=(wanted[0], wanted[i])
        )
        grad_x = add(core, grad_x, part, out=grad_x) if grad_x and part else part
        grad_weights.append(grad_weight)
        wants_bias = wanted[len(projections) + i]
        grad_biases.append(sum_to_size(core, grad, bias.shape, copy=True) if bias and wants_bias else None)
    return grad_x, *grad_weights, *grad_biases


def _check_qkv(
    core: Core, op: str, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Projection]:
    return [
        _check_projection(core, op, x, weight, bias, f"w{name}", f"b{name}")
        for name, weight, bias in zip("qkv", weights, biases, strict=True)
    ]


def _check_gate_up(core: Core, op: str, x: Tensor, w_gate: Tensor, w_up: Tensor) -> list[Projection]:
    gate = _check_projection(core, op, x, w_gate, None, "w_gate")
    core.check(op, "w_up", w_up, w_gate.shape, in_parts=True)
    return [gate, Projection(w_up)]


def _check_projection(
    core: Core, op: str, x: Tensor, weight: Tensor, bias: Any, weight_name: str = "weight",
    bias_name: str = "bias",
) -> Projection:  # fmt: skip
    core.check(op, "x", x, least_dims=1)
    core.check(op, weight_name, weight, ("outputs", x.shape[-1]), in_parts=True)
    if bias is not None:
        core.check(op, bias_name, bias, weight.shape[:1])
    return Projection(weight, bias)


def _check_matmul(
    core: Core, op: str, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool, *, in_parts: bool
) -> tuple[Tensor, Tensor, Shape]:
    """Returns both operands with at least two dimensions, and the shape of the result."""
    core.check(op, "a", a, least_dims=1)
    core.check(op, "b", b, least_dims=1, in_parts=in_parts)
    *m, k = a.shape[-2:][:: -1 if trans_a else 1]  # for a vector, m or n is empty
    b_k, *n = b.shape[-2:][:: -1 if trans_b else 1]
    got = f"{list(a.shape)}{' transposed' * bool(trans_a)} and {list(b.shape)}{' transposed' * bool(trans_b)}"
    if k != b_k:
        Checks(op).fail("a and b", "have the same inner size", got)
    try:
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        Checks(op).fail("a and b", "have leading dimensions that broadcast together", got)
    return a if m else a.reshape(1, k), b if n else b.reshape(k, 1), (*batch_shape, *m, *n)


def _out_dims(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> tuple[Shape, int, int]:
    """The batch shape, M and N."""
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return batch_shape, a.shape[-1 if trans_a else -2], b.shape[-2 if trans_b else -1]


def _bmm(core: Core, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    """A batched matmul with broadcasting. A `b` that is split into parts takes one GEMM for each."""
    if b.ndim == 2 and trans_b and not trans_a:
        return project(core, a, [Projection(b)], op="matmul")[0]
    batch_shape, m, n = _out_dims(a, b, trans_a, trans_b)
    out, batch_size = core.empty((*batch_shape, m, n), op="matmul"), math.prod(batch_shape)
    lhs = _batched_operand(core, a, batch_shape, trans_a)
    if b.ndim == 2 and not trans_a:  # fold the batch into M
        batch_size, m = 1, batch_size * m
    for first_row, part in b.pieces():
        rhs = _batched_operand(core, part, batch_shape, trans_b)
        if trans_b:  # the parts split N
            part_n, k = part.shape[-2:]
            gemm(core, lhs, rhs, out, batch_size, m, part_n, k, n_offset=first_row)
        else:  # the parts split K
            lhs_part = lhs._replace(offset=first_row * lhs.stride if trans_a else first_row)
            epilogue = Epilogue(accumulate=first_row > 0)
            gemm(core, lhs_part, rhs, out, batch_size, m, n, part.shape[-2], epilogue=epilogue)
    return out


def _batched_operand(core: Core, x: Tensor, batch_shape: Shape, transposed: bool) -> GemmOperand:
    """A single matrix is broadcast with a batch stride of 0. Any other broadcast is materialised."""
    num_matrices, shape = math.prod(x.shape[:-2]), (*batch_shape, *x.shape[-2:])
    if num_matrices not in (1, math.prod(batch_shape)):
        x = core.gather(x, shape, contiguous_strides(x.shape, shape))
    return GemmOperand(x, x.shape[-1], transposed, 0 if num_matrices == 1 else math.prod(x.shape[-2:]))
