"""A block's share of a product with packed weights, for up to 16 rows of x, on tensor cores.

It takes 16 rows of each matrix, and its warps share out the width. A product is the same in any order of its
columns, so they are put in the order in which tensor cores want them from each thread: weights go from memory
to registers, are unpacked there, and are multiplied where they lie. They are rounded to the dtype of x, as
they are for a prompt. Sums are float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.quantized_linear.format import BLOCK
from fusewright.ops.quantized_linear.unpacking import eight_weights, fetch_block
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    block_indices,
    dot,
    pdl_launch_dependents,
    pdl_wait,
    silu,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import Target

MOST_ROWS = 16
OUTPUTS = tl.constexpr(16)


class Tile(NamedTuple):
    rows: int  # of x: 8 or 16
    warps: int  # each takes four blocks of weights a step
    use_pdl: bool = False


def config(rows: int, width: int, outputs: int, target: Target) -> Tile:
    """Measured on an H100: warps enough to fill the card, if that leaves each about three steps."""
    filling = cdiv(12 * target.num_sms, max(cdiv(outputs, OUTPUTS.value), 1))
    return Tile(8 if rows <= 8 else 16, clamp(next_power_of_2(min(filling, cdiv(width, 12 * BLOCK))), 4, 16))


@triton.jit
def project(
    x: Pointer, norm: Pointer, w: Pointer, bias: Pointer, up: Pointer, up_bias: Pointer, residual: Pointer,
    out: Pointer, rows: Scalar, output_block: Scalar, outputs: Scalar, eps: Scalar, WIDTH: tl.constexpr,
    L: Constants, UP: Constants, TILE: Constants,
) -> None:  # fmt: skip
    tl.static_assert(norm is None, "only the one-row form normalises")
    # Four threads share rows `own` and `own + 8`, of x and of the weights, and take a block of each a step.
    STEP: tl.constexpr = 4 * TILE.warps
    thread = tl.arange(0, 32 * TILE.warps)
    own, block = thread % 32 // 4, thread // 32 * 4 + thread % 4
    first = output_block.to(tl.int64) * OUTPUTS + own
    held = _fetch(w, first, outputs, block, WIDTH, L)
    held_up = held if up is None else _fetch(up, first, outputs, block, WIDTH, UP)
    pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)  # only now, as for a batch's other projections

    total = tl.zeros((TILE.warps, OUTPUTS, TILE.rows), tl.float32)
    total_up = total
    for start in range(0, (WIDTH + 31) // 32, STEP):
        values, coming = _load_x(x, own, rows, block + start, WIDTH, TILE), block + start + STEP
        following = _fetch(w, first, outputs, coming, WIDTH, L)
        following_up = following if up is None else _fetch(up, first, outputs, coming, WIDTH, UP)
        if rows > 0:  # always, but without a branch the assembler would put off each load until it is needed
            total = _add_step(total, held, values, L)
            if up is not None:
                total_up = _add_step(total_up, held_up, values, UP)
        held, held_up = following, following_up

    m, n = tl.arange(0, TILE.rows)[None, :], block_indices(output_block, OUTPUTS)[:, None]
    inside = (m < rows) & (n < outputs)
    y = _finished(total, bias, n, outputs)
    if up is not None:
        y = silu(y) * _finished(total_up, up_bias, n, outputs)
    if residual is not None:
        y += tl.load(residual + m * outputs + n, mask=inside)
    tl.store(out + m * outputs + n, y, mask=inside)


@triton.jit
def _fetch(
    w: Pointer, first: Block, outputs: Scalar, block: Block, WIDTH: tl.constexpr, L: Constants
) -> tl.tuple:
    """Past the matrix's end it reads the last again, which is cheaper than masking."""
    block, last = tl.minimum(block, (WIDTH - 1) // 32), outputs - 1
    return fetch_block(w, tl.minimum(first, last), block, L), fetch_block(
        w, tl.minimum(first + 8, last), block, L
    )


@triton.jit
def _load_x(
    x: Pointer, own: Block, rows: Scalar, block: Block, WIDTH: tl.constexpr, TILE: Constants
) -> tl.tuple:
    """A step of x, as four operands `[warps, 32, TILE.rows]`."""
    operands: tl.tuple = ()
    for i in tl.static_range(4):
        m, k = own[:, None], (32 * block + 8 * i)[:, None] + tl.arange(0, 8)[None, :]
        part = tl.load(x + m * WIDTH + k, mask=(m < rows) & (k < WIDTH), other=0.0)
        if TILE.rows == 16:
            part = tl.join(
                part, tl.load(x + (m + 8) * WIDTH + k, mask=(m + 8 < rows) & (k < WIDTH), other=0.0)
            )
        operands += (_arranged(part, TILE.rows).permute(0, 2, 1),)
    return operands


@triton.jit
def _add_step(total: Block, held: tl.tuple, values: tl.tuple, L: Constants) -> Block:
    for i in tl.static_range(4):
        weights = tl.join(eight_weights(held[0], i, L), eight_weights(held[1], i, L))
        total = dot(_arranged(weights.to(values[i].dtype), OUTPUTS), values[i], total)
    return total


@triton.jit
def _arranged(part: Block, ROWS: tl.constexpr) -> Block:
    """From each thread's eight numbers, of one row or two, to `[warps, ROWS, 32]`. No number has to move."""
    WARPS: tl.constexpr = part.shape[0] // 32
    return part.reshape(WARPS, 8, 4, 2, 4, ROWS // 8).permute(0, 5, 1, 3, 2, 4).reshape(WARPS, ROWS, 32)


@triton.jit
def _finished(total: Block, bias: Pointer, n: Block, outputs: Scalar) -> Block:
    return tl.sum(total, 0) + (0.0 if bias is None else tl.load(bias + n, mask=n < outputs))
