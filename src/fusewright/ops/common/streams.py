"""How the hyper-connection kernels see contiguous streams `x[tokens, n, width]`.

A block is `[streams, columns]`, with the streams padded to a power of two, or a single row of that. Each
thread has its own columns of every stream, so mixing needs no exchange between threads. The helpers
take pointers to some columns of a token's first stream, and a mask of those that exist.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Block, Constants, Pointer, Scalar, dot
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, target_of


class Tile(NamedTuple):
    streams: int
    padded: int
    width: int
    columns: int
    run: int  # neighbouring columns that one thread takes; Triton is told of no longer runs
    precision: str  # of float32 products


class Tiling:
    """Tiles of `x` for up to `warps` warps. Unless they may run `across_tokens`, they end with a token."""

    def __init__(self, x: Tensor, warps: int, *, across_tokens: bool = False) -> None:
        (n, width), target = x.shape[-2:], target_of(x.device)
        self.device, self.tokens, padded = x.device, math.prod(x.shape[:-2]), next_power_of_2(n)
        vector = min(16 // x.itemsize, 32 // padded)
        columns = 1024 if target == INTERPRETER else 32 * warps * vector  # it pays by the block
        if not across_tokens:
            columns = clamp(next_power_of_2(width), 32, columns)
        vector = min(vector, columns // 32)
        self.warps = min(warps, columns // (32 * vector))
        self.tile = Tile(n, padded, width, columns, math.gcd(vector, width), target.float32_precision)
        self.blocks = (
            cdiv(self.tokens * width, columns) if across_tokens else self.tokens * cdiv(width, columns)
        )

    def launch(self, kernel: Any, blocks: int, **fixed: Any) -> Launch:
        return Launch(kernel, (blocks,), self.device, TILE=self.tile, num_warps=self.warps, **fixed)


@triton.jit
def token_tile(block: Scalar, TILE: Constants) -> tl.tuple:
    """The token and the columns of tile number `block`."""
    ACROSS: tl.constexpr = (TILE.width + TILE.columns - 1) // TILE.columns
    return (block // ACROSS).to(tl.int64), columns_from(block % ACROSS * TILE.columns, TILE)


@triton.jit
def columns_from(start: Scalar, TILE: Constants) -> Block:
    return tl.max_contiguous(tl.arange(0, TILE.columns) + start, TILE.run)[None, :]


@triton.jit
def load_stacked(x: Pointer, inside: Block, TILE: Constants) -> Block:
    m = tl.arange(0, TILE.padded)[:, None]
    return tl.load(x + m * TILE.width, mask=inside & (m < TILE.streams), other=0.0)


@triton.jit
def store_stacked(out: Pointer, inside: Block, values: Block, TILE: Constants) -> None:
    m = tl.arange(0, TILE.padded)[:, None]
    tl.store(out + m * TILE.width, values, mask=inside & (m < TILE.streams))


@triton.jit
def load_each(x: Pointer, inside: Block, TILE: Constants) -> tl.tuple:
    """Every stream as a row of its own. Loading them before any use puts them all in flight at once."""
    rows: tl.tuple = ()
    for i in tl.static_range(TILE.streams):
        rows += (tl.load(x + i * TILE.width, mask=inside, other=0.0),)
    return rows


@triton.jit
def load_weights(first: Pointer, TILE: Constants) -> Block:
    """A float32 column with one weight for each stream."""
    m = tl.arange(0, TILE.padded)[:, None]
    return tl.load(first + m, mask=m < TILE.streams, other=0.0).to(tl.float32)


@triton.jit
def store_weights(first: Pointer, values: Block, TILE: Constants) -> None:
    m = tl.arange(0, TILE.padded)
    tl.store(first + m, values, mask=m < TILE.streams)


@triton.jit
def weighted_sum(weights: Block, stacked: Block) -> Block:
    return tl.sum(weights * stacked, 0, keep_dims=True)


@triton.jit
def add_product(total: Block, x: Block, other: Block, PRECISION: tl.constexpr) -> Block:
    """`total + x @ other` to float32 accuracy, where `other` is float32 or has the dtype of `x`."""
    if x.dtype == tl.bfloat16 and other.dtype == tl.float32:
        # Three bfloat16 terms hold a float32 exactly, and the streams can stay as they are.
        high = _upper_half(other)
        middle = _upper_half(other - high)
        product = dot(x, (other - high - middle).to(tl.bfloat16), None)
        product = dot(x, high.to(tl.bfloat16), dot(x, middle.to(tl.bfloat16), product))
    else:
        product = dot(x.to(other.dtype), other, None, PRECISION)
    # Tensor cores round their sums toward zero, so a long sum is kept outside them. Hence the fma.
    return tl.fma(product, 1.0, total)


@triton.jit
def _upper_half(x: Block) -> Block:
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
