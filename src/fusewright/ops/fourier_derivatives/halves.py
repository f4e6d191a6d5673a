"""Float32 products on the 16-bit tensor cores.

A block is scaled by a power of two into float16's range, and split into two float16 terms. Together
they keep 22 bits of each value, or 2⁻³⁹ of the block's largest if that is more. Three products of such
terms are as accurate as three TF32 ones, at twice the rate and in half the shared memory, and unlike
TF32 they can be transposed for free.
"""

import triton
import triton.language as tl

from fusewright.runtime.language import Block, Scalar, dot, no_remat


@triton.jit
def split(x: Block, bound: Scalar) -> tl.tuple:
    """`x` as (high + low)·scale, given a bound on its magnitude."""
    exponent = tl.maximum(tl.cast(bound, tl.float32).to(tl.int32, bitcast=True) >> 23, 15) - 14
    x = no_remat(x) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    high = x.to(tl.float16)
    return high, (x - high).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def largest(x: Block) -> Block:
    """The largest magnitude over the first two axes. Joined blocks share one exchange of threads."""
    size = tl.abs(x)
    COUNT: tl.constexpr = x.shape[0] * x.shape[1]
    if x.numel == COUNT:
        return tl.max(size.reshape(COUNT), 0)
    elif x.numel == 2 * COUNT:
        return tl.max(size.reshape(COUNT, 2), 0)
    else:
        return tl.max(size.reshape(COUNT, 2, 2), 0)


@triton.jit
def transposed(a: tl.tuple) -> tl.tuple:
    return tl.trans(a[0]), tl.trans(a[1]), a[2]


@triton.jit
def product(a: tl.tuple, b: tl.tuple) -> Block:
    """Of two split blocks. The small terms go first, since a tensor core rounds its sums toward zero."""
    return dot(a[0], b[0], dot(a[0], b[1], dot(a[1], b[0], None))) * (a[2] * b[2])
