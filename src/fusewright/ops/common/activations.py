"""Activations and their derivatives, on float32 blocks.

In a fused FFN the activation costs more than the GEMMs. So when the result will be rounded to 16 bits,
every smooth activation is written as x/2 · (1 + tanh(u)), which takes a single hardware tanh. That is exact
for SiLU (u = x/2) and for `gelu_tanh`. For the erf GELU, u is a minimax fit with an error of at most 2.6e-5.
Float32 results use exp, and the erf GELU a polynomial for the logarithm of the normal distribution's tail.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.runtime.language import Block, Constants
from fusewright.runtime.target import Target

# The erf GELU's u = x·(a + b·x² + c·x⁴).
_GELU_FIT = tl.constexpr((0.7975078828211414, 0.037005647280048265, -0.0003515169822752557))
# log₂ Φ(-x) for x ≥ 0, highest power first: a minimax fit that is within 1.6e-8 of Φ, and falls without end.
_LOG_TAIL_FIT = tl.constexpr((
    -2.33494372e-06, 3.37377507e-05, -0.000161293513, -0.000191704342, 0.00712686621, -0.0525336139,
    -0.459198281, -1.15110604, -1.0,
))  # fmt: skip


class Activation(NamedTuple):
    name: str
    low_precision: bool  # the result will be rounded to 16 bits
    hardware_tanh: bool

    @staticmethod
    def of(name: str, dtype: torch.dtype, target: Target) -> "Activation":
        low_precision = dtype.itemsize == 2
        return Activation(name, low_precision, low_precision and target.is_nvidia)


@triton.jit
def activate(x: Block, ACTIVATION: Constants) -> Block:
    y, _ = activate_with_grad(x, ACTIVATION)
    return y


@triton.jit
def activate_biased(x: Block, bias: Block, ACTIVATION: Constants) -> Block:
    """`activate(x + bias)`. The 16-bit erf GELU takes 7 instructions in place of 9, and maps +inf to NaN."""
    if ACTIVATION.name == "gelu" and ACTIVATION.hardware_tanh:
        # In terms of x/2, which comes with the bias for free. Saturation stands in for the clamp, and
        # rounding towards zero keeps the square finite.
        half = 0.5 * x + 0.5 * bias
        s = tl.inline_asm_elementwise("mul.rz.f32 $0, $1, $1;", "=f,f", [half], tl.float32, True, 1)
        inner = 8 * _GELU_FIT[1] + s * (32 * _GELU_FIT[2])
        inner = tl.inline_asm_elementwise("cvt.sat.f32.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
        return half * _hardware_tanh(half * (2 * _GELU_FIT[0] + s * inner)) + half
    else:
        return activate(x + bias, ACTIVATION)


@triton.jit
def glu(
    gate: Block, up: Block, NAME: tl.constexpr, LIMIT: tl.constexpr = 0, ALPHA: tl.constexpr = 1
) -> Block:
    """SwiGLU or GeGLU, to float32 accuracy. With a LIMIT it is gpt-oss's clamped SwiGLU."""
    if LIMIT != 0:  # by comparisons, which keep a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    u, _ = _tanh_argument(gate, NAME)
    return gate * tl.sigmoid(gate * ALPHA if NAME == "silu" else 2 * u) * up


@triton.jit
def sigmoid_argument(x: Block, NAME: tl.constexpr) -> tl.tuple:
    """z and dz/dx, where the activation is x · sigmoid(z)."""
    if NAME == "silu":
        return x, 1.0
    else:
        u, du = _tanh_argument(x, NAME)
        return 2 * u, 2 * du


@triton.jit
def activate_with_grad(x: Block, ACTIVATION: Constants) -> tl.tuple:
    """The activation and its derivative. `ACTIVATION` is an `Activation`."""
    if ACTIVATION.name == "relu":
        return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION.name == "gelu" and not ACTIVATION.low_precision:
        cdf = _normal_cdf(x)
        return x * cdf, cdf + x * 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
    else:
        u, du = _tanh_argument(x, ACTIVATION.name)
        if ACTIVATION.hardware_tanh:
            t, half = _hardware_tanh(u), 0.5 * x
            return half * t + half, (half * du) * (1 - t * t) + (0.5 * t + 0.5)
        else:
            gate = tl.sigmoid(2 * u)
            return x * gate, gate + x * (2 * du * gate * (1 - gate))


@triton.jit
def tanh_with_grad(z: Block) -> tl.tuple:
    """tanh and its derivative, to float32 accuracy both near 0 and in the tails."""
    decay = tl.exp(-2 * tl.abs(z))
    inverse, s = 1 / (1 + decay), z * z
    from_exp = tl.where(z < 0, decay - 1, 1 - decay) * inverse  # suffers cancellation near 0
    taylor = z + z * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.09, taylor, from_exp), 4 * decay * inverse * inverse


@triton.jit
def _normal_cdf(x: Block) -> Block:
    """As accurate as (1 + erf(x/√2))/2 in float32, in under half the instructions."""
    log_tail = _LOG_TAIL_FIT[0]
    for k in tl.static_range(1, 9):
        log_tail = log_tail * tl.abs(x) + _LOG_TAIL_FIT[k]
    tail = tl.exp2(log_tail)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _hardware_tanh(x: Block) -> Block:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _tanh_argument(x: Block, NAME: tl.constexpr) -> tl.tuple:
    """u and du/dx."""
    if NAME == "silu":
        return 0.5 * x, 0.5
    elif NAME == "gelu":
        s = tl.minimum(x * x, 49.0)  # beyond this tanh is saturated, and the fit is no longer monotonic
        a, b, c = _GELU_FIT[0], _GELU_FIT[1], _GELU_FIT[2]
        return x * (a + s * (b + s * c)), a + s * (3 * b + s * (5 * c))
    else:
        s, a, b = x * x, 0.7978845608028654, 0.035677408136300125
        return x * (a + s * b), a + s * (3 * b)
