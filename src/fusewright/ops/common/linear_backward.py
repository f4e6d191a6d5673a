"""All three gradients of a small `x @ w.T + bias`, in one launch.

cuBLAS would take longer to launch its two products than to run them. Each block makes one tile of one
gradient, and sums in float32, in a fixed order. `linear.is_small` keeps every offset within 32 bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of


class Tile(NamedTuple):
    """One block's share of a product."""

    rows: int
    columns: int
    depth: int  # terms per step

    def blocks(self, rows: int, columns: int) -> int:
        return cdiv(rows, self.rows) * cdiv(columns, self.columns)


def config(rows: int, weights: int, target: Target) -> tuple[Tile, Tile, int]:
    """The tiles of the input's gradient and of the weight's, and the stages. Measured on an H100."""
    if rows <= 32:
        return Tile(16, 32, 256), Tile(64, 128, 16), 3
    if not target.has_large_smem:
        return Tile(64, 64, 64), Tile(64, 64, 64), 3
    if rows <= 512:
        return Tile(64, 32, 128), Tile(64, 128, 64), 4
    if weights < 2**20:
        return Tile(64, 64, 64), Tile(64, 64, 64), 4
    return Tile(128, 128, 64), Tile(128, 128, 64), 3


@triton.jit(do_not_specialize=["rows", "weight_blocks", "input_blocks"])
def linear_gradients_kernel(
    grad: Pointer, sums: Pointer, x: Pointer, w: Pointer, grad_x: Pointer, grad_w: Pointer,
    grad_bias: Pointer, rows: Scalar, weight_blocks: Scalar, input_blocks: Scalar, WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUT: Constants, WEIGHT: Constants, RUN: tl.constexpr, SHARE: tl.constexpr,
) -> None:  # fmt: skip
    """A gradient that is not wanted has no blocks. Each of the bias's takes SHARE outputs."""
    block = tl.program_id(0)
    if block < input_blocks:
        _product_tile(grad, OUTPUTS, 1, w, grad_x, block, rows, OUTPUTS, WIDTH, INPUT)
    elif block < input_blocks + weight_blocks:
        _product_tile(grad, 1, OUTPUTS, x, grad_w, block - input_blocks, OUTPUTS, rows, WIDTH, WEIGHT)
    else:
        n = block_indices(block - input_blocks - weight_blocks, SHARE)
        total = tl.zeros((SHARE,), tl.float32)
        for run in range(tl.cdiv(rows, RUN)):
            total += tl.load(sums + run * OUTPUTS + n, mask=n < OUTPUTS, other=0.0)
        tl.store(grad_bias + n, total, mask=n < OUTPUTS)


@triton.jit
def _product_tile(
    a: Pointer, DOWN: tl.constexpr, ACROSS: tl.constexpr, b: Pointer, out: Pointer, block: Scalar,
    height: Scalar, depth: Scalar, WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """One tile of `out[height, WIDTH] = a[height, depth] @ b`. Only `a` has strides of its own."""
    across = tl.cdiv(WIDTH, TILE.columns)
    m = (block // across * TILE.rows + tl.arange(0, TILE.rows))[:, None]
    n = (block % across * TILE.columns + tl.arange(0, TILE.columns))[None, :]
    total = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    for start in range(0, depth, TILE.depth):
        k = start + tl.arange(0, TILE.depth)
        left = tl.load(
            a + m * DOWN + k[None, :] * ACROSS, mask=(m < height) & (k[None, :] < depth), other=0.0
        )
        right = tl.load(b + k[:, None] * WIDTH + n, mask=(k[:, None] < depth) & (n < WIDTH), other=0.0)
        total = dot(left, right, total)
    tl.store(out + m * WIDTH + n, total, mask=(m < height) & (n < WIDTH))


def differentiator(x: Tensor, weight: Tensor, needs: Sequence[bool], run: int) -> Function:
    """From `(grad, sums, x, weight)` to the gradients of x, the weight and the bias.

    `sums` has one row for each `run` rows of `grad`, and both are contiguous. A gradient that `needs` does
    not ask for is empty.
    """
    (rows, width), outputs, device, share = matrix_shape(x), len(weight), x.device, 256
    for_input, for_weight, stages = config(rows, weight.numel(), target_of(device))
    counts = for_input.blocks(rows, width), for_weight.blocks(outputs, width), cdiv(outputs, share)
    blocks = [count * need for count, need in zip(counts, needs, strict=True)]
    launch = Launch(
        linear_gradients_kernel,
        (sum(blocks),),
        device,
        rows=rows,
        input_blocks=blocks[0],
        weight_blocks=blocks[1],
        WIDTH=width,
        OUTPUTS=outputs,
        INPUT=for_input,
        WEIGHT=for_weight,
        RUN=run,
        SHARE=share,
        num_stages=stages,
    )
    new_x, new_weight, new_bias = (
        allocator(shape if need else (0,), x.dtype, device)
        for shape, need in zip((x.shape, weight.shape, (outputs,)), needs, strict=True)
    )

    def differentiate(grad: Tensor, sums: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        results = new_x(), new_weight(), new_bias()
        launch(grad, sums, x.contiguous(), weight.contiguous(), *results)
        return results

    return differentiate


def plan(_: Tensor, x: Tensor, weight: Tensor, *needs: bool) -> Function:
    """For few rows, which are their own sums."""
    differentiate = differentiator(x, weight, needs, run=1)
    return lambda grad, x, weight, *_: differentiate(grad := grad.contiguous(), grad, x, weight)
