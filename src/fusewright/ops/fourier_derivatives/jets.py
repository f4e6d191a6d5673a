"""Taylor-mode propagation of second-order jets, shared by the forward and backward kernels.

A jet is `(value, d1, d2)`: three float32 tiles `[points, hidden_size]` that hold a layer's values and their
first and second derivatives with respect to one input axis. Each axis is processed separately, so that
register use does not grow with `in_features`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import tanh_with_grad
from fusewright.ops.common.angles import sin_cos, sin_cos_of_dot
from fusewright.ops.common.fp16x3 import absmax, dot_fp16x3, split_fp16, trans_split
from fusewright.ops.fourier_derivatives.reference import Layers
from fusewright.ops.fourier_derivatives.weights import load_first_weight, load_hidden_weight
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, matrix_shape, mma_size, next_power_of_2
from fusewright.runtime.target import INTERPRETER, target_of

TWO_PI = tl.constexpr(2 * math.pi)


class ProblemShape(NamedTuple):
    in_features: int
    num_freqs: int
    hidden_size: int
    padded_hidden: int
    depth: int
    out_features: int
    activation: str


class Config(NamedTuple):
    block_m: int  # points
    block_f: int  # frequencies
    num_warps: int  # 8 only at a hidden size of 128: at 64, Triton 3.6 generated code that faulted


class Tiling:
    """A problem shape, and one kernel's config for it. A work item is one tile of points and one input axis.

    `select_config` takes the padded hidden size, and the number of (point, axis) pairs per SM.
    """

    def __init__(
        self, select_config: Callable[[int, float], Config], x: Tensor, b: Tensor, layers: Layers,
        activation: str,
    ) -> None:  # fmt: skip
        self.device, self.target = x.device, target_of(x.device)
        self.num_points, in_features = matrix_shape(x)
        padded_hidden = mma_size(len(layers.first_weight))
        self.shape = ProblemShape(
            in_features=in_features,
            num_freqs=b.shape[1],
            hidden_size=len(layers.first_weight),
            padded_hidden=padded_hidden,
            depth=len(layers.hidden_weight) + 1,
            out_features=len(layers.last_weight),
            activation=activation,
        )
        if self.target.has_large_smem:
            config = select_config(padded_hidden, self.num_points * in_features / self.target.num_sms)
        else:  # not tuned; the interpreter's cost is per program
            config = Config(64 if self.target == INTERPRETER else 16, 32, 4 if padded_hidden <= 64 else 8)
        self.config = config._replace(block_f=clamp(next_power_of_2(b.shape[1]), 16, config.block_f))
        self.num_work_items = cdiv(self.num_points, config.block_m) * in_features

    def launch(self, kernel: Any, num_programs: int) -> Launch:
        fixed = {"num_points": self.num_points, "SHAPE": self.shape, "CFG": self.config}
        return Launch(
            kernel, (num_programs,), self.device, num_warps=self.config.num_warps, num_stages=1, **fixed
        )


@triton.jit
def first_layer(
    x: Pointer, b: Pointer, weight: Pointer, bias: Pointer, presplit: tl.tuple, offs_m: Block, mask_m: Block,
    axis: Scalar, SHAPE: Constants, CFG: Constants,
) -> tl.tuple:  # fmt: skip
    """The first layer's pre-activation jet along `axis`. `offs_m` is a column of point indices."""
    jet = _bias_jet(bias, SHAPE, CFG)
    for k in tl.range(tl.cdiv(SHAPE.num_freqs, CFG.block_f), disable_licm=True):
        offs_f = tl.arange(0, CFG.block_f)[None, :] + k * CFG.block_f
        sin_jet, cos_jet, _ = feature_jets(x, b, offs_m, mask_m, offs_f, axis, SHAPE)
        w_sin = load_first_weight(weight, presplit, 2 * k, SHAPE, CFG)
        jet = jet_matmul(split_jet(sin_jet), trans_split(w_sin), jet)
        w_cos = load_first_weight(weight, presplit, 2 * k + 1, SHAPE, CFG)
        jet = jet_matmul(split_jet(cos_jet), trans_split(w_cos), jet)
    return jet


