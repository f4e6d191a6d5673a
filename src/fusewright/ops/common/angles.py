"""Sine and cosine of large phases, accurate to about 2e-7, using only float32 arithmetic.

A float32 phase of 1e4 rad is already off by 1e-3. So an angle is measured in units of π and held as a pair:
`coarse`, a multiple of 2⁻⁷ whose sums are exact up to 1e5 rad, and the small remainder `fine`. Range
reduction on `coarse` is then exact.
"""

import math

import numpy as np
import triton
import triton.language as tl

from fusewright.runtime.language import Block, Pointer, Scalar, fma

_ROUND_MAGIC = tl.constexpr(1.5 * 2**16)  # adding this rounds a float32 to a multiple of 2⁻⁷


def split_over_pi(scale: float) -> tuple[float, float]:
    """`scale / π` as a float32 pair (hi, lo)."""
    hi = float(np.float32(scale / math.pi))
    return hi, scale / math.pi - hi


@triton.jit
def sin_cos_of_dot(
    x: Pointer, x_stride: Scalar, x_mask: Block, b: Pointer, b_stride: Scalar, b_mask: Block,
    scale_hi: Scalar, scale_lo: Scalar, K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Sine and cosine of π·(scale_hi + scale_lo)·Σ_k x[k]·b[k].

    `x` and `b` point at k = 0, and broadcast against each other.
    """
    coarse = tl.zeros((x_mask & b_mask).shape, tl.float32)
    fine = tl.zeros_like(coarse)
    for _ in range(K):
        position = tl.load(x, mask=x_mask, other=0.0).to(tl.float32)
        freq = tl.load(b, mask=b_mask, other=0.0).to(tl.float32)
        freq_hi = freq * scale_hi
        freq_lo = fma(freq, scale_hi, -freq_hi) + freq * scale_lo
        term_coarse, term_fine = _split_product(position, freq_hi, freq_lo)
        coarse, fine = coarse + term_coarse, fine + term_fine
        if K > 16:  # renormalise, or `fine` would grow large enough to lose bits
            carry = (fine + _ROUND_MAGIC) - _ROUND_MAGIC
            coarse, fine = coarse + carry, fine - carry
        x, b = x + x_stride, b + b_stride
    return _sin_cos_pi(coarse, fine)


@triton.jit
def sin_cos(radians: Block) -> tl.tuple:
    coarse, fine = _split_product(radians, 0.31830987334251404, 1.2841276653e-08)  # 1 / π as (hi, lo)
    return _sin_cos_pi(coarse, fine)


@triton.jit
def _split_product(x: Block, hi: Block, lo: Block) -> tl.tuple:
    """x·(hi + lo) as (coarse, fine)."""
    coarse = fma(x, hi, _ROUND_MAGIC) - _ROUND_MAGIC
    return coarse, fma(x, lo, fma(x, hi, -coarse))


@triton.jit
def _sin_cos_pi(coarse: Block, fine: Block) -> tl.tuple:
    coarse -= 2 * tl.floor(0.5 * coarse)
    nearest = tl.floor(coarse + fine + 0.5)
    r = tl.clamp((coarse - nearest) + fine, -0.51, 0.51, tl.PropagateNan.ALL)  # only huge phases are clamped
    sign, s = 1 - 2 * (nearest - 2 * tl.floor(0.5 * nearest)), r * r
    # Polynomial fits to sin(πr) and cos(πr) at Chebyshev nodes. The hardware sine has three times the error.
    sin = r * (3.14159264 + s * (-5.16771008 + s * (2.55007751 + s * (-0.598291176 + s * 0.0776574407))))
    cos = 1 + s * (-4.93480215 + s * (4.05870955 + s * (-1.33521561 + s * (0.234951722 - s * 0.0244172766))))
    return sign * sin, sign * cos
