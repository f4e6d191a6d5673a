"""out = activation(x @ w.T + bias)

The product is never read back: inference writes one tensor where PyTorch writes two and reads one, and
training writes the activation's input beside it. With that second store cuBLAS and a separate
activation are quicker, so `auto` trains on those. The backward kernel multiplies by the slope and sums
for the bias in the same pass; the two products that follow are PyTorch's. Float32 until the stores.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.activations import Activation, activate, activate_with_slope
from fusewright.ops.common.projection import fetch, multiply, tile_position
from fusewright.ops.linear_gelu.reference import SUMMED_ROWS
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides, span
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import Rows, cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.shortcuts import allocator
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["rows"])
def linear_gelu_kernel(
    x: Pointer, w: Pointer, bias: Pointer, out: Pointer, before: Pointer, rows: Scalar, outputs: Scalar,
    x_strides: Strides, w_strides: Strides, WIDTH: tl.constexpr, TILE: Constants, KIND: Constants,
) -> None:  # fmt: skip
    row_block, output_block = tile_position(rows, tl.cdiv(outputs, TILE.outputs), TILE)
    m, n = span(row_block, TILE.rows), span(output_block, TILE.outputs)
    matrix = fetch(w, w_strides, bias, n, outputs, WIDTH, TILE)
    y = multiply(x, x_strides, m, rows, (), 0.0, (matrix,), WIDTH, TILE)[0]
    place, inside = m[:, None] * outputs + n[None, :], (m < rows)[:, None] & (n < outputs)[None, :]
    if before is not None:
        tl.store(before + place, y, mask=inside)
    tl.store(out + place, activate(y, KIND), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    before: Pointer, out: Pointer, rows: Scalar, WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: Constants
) -> None:
    i = span(tl.program_id(0), BLOCK)
    inside = i < rows.to(tl.int64) * WIDTH
    tl.store(out + i, activate(tl.load(before + i, mask=inside).to(tl.float32), KIND), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def activation_backward_kernel(
    grad: Pointer, before: Pointer, out: Pointer, sums: Pointer, rows: Scalar, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, KIND: Constants,
) -> None:  # fmt: skip
    across = tl.cdiv(WIDTH, COLUMNS)
    run = (tl.program_id(0) // across).to(tl.int64)
    m, n = span(run, ROWS), span(tl.program_id(0) % across, COLUMNS)
    place, inside = m[:, None] * WIDTH + n[None, :], (m < rows)[:, None] & (n < WIDTH)[None, :]
    upstream, y = (
        tl.load(grad + place, mask=inside, other=0.0),
        tl.load(before + place, mask=inside, other=0.0),
    )
    result = upstream * activate_with_slope(y.to(tl.float32), KIND)[1]
    tl.store(out + place, result, mask=inside)
    tl.store(sums + run * WIDTH + n, tl.sum(result, 0), mask=n < WIDTH)


def plan(x: Tensor, weight: Tensor, _: Tensor | None, activation: str, keep: bool) -> Function:
    if keep and requested_backend() == "auto":
        return plan_after_cublas(x, weight, activation)
    rows, outputs, target = Rows(x), len(weight), target_of(x.device)
    tile = projection.config(rows.count, outputs, rows.width, x.dtype, target)
    launch = Launch(
        linear_gelu_kernel,
        (tile.blocks(rows.count, outputs),),
        x.device,
        rows=rows.count,
        outputs=outputs,
        x_strides=rows.strides,
        w_strides=weight.stride(),
        WIDTH=rows.width,
        KIND=Activation.of(activation, x.dtype, target),
        **tile.options(),
    )
    new_out = allocator((*rows.leading, outputs), x.dtype, x.device)
    new_before = new_out if keep else allocator((0,), x.dtype, x.device)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
        out, before = new_out(), new_before()
        launch(rows(x), weight, None if bias is None else bias.contiguous(), out, before if keep else None)
        return out, before

    return run


def plan_after_cublas(x: Tensor, weight: Tensor, activation: str) -> Function:
    rows, outputs, block = matrix_shape(x)[0], len(weight), 2048
    kind = Activation.of(activation, x.dtype, target_of(x.device))
    launch = Launch(
        activation_kernel,
        (cdiv(rows * outputs, block),),
        x.device,
        rows=rows,
        WIDTH=outputs,
        BLOCK=block,
        KIND=kind,
    )
    new_out = allocator((*x.shape[:-1], outputs), x.dtype, x.device)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
        out, before = new_out(), F.linear(x, weight, bias).contiguous()
        launch(before, out)
        return out, before

    return run


def plan_backward(grad: Tensor, _: Tensor, activation: str) -> Function:
    (rows, width), device, columns = matrix_shape(grad), grad.device, 64
    runs = cdiv(rows, SUMMED_ROWS)
    launch = Launch(
        activation_backward_kernel,
        (runs * cdiv(width, columns),),
        device,
        rows=rows,
        WIDTH=width,
        ROWS=SUMMED_ROWS,
        COLUMNS=columns,
        KIND=Activation.of(activation, grad.dtype, target_of(device)),
        num_warps=8,
    )
    new_out = allocator(grad.shape, grad.dtype, device)
    new_sums = allocator((runs, width), torch.float32, device)

    def run(grad: Tensor, before: Tensor, _: str) -> tuple[Tensor, Tensor]:
        out, sums = new_out(), new_sums()
        launch(grad.contiguous(), before.contiguous(), out, sums)
        return out, sums

    return run
