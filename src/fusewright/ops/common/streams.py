"""Tiling and device functions for hyper-connection kernels, on contiguous `x[tokens, streams, hidden_size]`.

A tile is `[padded_streams, block_d]`, or one row of that. Each thread owns the same columns of every stream,
so mixing needs no cross-thread communication. The loads and stores take pointers to columns of a token's
first stream, and a mask for those columns.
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


class Config(NamedTuple):
    num_streams: int
    padded_streams: int  # the next power of two
    hidden_size: int
    block_d: int
    vec_size: int  # contiguous columns per thread; `tl.max_contiguous` keeps Triton from using more
    precision: str  # `input_precision` for float32


class Tiling:
    """Tiles of `x` for at most `max_warps` warps. A tile stays within one token unless `across_tokens`."""

    def __init__(self, x: Tensor, max_warps: int, *, across_tokens: bool = False) -> None:
        (num_streams, hidden_size), target = x.shape[-2:], target_of(x.device)
        self.device, self.num_tokens = x.device, math.prod(x.shape[:-2])
        padded_streams = next_power_of_2(num_streams)
        vec_size = min(16 // x.itemsize, 32 // padded_streams)
        # The interpreter's cost is per program.
        block_d = 1024 if target == INTERPRETER else 32 * max_warps * vec_size
        if not across_tokens:
            block_d = clamp(next_power_of_2(hidden_size), 32, block_d)
        vec_size = min(vec_size, block_d // 32)
        self.num_warps = min(max_warps, block_d // (32 * vec_size))
        vec_size = math.gcd(vec_size, hidden_size)
        self.config = Config(
            num_streams, padded_streams, hidden_size, block_d, vec_size, target.float32_precision
        )
        if across_tokens:
            self.num_tiles = cdiv(self.num_tokens * hidden_size, block_d)
        else:
            self.num_tiles = self.num_tokens * cdiv(hidden_size, block_d)

    def launch(self, kernel: Any, num_programs: int, **fixed: Any) -> Launch:
        return Launch(
            kernel, (num_programs,), self.device, CFG=self.config, num_warps=self.num_warps, **fixed
        )


@triton.jit
def tile_coords(tile: Scalar, CFG: Constants) -> tl.tuple:
    """The token and the column indices of a tile."""
    TILES_PER_TOKEN: tl.constexpr = (CFG.hidden_size + CFG.block_d - 1) // CFG.block_d
    return (tile // TILES_PER_TOKEN).to(tl.int64), column_indices(tile % TILES_PER_TOKEN * CFG.block_d, CFG)


@triton.jit
def column_indices(start: Scalar, CFG: Constants) -> Block:
    return tl.max_contiguous(tl.arange(0, CFG.block_d) + start, CFG.vec_size)[None, :]


@triton.jit
def load_tile(x: Pointer, mask: Block, CFG: Constants) -> Block:
    streams = tl.arange(0, CFG.padded_streams)[:, None]
    return tl.load(x + streams * CFG.hidden_size, mask=mask & (streams < CFG.num_streams), other=0.0)


@triton.jit
def store_tile(out: Pointer, mask: Block, values: Block, CFG: Constants) -> None:
    streams = tl.arange(0, CFG.padded_streams)[:, None]
    tl.store(out + streams * CFG.hidden_size, values, mask=mask & (streams < CFG.num_streams))


@triton.jit
def load_stream_rows(x: Pointer, mask: Block, CFG: Constants) -> tl.tuple:
    """A tuple with one row per stream. Issuing every load before any use keeps them all in flight."""
    rows: tl.tuple = ()
    for i in tl.static_range(CFG.num_streams):
        rows += (tl.load(x + i * CFG.hidden_size, mask=mask, other=0.0),)
    return rows


@triton.jit
def load_weights(weights: Pointer, CFG: Constants) -> Block:
    """A float32 column with one weight per stream."""
    streams = tl.arange(0, CFG.padded_streams)[:, None]
    return tl.load(weights + streams, mask=streams < CFG.num_streams, other=0.0).to(tl.float32)


@triton.jit
def store_weights(weights: Pointer, values: Block, CFG: Constants) -> None:
    streams = tl.arange(0, CFG.padded_streams)
    tl.store(weights + streams, values, mask=streams < CFG.num_streams)


@triton.jit
def weighted_sum(weights: Block, tile: Block) -> Block:
    return tl.sum(weights * tile, 0, keep_dims=True)


@triton.jit
def dot_fp32(acc: Block, a: Block, b: Block, PRECISION: tl.constexpr) -> Block:
    """`acc + a @ b` to float32 accuracy, where `b` is float32 or has the dtype of `a`."""
    if a.dtype == tl.bfloat16 and b.dtype == tl.float32:
        # Three bfloat16 terms represent a float32 exactly, so `a` needs no conversion.
        b_hi = _truncate_to_bf16(b)
        b_mid = _truncate_to_bf16(b - b_hi)
        partial = dot(a, (b - b_hi - b_mid).to(tl.bfloat16), None)
        partial = dot(a, b_hi.to(tl.bfloat16), dot(a, b_mid.to(tl.bfloat16), partial))
    else:
        partial = dot(a.to(b.dtype), b, None, PRECISION)
    # Tensor cores round toward zero as they accumulate. The fma keeps the long sum out of the MMA.
    return tl.fma(partial, 1.0, acc)


@triton.jit
def _truncate_to_bf16(x: Block) -> Block:
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
