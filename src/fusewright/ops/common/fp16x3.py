"""Float32 matmuls emulated by three float16 MMAs, in the manner of 3xTF32.

A tile is scaled by a power of two into float16's range and split into two float16 terms, giving the triple
`(hi, lo, scale)`. The terms keep 22 bits of each value, or resolve 2⁻³⁹ of the tile's absmax if that is
coarser. This is as accurate as 3xTF32, at twice the throughput and in half the shared memory, and unlike TF32
operands these can be transposed for free.
"""

import triton
import triton.language as tl

from fusewright.runtime.language import Block, Scalar, dot, no_remat


@triton.jit
def split_fp16(x: Block, bound: Scalar) -> tl.tuple:
    """Return `(hi, lo, scale)` with x ≈ (hi + lo)·scale, given `bound` ≥ |x|."""
    exponent = tl.maximum(tl.cast(bound, tl.float32).to(tl.int32, bitcast=True) >> 23, 15) - 14
    x = no_remat(x) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    hi = x.to(tl.float16)
    return hi, (x - hi).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def absmax(x: Block) -> Block:
    """Reduces the first two axes. Tiles stacked with `tl.join` share one cross-thread reduction."""
    magnitude = tl.abs(x)
    TILE_NUMEL: tl.constexpr = x.shape[0] * x.shape[1]
    if x.numel == TILE_NUMEL:
        return tl.max(magnitude.reshape(TILE_NUMEL), 0)
    elif x.numel == 2 * TILE_NUMEL:
        return tl.max(magnitude.reshape(TILE_NUMEL, 2), 0)
    else:
        return tl.max(magnitude.reshape(TILE_NUMEL, 2, 2), 0)


@triton.jit
def trans_split(a: tl.tuple) -> tl.tuple:
    hi, lo, scale = a
    return tl.trans(hi), tl.trans(lo), scale


@triton.jit
def dot_fp16x3(a: tl.tuple, b: tl.tuple) -> Block:
    """`a @ b` of two split tiles. The small terms go first, since tensor cores truncate as they add."""
    a_hi, a_lo, a_scale = a
    b_hi, b_lo, b_scale = b
    return dot(a_hi, b_hi, dot(a_hi, b_lo, dot(a_lo, b_hi, None))) * (a_scale * b_scale)
