"""What the forward and backward kernels share.

A jet is three float32 blocks `[points, units]`: a layer's values, and their first and second derivatives
by one input. Each input has jets of its own, so that a block's registers do not grow with the inputs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import tanh_with_slope
from fusewright.ops.common.angles import sin_cos, sin_cos_of_products
from fusewright.ops.fourier_derivatives.halves import largest, product, split, transposed
from fusewright.ops.fourier_derivatives.weights import first_matrix, hidden_matrix
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, matrix_shape, mma_size, next_power_of_2
from fusewright.runtime.target import INTERPRETER, target_of

TWO_PI = tl.constexpr(2 * math.pi)


class Sizes(NamedTuple):
    inputs: int
    frequencies: int
    width: int
    padded: int
    depth: int
    outputs: int
    activation: str


class Tile(NamedTuple):
    points: int
    frequencies: int
    warps: int  # 8 only at width 128: at 64, Triton 3.6 made code with them that faulted


class Layout:
    """One kernel's tiling of one problem. A task is a tile of points and one input.

    `choose` gets the padded width, and the points times the inputs for each multiprocessor.
    """

    def __init__(self, choose: Callable[[int, float], Tile], x: Tensor, b: Tensor, *rest: Any) -> None:
        first, _, hidden, _, last, _, activation = rest
        self.device, self.target, (self.points, inputs) = x.device, target_of(x.device), matrix_shape(x)
        padded = mma_size(len(first))
        self.sizes = Sizes(inputs, b.shape[1], len(first), padded, len(hidden) + 1, len(last), activation)
        if self.target.has_large_smem:
            tile = choose(padded, self.points * inputs / self.target.num_sms)
        else:  # nothing has been measured there, and the interpreter pays by the block
            tile = Tile(64 if self.target == INTERPRETER else 16, 32, 4 if padded <= 64 else 8)
        self.tile = tile._replace(frequencies=clamp(next_power_of_2(b.shape[1]), 16, tile.frequencies))
        self.tasks = cdiv(self.points, tile.points) * inputs

    def launch(self, kernel: Any, blocks: int) -> Launch:
        shared = {"points": self.points, "S": self.sizes, "TILE": self.tile}
        return Launch(kernel, (blocks,), self.device, num_warps=self.tile.warps, num_stages=1, **shared)


@triton.jit
def first_layer(
    x: Pointer, b: Pointer, layers: tl.tuple, ready: tl.tuple, p: Block, live: Block, axis: Scalar,
    S: Constants, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    """The jet before the first activation, of the column of points `p` and the input `axis`."""
    jet = _bias_alone(layers[1], S, TILE)
    for k in tl.range(tl.cdiv(S.frequencies, TILE.frequencies), disable_licm=True):
        f = tl.arange(0, TILE.frequencies)[None, :] + k * TILE.frequencies
        sines, cosines, _ = feature_jets(x, b, p, live, f, axis, S)
        for_sines = first_matrix(layers[0], ready, 2 * k, S, TILE)
        jet = multiply(split_jet(sines), transposed(for_sines), jet)
        for_cosines = first_matrix(layers[0], ready, 2 * k + 1, S, TILE)
        jet = multiply(split_jet(cosines), transposed(for_cosines), jet)
    return jet


@triton.jit
def hidden_layer(
    jet: tl.tuple, layers: tl.tuple, ready: tl.tuple, i: Scalar, S: Constants, TILE: Constants
) -> tl.tuple:
    """From the jet before one activation to that before the next, by matrix `i` of the stack."""
    matrix, total = hidden_matrix(layers[2], ready, i, S, TILE), _bias_alone(layers[3] + i * S.width, S, TILE)
    return multiply(split_jet(activate(jet, S)[0]), transposed(matrix), total)


@triton.jit
def feature_jets(
    x: Pointer, b: Pointer, p: Block, live: Block, f: Block, axis: Scalar, S: Constants
) -> tl.tuple:
    """The jets of the sines and of the cosines of frequencies `f`, and each phase's rate along `axis`."""
    b, exists = b + f, f < S.frequencies
    sin, cos = sin_cos_of_products(x + p * S.inputs, 1, live, b, S.frequencies, exists, 2.0, 0.0, S.inputs)
    rate = load_wide(b + axis * S.frequencies, exists) * TWO_PI
    bend = -rate * rate
    return (sin, rate * cos, bend * sin), (cos, -rate * sin, bend * cos), rate


@triton.jit
def activate(jet: tl.tuple, S: Constants) -> tl.tuple:
    """The jet after the activation, and the activation's first three derivatives."""
    z, first, second = jet
    if S.activation == "sin":
        value, slope = sin_cos(z)
        curve, third = -value, -slope
    else:
        value, slope = tanh_with_slope(z)
        curve, third = -2 * value * slope, slope * (4 - 6 * slope)
    return (value, slope * first, slope * second + curve * first * first), (slope, curve, third)


@triton.jit
def split_jet(jet: tl.tuple) -> tl.tuple:
    """For a jet of features or activations, whose values are at most 1."""
    first, second = tl.split(largest(tl.join(jet[1], jet[2])))
    return split(jet[0], 1.0), split(jet[1], first), split(jet[2], second)


@triton.jit
def multiply(jet: tl.tuple, matrix: tl.tuple, total: tl.tuple) -> tl.tuple:
    """`total + jet @ matrix` of a split jet and a split matrix. `total` may be None."""
    result: tl.tuple = ()
    for part in tl.static_range(3):
        found = product(jet[part], matrix)
        result += (found if total is None else total[part] + found,)
    return result


@triton.jit
def load_row(first: Pointer, S: Constants) -> Block:
    """One number for each unit. Padded units get 0, and so stay 0 in every jet."""
    unit = tl.arange(0, S.padded)[None, :]
    return load_wide(first + unit, unit < S.width)


@triton.jit
def load_wide(place: Pointer, inside: Block) -> Block:
    return tl.load(place, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _bias_alone(bias: Pointer, S: Constants, TILE: Constants) -> tl.tuple:
    zeros = tl.zeros((TILE.points, S.padded), tl.float32)
    return zeros + load_row(bias, S), zeros, zeros
