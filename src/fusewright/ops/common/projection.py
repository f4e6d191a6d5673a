"""The product inside every projection kernel: `rms_norm(x) @ w.T + bias + residual`.

With few rows the time goes into reading `w`, so each block reads its rows of `w` exactly once, and
asks for them before it waits for the kernel ahead. Everything is summed in float32 and rounded once,
by the caller. There are three forms:

- One row: the block holds its weights in registers and multiplies without tensor cores. Only this form
  can normalise `x`, which it does by scaling the finished sums.
- Up to 16 rows: each warp takes its own slice of the width, so that a narrow block has no idle warps.
- More: an ordinary tiled matrix product.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.runtime.language import (
    Constants, Block,
    Pointer,
    Scalar,
    Strides,
    dot,
    let_next_start,
    prefetch,
    span,
    wait_for_previous,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

MAX_HELD_BYTES = 128 * 1024  # the longest row of weights that the one-row form keeps in registers


class Tile(NamedTuple):
    """One block's share of the product."""

    rows: int  # of x
    outputs: int  # rows of w
    depth: int  # columns per step
    warps: int
    stages: int = 1
    slices: int = 1  # parts of a step that are summed apart
    chained: bool = False  # part of a dependent-launch chain
    early: int = 0
    ahead: int = 0

    def options(self) -> dict[str, Any]:
        return {"TILE": self, "num_warps": self.warps, "num_stages": self.stages, "launch_pdl": self.chained}

    def blocks(self, rows: int, *outputs: int) -> int:
        return cdiv(rows, self.rows) * sum(cdiv(count, self.outputs) for count in outputs)


def normalises(rows: int, width: int, dtype: torch.dtype) -> bool:
    """Whether these sizes take the one-row form."""
    return rows == 1 and width * dtype.itemsize <= MAX_HELD_BYTES


