"""The product inside every projection kernel: `rms_norm(x) @ w.T + bias + residual`.

With few rows the time goes into reading `w`, so each block reads its rows of `w` exactly once. A kernel
calls `begin`, then `fetch` for each of its one or two matrices, waits for the kernel ahead, and calls
`multiply`. Everything is summed in float32 and rounded once, by the caller. There are three forms:

- One row: the block holds its weights in registers, loaded before the wait, and multiplies without
  tensor cores. Only this form can normalise `x`, which it does by scaling the finished sums.
- Up to 16 rows: each warp takes its own slice of the width, so that a narrow block has no idle warps.
- More: an ordinary tiled matrix product.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    Strides,
    block_indices,
    dot,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

MAX_HELD_BYTES = 64 * 1024  # the longest row of weights that the one-row form keeps in registers


class Tile(NamedTuple):
    """One block's share of the product."""

    rows: int  # of x
    outputs: int  # rows of w
    depth: int  # columns per step
    warps: int
    stages: int = 1
    slices: int = 1  # parts of a step that are summed apart
    use_pdl: bool = False  # part of a dependent-launch chain

    def options(self) -> dict[str, Any]:
        return {"TILE": self, "num_warps": self.warps, "num_stages": self.stages, "launch_pdl": self.use_pdl}

    def blocks(self, rows: int, *outputs: int) -> int:
        return cdiv(rows, self.rows) * sum(cdiv(count, self.outputs) for count in outputs)


def normalises(rows: int, width: int, dtype: torch.dtype) -> bool:
    """Whether these sizes take the one-row form."""
    return rows == 1 and width * dtype.itemsize <= MAX_HELD_BYTES


