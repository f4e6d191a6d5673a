"""What the three attention kernels share: which tiles to visit, how to load them, and their scores.

Causality, the window and the documents leave each query one run of keys, whose ends never move back
from one query to the next. The same holds for a key's queries. So a block need only visit the tiles
from its first row's start to its last row's stop, and compare positions only at either edge.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.common.activations import tanh_with_slope
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # the highest score before any key; -inf would give inf - inf
# Lengths and whatever follows from them, so that a new length compiles nothing.
UNSPECIALISED = ("queries", "keys", "before", "after", "pairs", "together", "threshold")


class Settings(NamedTuple):
    """A block holds `own` rows of one side, and walks along the other side `tile` rows at a time."""

    own: int
    tile: int
    heads: int
    group: int  # query heads for each key head
    channels: int
    padded: int  # channels, up to a power of two
    grain: int  # what all strides are a multiple of
    precision: str
    cap: str  # "none", "quick" or "exact"
    raw: bool  # whether scores stay unscaled until the exponential, which saves two operations on each
    mask_rows: bool  # whether the mask differs from query to query
    described: bool  # whether tiles come through tensor descriptors, and products run in the background


@triton.jit
def place(blocks: Scalar, pairs: Scalar, together: Scalar) -> tl.tuple:
    """This program's (batch, head) pair and block.

    As many pairs as the L2 cache can serve run `together`, and among them early blocks start first.
    """
    section, within = tl.program_id(0) // (together * blocks), tl.program_id(0) % (together * blocks)
    size = tl.minimum(together, pairs - section * together)
    return section * together + within % size, within // size


@triton.jit
def run_of(rows: Block, band: tl.tuple, documents: Pointer) -> tl.tuple:
    """Where the other side's rows that these see start and stop."""
    own, other, before, after = band
    rows = tl.minimum(rows, own - 1)
    position = rows + (other - own)
    start, stop = tl.maximum(position - before, 0), tl.minimum(position + after + 1, other)
    if documents is not None:
        start = tl.maximum(start, tl.load(documents + 2 * rows))
        stop = tl.minimum(stop, tl.load(documents + 2 * rows + 1))
    return start, stop


@triton.jit
def walk(first: Scalar, band: tl.tuple, documents: Pointer, S: Constants) -> tl.tuple:
    """A block's first tile, their number, and the edges to hand to `within_edges`."""
    top, bottom = run_of(first, band, documents), run_of(first + S.own - 1, band, documents)
    start = top[0] // 16 * 16
    # Never none: for a loop that may be skipped, ptxas makes each product wait for the one before.
    tiles = tl.cdiv(tl.maximum(bottom[1] - start, 1), S.tile)
    tl.assume(tiles > 0)
    return start, tiles, (bottom[0], top[1], run_of(first + tl.arange(0, S.own), band, documents))


@triton.jit
def within_edges(scores: Block, first: Scalar, edges: tl.tuple) -> Block:
    shared_start, shared_stop, runs = edges
    if (first < shared_start) | (first + scores.shape[1] > shared_stop):
        j = tl.arange(0, scores.shape[1])[None, :]
        seen = (j >= (runs[0] - first)[:, None]) & (j < (runs[1] - first)[:, None])
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def _addresses(
    x: Pointer, strides: Strides, at: tl.tuple, length: Scalar, ROWS: tl.constexpr, S: Constants
) -> tl.tuple:
    b, h, first = at
    i, d = tl.arange(0, ROWS), tl.arange(0, S.padded)[None, :]
    corner = b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1] + tl.cast(first, tl.int64) * strides[2]
    inside = (i < length - first)[:, None]
    if S.channels < S.padded:
        inside &= d < S.channels
    return x + tl.multiple_of(corner, S.grain) + (
        tl.multiple_of(i * strides[2], S.grain)[:, None] + d
    ), inside


@triton.jit
def load_rows(
    x: Pointer, strides: Strides, at: tl.tuple, length: Scalar, ROWS: tl.constexpr, S: Constants
) -> Block:
    """Rows of one head, from `at`, which is (batch, head, row). Past either end they are zero."""
    addresses, inside = _addresses(x, strides, at, length, ROWS, S)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def load_tile(
    x: Pointer, strides: Strides, at: tl.tuple, length: Scalar, ROWS: tl.constexpr, S: Constants
) -> Block:
    """`load_rows` for an operand of a product, which may be a tensor descriptor."""
    if S.described:
        return x.load([at[0], at[1], at[2], 0]).reshape(ROWS, S.padded)
    else:
        return load_rows(x, strides, at, length, ROWS, S)


@triton.jit
def store_rows(x: Pointer, strides: Strides, at: tl.tuple, length: Scalar, rows: Block, S: Constants) -> None:
    addresses, inside = _addresses(x, strides, at, length, rows.shape[0], S)
    tl.store(addresses, rows, mask=inside)


@triton.jit
def scores_of(
    products: Block, scale: Scalar, softcap: Scalar, mask: Pointer, mask_layout: tl.tuple, at: tl.tuple,
    S: Constants,
) -> tl.tuple:  # fmt: skip
    """The scores, and their slope through the cap. `at` is (batch, head, query, key, number of queries)."""
    scores, slope = products, 1.0
    if S.cap == "exact":
        scores, slope = tanh_with_slope(scores * (scale / softcap))
        scores *= softcap
    elif S.cap == "quick":  # off by 1e-7 of the cap
        scores = 1 - 2 / (1 + tl.exp2(scores * (2 * LOG2_E * scale / softcap)))
        scores, slope = scores * softcap, 1 - scores * scores
    elif not S.raw:
        scores *= scale
    if mask is not None:
        b, h, i, j, queries = at
        strides, keys = mask_layout, mask_layout[4]
        mask += b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1] + j.to(tl.int64) * strides[3]
        if S.mask_rows:
            entries = tl.load(mask + i.to(tl.int64) * strides[2], mask=(i < queries) & (j < keys), other=0)
        else:
            entries = tl.load(mask, mask=j < keys, other=0)
        if entries.dtype.is_floating():
            scores += entries.to(tl.float32)
        else:
            scores = tl.where(entries != 0, scores, float("-inf"))
    return scores, slope
