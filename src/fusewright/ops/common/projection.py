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


def config(
    rows: int, outputs: int, width: int, dtype: torch.dtype, target: Target, *, matrices: int = 1, chained: bool = False
) -> Tile:
    """The tile for a block that multiplies x by `matrices` matrices, each `[outputs, width]`."""
    size = dtype.itemsize
    if normalises(rows, width, dtype):
        warps = clamp(next_power_of_2(cdiv(width * size, 2048)), 1, 8)
        depth = min(warps * 32 * 16 // size, next_power_of_2(width))  # 16 bytes a thread
        held = 64 if target == INTERPRETER else (4 if width * size <= 4096 else 2) // matrices
        return Tile(1, held, depth, warps, chained=chained)
    if rows <= 16:
        tall = 64 if target == INTERPRETER else 16
        return Tile(16, tall, 512 // size, warps=4, stages=3, slices=4, chained=chained, early=1024)
    if size == 4:
        return Tile(64, 64 // matrices, 16, warps=4, stages=2)
    return Tile(128, 128 // matrices, 64, warps=8, stages=3 if target.shared_memory >= 128 * 1024 else 2)


@triton.jit
def linear_tile(
    x: Pointer, norm: Pointer, w: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    row_block: Scalar, output_block: Scalar, rows: Scalar, outputs: Scalar,
    x_strides: Strides, w_strides: Strides, eps: Scalar, WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[rows, outputs]`. It is contiguous, and may be `residual`."""
    m, n = span(row_block, TILE.rows), span(output_block, TILE.outputs)
    place, inside = m[:, None] * outputs + n[None, :], (m < rows)[:, None] & (n < outputs)[None, :]
    matrix = fetch(w, w_strides, bias, n, outputs, WIDTH, TILE)
    gains = fetch_norm(norm, WIDTH, TILE)
    wait_for_previous(TILE.chained)
    if residual is not None:
        carried = tl.load(residual + place, mask=inside)
    y = multiply(x, x_strides, m, rows, gains, eps, (matrix,), WIDTH, TILE)[0]
    if residual is not None:
        y += carried
    tl.store(out + place, y, mask=inside)


@triton.jit
def fetch(
    w: Pointer, strides: Strides, bias: Pointer, n: Block, outputs: Scalar, WIDTH: tl.constexpr, TILE: Constants
) -> tl.tuple:
    """Start on rows `n` of a matrix. This needs no wait, since no kernel of a chain writes weights.

    The result is for `multiply`: the weights themselves or else where they are, and the bias.
    """
    n = tl.minimum(n, outputs - 1)  # reading the last row again is cheaper than masking every load
    w += n * strides[0]
    if TILE.rows == 1:
        weights = _hold(w[:, None], strides[1], WIDTH, TILE.depth, "evict_first")
        if TILE.ahead > 0:
            if tl.program_id(0) < TILE.ahead:
                line = tl.minimum(tl.arange(0, 32) * 64, WIDTH - 1)
                prefetch(w[:, None] + (TILE.ahead * TILE.outputs) * strides[0] + line[None, :])
    else:
        weights = (w, tl.cast(strides[1], tl.int64))
        if TILE.chained and TILE.early > 0:
            line = tl.minimum(tl.arange(0, TILE.early // 64) * 64, WIDTH - 1)
            prefetch(w[:, None] + line[None, :] * strides[1])
    return weights, tl.zeros(n.shape, tl.float32) if bias is None else tl.load(bias + n)


@triton.jit
def fetch_norm(norm: Pointer, WIDTH: tl.constexpr, TILE: Constants) -> tl.tuple:
    tl.static_assert(norm is None or TILE.rows == 1, "only the one-row form normalises")
    return () if norm is None else _hold(norm, 1, WIDTH, TILE.depth, "")


@triton.jit
def multiply(
    x: Pointer, strides: Strides, m: Block, rows: Scalar, gains: tl.tuple, eps: Scalar, matrices: tl.tuple,
    WIDTH: tl.constexpr, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    """Rows `m` of x times each fetched matrix, plus its bias: float32 `[TILE.rows, TILE.outputs]` each."""
    if TILE.rows == 1:
        sums = _one_row(x, strides[1], gains, eps, matrices, WIDTH, TILE)
    elif TILE.slices > 1:
        sums = _sliced(x + m * strides[0], strides[1], m < rows, matrices, WIDTH, TILE)
    else:
        sums = _tiled(x + m * strides[0], strides[1], m < rows, matrices, WIDTH, TILE)
    results = ()
    for j in tl.static_range(len(matrices)):
        results += (sums[j] + matrices[j][1][None, :],)
    return results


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
def _one_row(
    x: Pointer, step: Scalar, gains: tl.tuple, eps: Scalar, matrices: tl.tuple, WIDTH: tl.constexpr, TILE: Constants
) -> tl.tuple:
    raw, pieces = _hold(x, step, WIDTH, TILE.depth, ""), ()
    squares = tl.zeros((1, TILE.depth), tl.float32)
    for i in tl.static_range(len(raw)):
        piece = raw[i].to(tl.float32)
        if len(gains) > 0:
            squares += piece * piece
            piece *= gains[i].to(tl.float32)
        pieces += (piece,)
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps) if len(gains) > 0 else 1.0

    sums = ()
    for j in tl.static_range(len(matrices)):
        products = tl.zeros((TILE.outputs, TILE.depth), tl.float32)
        for i in tl.static_range(len(pieces)):
            products += matrices[j][0][i].to(tl.float32) * pieces[i]
        sums += (tl.sum(products, 1)[None, :] * scale,)
    return sums


@triton.jit
def _sliced(
    x: Pointer, step: Scalar, live: Block, matrices: tl.tuple, WIDTH: tl.constexpr, TILE: Constants
) -> tl.tuple:
    PART: tl.constexpr = TILE.depth // TILE.slices
    columns = tl.arange(0, TILE.slices)[:, None, None] * PART + tl.arange(0, PART)[None, None, :]
    first = tl.zeros((TILE.slices, TILE.outputs, TILE.rows), tl.float32)
    second = first
    for start in range(0, WIDTH, TILE.depth):
        k = (start + columns).to(tl.int64)
        part = tl.load(x[None, :, None] + k * step, mask=live[None, :, None] & (k < WIDTH), other=0.0)
        part = tl.permute(part, (0, 2, 1))
        first = dot(_columns(matrices[0][0][0][None, :, None], matrices[0][0][1], k, WIDTH), part, first)
        if len(matrices) > 1:
            second = dot(_columns(matrices[1][0][0][None, :, None], matrices[1][0][1], k, WIDTH), part, second)
    return tl.trans(tl.sum(first, 0)), tl.trans(tl.sum(second, 0))


@triton.jit
def _tiled(
    x: Pointer, step: Scalar, live: Block, matrices: tl.tuple, WIDTH: tl.constexpr, TILE: Constants
) -> tl.tuple:
    first = tl.zeros((TILE.rows, TILE.outputs), tl.float32)
    second = first
    for start in range(0, WIDTH, TILE.depth):
        k = (start + tl.arange(0, TILE.depth)).to(tl.int64)[None, :]
        part = tl.load(x[:, None] + k * step, mask=live[:, None] & (k < WIDTH), other=0.0)
        first = dot(part, tl.trans(_columns(matrices[0][0][0][:, None], matrices[0][0][1], k, WIDTH)), first)
        if len(matrices) > 1:
            second = dot(part, tl.trans(_columns(matrices[1][0][0][:, None], matrices[1][0][1], k, WIDTH)), second)
    return first, second


@triton.jit
def _columns(rows: Pointer, step: Scalar, k: Block, WIDTH: tl.constexpr) -> Block:
    return tl.load(rows + k * step, mask=k < WIDTH, other=0.0)