def config(
    rows: int,
    outputs: int,
    width: int,
    dtype: torch.dtype,
    target: Target,
    *,
    matrices: int = 1,
    adds: bool = False,
    use_pdl: bool = False,
) -> Tile:
    """The tile for a block that multiplies x by `matrices` matrices, each `[outputs, width]`.

    `adds` is whether there is a residual.
    """
    size = dtype.itemsize
    if normalises(rows, width, dtype):
        tile = _one_row_tile(width, size, matrices, adds)
    elif rows <= 16:
        tile = _few_rows_tile(rows, outputs, width, size, matrices, target)
    elif size == 4:
        tile = Tile(64, 64 // matrices, depth=16, warps=4, stages=2)
    elif not target.has_large_smem:
        tile = Tile(128, 128 // matrices, depth=64 if target.shared_memory > 2**15 else 32, warps=8, stages=2)
    elif cdiv(rows, 128) * cdiv(outputs * matrices, 256) >= 2 * target.num_sms:
        tile = Tile(128, 256 // matrices, depth=64, warps=8, stages=4)
    else:
        tile = Tile(64, 64 if rows <= 64 else 128 // matrices, depth=64, warps=4, stages=4)
    if target.name == INTERPRETER.name:  # it pays by the block
        tile = tile._replace(outputs=64)
    return tile._replace(use_pdl=use_pdl)


def _one_row_tile(width: int, size: int, matrices: int, adds: bool) -> Tile:
    # Small blocks won every sweep on an H100: they fill the gaps that the kernel ahead leaves.
    warps = clamp(next_power_of_2(cdiv(width * size, 2048)), 1, 4 if width * size <= 18 * 1024 else 8)
    depth = min(warps * 32 * 16 // size, next_power_of_2(width))  # 16 bytes a thread
    pieces, short_pair = cdiv(width, depth), matrices > 1 and warps == 1
    return Tile(1, 1 if pieces > 9 else 2 if pieces > 4 or adds or short_pair else 4, depth, warps)


def _few_rows_tile(rows: int, outputs: int, width: int, size: int, matrices: int, target: Target) -> Tile:
    # The fewer blocks there are, the more bytes each must have in flight to keep memory busy.
    blocks = cdiv(outputs, 16) * matrices
    if blocks >= 8 * target.num_sms:
        warps, step, stages = 1, 128, 4
    elif width <= 2048:
        warps, step, stages = 2, 256, 5
    elif blocks > target.num_sms:
        warps, step, stages = 4, 512, 5
    else:
        warps, step, stages = 4, 1024, 6
    fitting = 1 + target.shared_memory * 3 // 4 // (16 * (1 + matrices) * step)
    return Tile(8 if rows <= 8 else 16, 16, step // size, warps, min(stages, fitting), slices=warps)


@triton.jit
def begin(TILE: Constants) -> None:
    """Let the next kernel of a chain start. A batch waits first, since it fetches nothing early.

    Else several kernels would start at once, each crowded onto whichever multiprocessors had room.
    """
    if TILE.rows > 1:
        pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)


@triton.jit
def tile_position(rows: Scalar, across: Scalar, TILE: Constants) -> tl.tuple:
    """This block's (row block, output block)."""
    if TILE.rows <= 16:
        return tl.program_id(0) // across, tl.program_id(0) % across
    else:
        return in_bands(tl.program_id(0), tl.cdiv(rows, TILE.rows), across, 8)


@triton.jit
def in_bands(tile: Scalar, down: Scalar, across: Scalar, BAND: tl.constexpr) -> tl.tuple:
    """A tile's (row, column) among `down` by `across`. BAND rows advance together, to share weights in L2."""
    first, place = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(down - first, BAND).to(tl.int32)
    return first + place % height, place // height


@triton.jit
def linear_tile(
    x: Pointer, norm: Pointer, w: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    row_block: Scalar, output_block: Scalar, rows: Scalar, outputs: Scalar,
    x_strides: Strides, w_strides: Strides, eps: Scalar, WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[rows, outputs]`. It is contiguous, and may be `residual`."""
    m, n = block_indices(row_block, TILE.rows), block_indices(output_block, TILE.outputs)
    place, inside = m[:, None] * outputs + n[None, :], (m < rows)[:, None] & (n < outputs)[None, :]
    matrix = fetch(w, w_strides, bias, n, outputs, WIDTH, TILE)
    gains = fetch_norm(norm, WIDTH, TILE)
    pdl_wait(TILE.use_pdl)
    if residual is not None and norm is None and TILE.rows == 1:
        # The sums start from it. Added last it would be loaded last, and the block would wait a second time.
        start = tl.load(residual + tl.minimum(n, outputs - 1)[:, None]).to(tl.float32)
        y = _one_row(x, x_strides[1], gains, eps, (matrix,), start, WIDTH, TILE)[0] + matrix[2][None, :]
    else:
        carried = 0.0 if residual is None else tl.load(residual + place, mask=inside)
        y = multiply(x, x_strides, m, rows, gains, eps, (matrix,), WIDTH, TILE)[0] + carried
    tl.store(out + place, y, mask=inside)


@triton.jit
def fetch(
    w: Pointer,
    strides: Strides,
    bias: Pointer,
    n: Block,
    outputs: Scalar,
    WIDTH: tl.constexpr,
    TILE: Constants,
) -> tl.tuple:
    """Start on rows `n` of a matrix. This needs no wait, since no kernel of a chain writes weights.

    Returns (weights, stride, bias) for `multiply`. Only the one-row form loads the weights here; the
    others get the rows' addresses. Prefetching those into L2 gained nothing on an H100.
    """
    n = tl.minimum(n, outputs - 1)  # reading the last row again is cheaper than masking every load
    weights = w + n * strides[0]
    if TILE.rows == 1:
        weights = _hold(weights[:, None], strides[1], WIDTH, TILE.depth, "evict_first")
    shift = tl.zeros(n.shape, tl.float32) if bias is None else tl.load(bias + n)
    return weights, tl.cast(strides[1], tl.int64), shift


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
        sums = _one_row(x, strides[1], gains, eps, matrices, 0.0, WIDTH, TILE)
    elif TILE.slices > 1:
        sums = _sliced(x + m * strides[0], strides[1], m < rows, matrices, WIDTH, TILE)
    else:
        sums = _tiled(x + m * strides[0], strides[1], m < rows, matrices, WIDTH, TILE)
    results: tl.tuple = ()
    for j in tl.static_range(len(matrices)):
        results += (sums[j] + matrices[j][2][None, :],)
    return results


@triton.jit
def _hold(
    rows: Pointer, step: Scalar, WIDTH: tl.constexpr, DEPTH: tl.constexpr, EVICT: tl.constexpr
) -> tl.tuple:
    """Whole rows, as pieces `DEPTH` wide. One padded block would waste up to half its registers."""
    pieces: tl.tuple = ()
    for i in tl.static_range((WIDTH + DEPTH - 1) // DEPTH):
        k = block_indices(i, DEPTH)[None, :]
        if (i + 1) * DEPTH <= WIDTH:
            pieces += (tl.load(rows + k * step, eviction_policy=EVICT),)
        else:
            pieces += (tl.load(rows + k * step, mask=k < WIDTH, other=0.0, eviction_policy=EVICT),)
    return pieces


@triton.jit
def _one_row(
    x: Pointer, step: Scalar, gains: tl.tuple, eps: Scalar, matrices: tl.tuple, start: Block,
    WIDTH: tl.constexpr, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    raw = _hold(x, step, WIDTH, TILE.depth, "")
    pieces: tl.tuple = ()
    squares = tl.zeros((1, TILE.depth), tl.float32)
    for i in tl.static_range(len(raw)):
        piece = raw[i].to(tl.float32)
        if len(gains) > 0:
            squares += piece * piece
            piece *= gains[i].to(tl.float32)
        pieces += (piece,)
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps) if len(gains) > 0 else 1.0

    sums: tl.tuple = ()
    for j in tl.static_range(len(matrices)):
        products = tl.zeros((TILE.outputs, TILE.depth), tl.float32)
        products = tl.where(tl.arange(0, TILE.depth)[None, :] == 0, start, products)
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
        first = dot(_columns(matrices[0], k, WIDTH), part, first)
        if len(matrices) > 1:
            second = dot(_columns(matrices[1], k, WIDTH), part, second)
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
        first = dot(part, tl.trans(_columns(matrices[0], k, WIDTH)), first)
        if len(matrices) > 1:
            second = dot(part, tl.trans(_columns(matrices[1], k, WIDTH)), second)
    return first, second


@triton.jit
def _columns(matrix: tl.tuple, k: Block, WIDTH: tl.constexpr) -> Block:
    rows, step, _ = matrix
    return tl.load(rows[:, None] + k * step, mask=k < WIDTH, other=0.0)
