"""Sines and cosines of large phases, to about 2e-7, in float32 arithmetic alone.

A float32 phase of 1e4 rad is already off by 1e-3. So an angle is counted in half turns and kept as two
numbers: a coarse one on a grid of 2⁻⁷, whose sums are exact up to 1e5 rad, and the small remainder.
Whole turns then come off the coarse one without any loss.
"""

import math

import numpy as np
import triton
import triton.language as tl

from fusewright.runtime.language import Block, Pointer, Scalar, fma

_TO_GRID = tl.constexpr(1.5 * 2**16)  # a sum with this is rounded to a multiple of 2⁻⁷


def half_turns(scale: float) -> tuple[float, float]:
    """`scale / π` as the sum of two float32 numbers."""
    high = float(np.float32(scale / math.pi))
    return high, scale / math.pi - high


@triton.jit
def sin_cos_of_products(
    x: Pointer, x_step: Scalar, x_inside: Block, b: Pointer, b_step: Scalar, b_inside: Block,
    high: Scalar, low: Scalar, INPUTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of the angle π·(high + low)·Σ_d x[d]·b[d]. `x` and `b` point at d = 0, each along its own axis."""
    coarse = tl.zeros((x_inside & b_inside).shape, tl.float32)
    fine = tl.zeros_like(coarse)
    for _ in range(INPUTS):
        position = tl.load(x, mask=x_inside, other=0.0).to(tl.float32)
        frequency = tl.load(b, mask=b_inside, other=0.0).to(tl.float32)
        rate = frequency * high
        on_grid, rest = _split_product(position, rate, fma(frequency, high, -rate) + frequency * low)
        coarse, fine = coarse + on_grid, fine + rest
        if INPUTS > 16:  # or the remainders would add up to something large enough to be rounded
            carry = (fine + _TO_GRID) - _TO_GRID
            coarse, fine = coarse + carry, fine - carry
        x, b = x + x_step, b + b_step
    return _sin_cos(coarse, fine)


@triton.jit
def sin_cos(radians: Block) -> tl.tuple:
    coarse, fine = _split_product(radians, 0.31830987334251404, 1.2841276653e-08)  # 1 / π, in two parts
    return _sin_cos(coarse, fine)


@triton.jit
def _split_product(x: Block, high: Block, low: Block) -> tl.tuple:
    on_grid = fma(x, high, _TO_GRID) - _TO_GRID
    return on_grid, fma(x, low, fma(x, high, -on_grid))


@triton.jit
def _sin_cos(coarse: Block, fine: Block) -> tl.tuple:
    coarse -= 2 * tl.floor(0.5 * coarse)
    whole = tl.floor(coarse + fine + 0.5)
    r = tl.clamp((coarse - whole) + fine, -0.51, 0.51, tl.PropagateNan.ALL)  # which only absurd phases leave
    sign, s = 1 - 2 * (whole - 2 * tl.floor(0.5 * whole)), r * r
    # Fits to sin(πr) and cos(πr) at Chebyshev points. The GPU's own sine is three times further off.
    sin = r * (3.14159264 + s * (-5.16771008 + s * (2.55007751 + s * (-0.598291176 + s * 0.0776574407))))
    cos = 1 + s * (-4.93480215 + s * (4.05870955 + s * (-1.33521561 + s * (0.234951722 - s * 0.0244172766))))
    return sign * sin, sign * cos