@triton.jit
def hidden_layer(
    jet: tl.tuple, weight: Pointer, bias: Pointer, presplit: tl.tuple, layer: Scalar, SHAPE: Constants,
    CFG: Constants,
) -> tl.tuple:  # fmt: skip
    """Apply the activation and hidden layer number `layer`: from one pre-activation jet to the next."""
    w = load_hidden_weight(weight, presplit, layer, SHAPE, CFG)
    acc = _bias_jet(bias + layer * SHAPE.hidden_size, SHAPE, CFG)
    act_jet, _ = activate(jet, SHAPE)
    return jet_matmul(split_jet(act_jet), trans_split(w), acc)


@triton.jit
def feature_jets(
    x: Pointer, b: Pointer, offs_m: Block, mask_m: Block, offs_f: Block, axis: Scalar, SHAPE: Constants
) -> tl.tuple:
    """The jets of the sines and of the cosines, and omega = ∂phase/∂x[axis]."""
    b, mask_f = b + offs_f, offs_f < SHAPE.num_freqs
    x += offs_m * SHAPE.in_features
    sin, cos = sin_cos_of_dot(x, 1, mask_m, b, SHAPE.num_freqs, mask_f, 2.0, 0.0, SHAPE.in_features)
    omega = load_fp32(b + axis * SHAPE.num_freqs, mask_f) * TWO_PI
    neg_omega_sq = -omega * omega
    return (sin, omega * cos, neg_omega_sq * sin), (cos, -omega * sin, neg_omega_sq * cos), omega


@triton.jit
def activate(jet: tl.tuple, SHAPE: Constants) -> tl.tuple:
    """The jet after the activation, and the activation's first three derivatives."""
    z, d1, d2 = jet
    if SHAPE.activation == "sin":
        act, act_d1 = sin_cos(z)
        act_d2, act_d3 = -act, -act_d1
    else:
        act, act_d1 = tanh_with_grad(z)
        act_d2, act_d3 = -2 * act * act_d1, act_d1 * (4 - 6 * act_d1)
    return (act, act_d1 * d1, act_d1 * d2 + act_d2 * d1 * d1), (act_d1, act_d2, act_d3)


@triton.jit
def split_jet(jet: tl.tuple) -> tl.tuple:
    """`split_fp16` of each component, for a jet of features or activations, where |value| ≤ 1."""
    value, d1, d2 = jet
    d1_max, d2_max = tl.split(absmax(tl.join(d1, d2)))
    return split_fp16(value, 1.0), split_fp16(d1, d1_max), split_fp16(d2, d2_max)


@triton.jit
def jet_matmul(jet: tl.tuple, weight: tl.tuple, acc: tl.tuple) -> tl.tuple:
    """`acc + jet @ weight`, where `jet` and `weight` are split. `acc` may be None."""
    out: tl.tuple = ()
    for order in tl.static_range(3):
        term = dot_fp16x3(jet[order], weight)
        out += (term if acc is None else acc[order] + term,)
    return out


@triton.jit
def load_hidden_vector(vector: Pointer, SHAPE: Constants) -> Block:
    """A `[1, padded_hidden]` row. The padding is 0, and so stays 0 in every jet."""
    offs_h = tl.arange(0, SHAPE.padded_hidden)[None, :]
    return load_fp32(vector + offs_h, offs_h < SHAPE.hidden_size)


@triton.jit
def load_fp32(ptrs: Pointer, mask: Block) -> Block:
    return tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _bias_jet(bias: Pointer, SHAPE: Constants, CFG: Constants) -> tl.tuple:
    zeros = tl.zeros((CFG.block_m, SHAPE.padded_hidden), tl.float32)
    return zeros + load_hidden_vector(bias, SHAPE), zeros, zeros
