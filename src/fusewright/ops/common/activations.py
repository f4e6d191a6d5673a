"""Activations and their slopes, on float32 blocks.

In a fused feed-forward block the activation costs more than the products. So when the result is to be
rounded to 16 bits, every smooth one is written as x/2 · (1 + tanh(u)), which takes a single hardware
tanh. That is exact for SiLU (u = x/2) and for `gelu_tanh`. For the erf GELU, u is a minimax fit that
is off by at most 2.6e-5. Float32 results use erf and exp.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.runtime.language import Block, Constants
from fusewright.runtime.target import Target


class Activation(NamedTuple):
    name: str
    rounded: bool  # to 16 bits afterwards
    hardware_tanh: bool

    @staticmethod
    def of(name: str, dtype: torch.dtype, target: Target) -> "Activation":
        rounded = dtype.itemsize == 2
        return Activation(name, rounded, rounded and target.is_nvidia)


@triton.jit
def activate(x: Block, KIND: Constants) -> Block:
    return activate_with_slope(x, KIND)[0]


@triton.jit
def activate_with_slope(x: Block, KIND: Constants) -> tl.tuple:
    """The activation and its derivative. `KIND` is an `Activation`."""
    if KIND.name == "relu":
        return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif KIND.name == "gelu" and not KIND.rounded:
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * below, below + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        u, du = _argument(x, KIND.name)
        if KIND.hardware_tanh:
            t = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, True, 1)
            half = 0.5 * x
            return half * t + half, (half * du) * (1 - t * t) + (0.5 * t + 0.5)
        else:
            gate = tl.sigmoid(2 * u)
            return x * gate, gate + x * (2 * du * gate * (1 - gate))


@triton.jit
def tanh_with_slope(z: Block) -> tl.tuple:
    """To float32 accuracy, both near 0 and far out."""
    decay = tl.exp(-2 * tl.abs(z))
    inverse, s = 1 / (1 + decay), z * z
    far = tl.where(z < 0, decay - 1, 1 - decay) * inverse  # near 0 this would cancel
    near = z + z * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.09, near, far), 4 * decay * inverse * inverse


@triton.jit
def _argument(x: Block, NAME: tl.constexpr) -> tl.tuple:
    """u and du/dx."""
    if NAME == "silu":
        return 0.5 * x, 0.5
    elif NAME == "gelu":
        s = tl.minimum(x * x, 49.0)  # past this tanh is saturated, and the fit would turn back
        a, b, c = 0.7975078828211414, 0.037005647280048265, -0.0003515169822752557
        return x * (a + s * (b + s * c)), a + s * (3 * b + s * (5 * c))
    else:
        s, a, b = x * x, 0.7978845608028654, 0.035677408136300125
        return x * (a + s * b), a + s * (3 * b)
