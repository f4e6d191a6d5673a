"""out = activation(x @ w.T + bias)

The product is never read back: inference writes one tensor where PyTorch writes two and reads one, and
training writes the activation's input beside it. With that second store cuBLAS and a separate
activation are quicker, so `auto` trains on those, unless the rows are few. Float32 until the stores.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.activations import Activation, activate
from fusewright.ops.common.linear import fused_epilogue_wins
from fusewright.ops.common.projection import fetch, multiply, tile_position
from fusewright.runtime.allocation import allocator
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView, cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["rows"])
def linear_gelu_kernel(
    x: Pointer, w: Pointer, bias: Pointer, out: Pointer, before: Pointer, rows: Scalar, outputs: Scalar,
    x_strides: Strides, w_strides: Strides, WIDTH: tl.constexpr, TILE: Constants, KIND: Constants,
) -> None:  # fmt: skip
    row_block, output_block = tile_position(rows, tl.cdiv(outputs, TILE.outputs), TILE)
    m, n = block_indices(row_block, TILE.rows), block_indices(output_block, TILE.outputs)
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
    i = block_indices(tl.program_id(0), BLOCK)
    inside = i < rows.to(tl.int64) * WIDTH
    tl.store(out + i, activate(tl.load(before + i, mask=inside).to(tl.float32), KIND), mask=inside)


def plan(x: Tensor, weight: Tensor, _: Tensor | None, activation: str, keep: bool) -> Function:
    rows, outputs, target = RowView(x), len(weight), target_of(x.device)
    if keep and requested_backend() == "auto" and not (rows.count <= 512 and fused_epilogue_wins(x, weight)):
        return plan_after_cublas(x, weight, activation)
    tile = projection.config(rows.count, outputs, rows.width, x.dtype, target)
    launch = Launch(
        linear_gelu_kernel,
        (tile.blocks(rows.count, outputs),),
        x.device,
        rows=rows.count,
        outputs=outputs,
        x_strides=strides_of(x),
        w_strides=strides_of(weight),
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