def config(rows: int, outputs: int, width: int, dtype: torch.dtype, target: Target, chained: bool) -> Tile:
    size = dtype.itemsize
    if normalises(rows, width, dtype):
        warps = clamp(next_power_of_2(cdiv(width * size, 4096)), 1, 16)
        depth = min(warps * 32 * 16 // size, next_power_of_2(width))  # 16 bytes a thread
        held = 64 if target == INTERPRETER else 2
        return Tile(1, held, depth, warps, chained=chained)
    if rows <= 16:
        return Tile(16, 64 if target == INTERPRETER else 16, 512 // size, warps=4, stages=4, slices=4, chained=chained, early=1024)
    if size == 4:
        return Tile(64, 64, 16, warps=4, stages=2)
    return Tile(128, 128, 64, warps=8, stages=3 if target.shared_memory >= 128 * 1024 else 2)


@triton.jit
def linear_tile(
    x: Pointer, norm: Pointer, w: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    row_block: Scalar, output_block: Scalar, rows: Scalar, outputs: Scalar,
    x_strides: Strides, w_strides: Strides, eps: Scalar, WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[rows, outputs]`. It is contiguous, and may be `residual`."""
    m, n = span(row_block, TILE.rows), span(output_block, TILE.outputs)
    # Past an edge the last row is read again, which is cheaper than masking every load.
    m_read, n_read = tl.minimum(m, rows - 1), tl.minimum(n, outputs - 1)
    if bias is not None:
        bias += n_read
    if residual is not None:
        residual += m_read[:, None] * outputs + n_read[None, :]
    x_rows, w_rows = x + m_read * x_strides[0], w + n_read * w_strides[0]
    y = project(x_rows, m < rows, x_strides[1], norm, eps, w_rows, w_strides[1], bias, residual, WIDTH, TILE)
    tl.store(out + m[:, None] * outputs + n[None, :], y, mask=(m < rows)[:, None] & (n < outputs)[None, :])


@triton.jit
def project(
    x_rows: Pointer, live: Block, x_step: Scalar, norm: Pointer, eps: Scalar,
    w_rows: Pointer, w_step: Scalar, bias: Pointer, residual: Pointer,
    WIDTH: tl.constexpr, TILE: Constants,
) -> Block:  # fmt: skip
    """The float32 tile `[TILE.rows, TILE.outputs]`, given the address of each row of `x` and `w`."""
    let_next_start(TILE.chained)
    if TILE.rows == 1:
        weights = _hold(w_rows[:, None], w_step, WIDTH, TILE.depth, "evict_first")
        if norm is not None:
            gains = _hold(norm, 1, WIDTH, TILE.depth, "")
    elif TILE.chained and TILE.early > 0:
        line = tl.minimum(tl.arange(0, TILE.early // 64) * 64, WIDTH - 1)
        prefetch(w_rows[:, None] + line[None, :] * w_step)
    extra = tl.zeros((TILE.rows, TILE.outputs), tl.float32)
    if bias is not None:
        extra += tl.load(bias)[None, :]

    wait_for_previous(TILE.chained)
    if residual is not None:
        carried = tl.load(residual)
    if TILE.rows == 1:
        pieces = _hold(x_rows[:, None], x_step, WIDTH, TILE.depth, "")
        products = tl.zeros((TILE.outputs, TILE.depth), tl.float32)
        squares = tl.zeros((1, TILE.depth), tl.float32)
        for i in tl.static_range(len(pieces)):
            piece = pieces[i].to(tl.float32)
            if norm is not None:
                squares += piece * piece
                piece *= gains[i].to(tl.float32)
            products += weights[i].to(tl.float32) * piece
        y = tl.sum(products, 1)[None, :]
        if norm is not None:
            y *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    else:
        tl.static_assert(norm is None, "only the one-row form normalises")
        if TILE.slices > 1:
            y = _sliced_product(x_rows, live, x_step, w_rows, w_step, WIDTH, TILE)
        else:
            y = _tiled_product(x_rows, live, x_step, w_rows, w_step, WIDTH, TILE)
    if residual is not None:
        extra += carried
    return y + extra


@triton.jit
def _hold(rows: Pointer, step: Scalar, WIDTH: tl.constexpr, DEPTH: tl.constexpr, EVICT: tl.constexpr) -> tl.tuple:
    """Whole rows, as pieces `DEPTH` wide. One padded block would waste up to half its registers."""
    pieces = ()
    for i in tl.static_range((WIDTH + DEPTH - 1) // DEPTH):
        k = span(i, DEPTH)[None, :]
        if (i + 1) * DEPTH <= WIDTH:
            pieces += (tl.load(rows + k * step, eviction_policy=EVICT),)
        else:
            pieces += (tl.load(rows + k * step, mask=k < WIDTH, other=0.0, eviction_policy=EVICT),)
    return pieces


@triton.jit
def _sliced_product(
    x_rows: Pointer, live: Block, x_step: Scalar, w_rows: Pointer, w_step: Scalar,
    WIDTH: tl.constexpr, TILE: Constants,
) -> Block:  # fmt: skip
    PART: tl.constexpr = TILE.depth // TILE.slices
    columns = tl.arange(0, TILE.slices)[:, None, None] * PART + tl.arange(0, PART)[None, None, :]
    total = tl.zeros((TILE.slices, TILE.outputs, TILE.rows), tl.float32)
    for start in range(0, WIDTH, TILE.depth):
        k = (start + columns).to(tl.int64)
        w = tl.load(w_rows[None, :, None] + k * w_step, mask=k < WIDTH, other=0.0)
        x = tl.load(x_rows[None, :, None] + k * x_step, mask=live[None, :, None] & (k < WIDTH), other=0.0)
        total = dot(w, tl.permute(x, (0, 2, 1)), total)
    return tl.trans(tl.sum(total, 0))


@triton.jit
def _tiled_product(
    x_rows: Pointer, live: Block, x_step: Scalar, w_rows: Pointer, w_step: Scalar,
    WIDTH: tl.constexpr, TILE: Constants,
) -> Block:  # fmt: skip
    total = tl.zeros((TILE.rows, TILE.outputs), tl.float32)
    for start in range(0, WIDTH, TILE.depth):
        k = (start + tl.arange(0, TILE.depth)).to(tl.int64)[None, :]
        w = tl.load(w_rows[:, None] + k * w_step, mask=k < WIDTH, other=0.0)
        x = tl.load(x_rows[:, None] + k * x_step, mask=live[:, None] & (k < WIDTH), other=0.0)
        total = dot(x, tl.trans(w), total)
    return total
