"""Taylor-mode propagation of second-order jets, shared by the forward and backward kernels.

A jet is `(value, di, dii)`: float32 tiles `[points, hidden_size]` that hold a layer's values and their first
and second derivatives along an input axis i. For the Hessian it goes on with `(dj, dij)`, for another axis j.
A point has several jets, each processed separately, so that register use does not grow with `in_features`.
"""

import math

import triton
import triton.language as tl

from fusewright.ops.common.activations import tanh_with_grad
from fusewright.ops.common.angles import sin_cos, sin_cos_of_dot
from fusewright.ops.common.fp16x3 import absmax, dot_fp16x3, split_fp16, trans_split
from fusewright.ops.fourier_derivatives.weights import load_first_weight, load_hidden_weight
from fusewright.runtime.language import Block, Constants, Pointer, Scalar

TWO_PI = tl.constexpr(2 * math.pi)


@triton.jit
def first_layer(
    x: Pointer, b: Pointer, weight: Pointer, bias: Pointer, presplit: tl.tuple, offs_m: Block, mask_m: Block,
    axes: tl.tuple, SHAPE: Constants, CFG: Constants,
) -> tl.tuple:  # fmt: skip
    """The first layer's pre-activation jet along `axes`. `offs_m` is a column of point indices."""
    jet = _bias_jet(bias, SHAPE, CFG)
    if SHAPE.num_freqs == 0:  # the coordinates themselves, which are too few for an MMA
        value, zeros = jet[0], jet[1]
        for d in tl.static_range(SHAPE.in_features):
            value += load_fp32(x + offs_m * SHAPE.in_features + d, mask_m) * load_column(weight, d, SHAPE)
        jet = (value, zeros + load_column(weight, axes[0], SHAPE), zeros)
        if SHAPE.num_pairs:
            jet += (zeros + load_column(weight, axes[1], SHAPE), zeros)
    else:
        for k in tl.range(tl.cdiv(SHAPE.num_freqs, CFG.block_f), disable_licm=True):
            offs_f = tl.arange(0, CFG.block_f)[None, :] + k * CFG.block_f
            wave, by_phase, omegas = features(x, b, offs_m, mask_m, offs_f, axes, SHAPE)
            # The sines, then the cosines. Unrolled, the Hessian's code would overflow the instruction cache.
            for half in tl.range(2, loop_unroll_factor=1, disable_licm=True):
                w = load_first_weight(weight, presplit, 2 * k + half, SHAPE, CFG)
                jet = jet_matmul(
                    split_jet(wave_jet(wave, by_phase, omegas, SHAPE), True), trans_split(w), jet
                )
                wave, by_phase = by_phase, -wave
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
    return jet_matmul(split_jet(act_jet, SHAPE.activation != "silu"), trans_split(w), acc)


@triton.jit
def features(
    x: Pointer, b: Pointer, offs_m: Block, mask_m: Block, offs_f: Block, axes: tl.tuple, SHAPE: Constants
) -> tl.tuple:
    """The sines, the cosines, and omega = ∂phase/∂x along both axes."""
    b, mask_f = b + offs_f, offs_f < SHAPE.num_freqs
    x += offs_m * SHAPE.in_features
    sin, cos = sin_cos_of_dot(x, 1, mask_m, b, SHAPE.num_freqs, mask_f, 2.0, 0.0, SHAPE.in_features)
    omega_i = load_fp32(b + axes[0] * SHAPE.num_freqs, mask_f) * TWO_PI
    omega_j = load_fp32(b + axes[1] * SHAPE.num_freqs, mask_f) * TWO_PI
    return sin, cos, (omega_i, omega_j)


@triton.jit
def wave_jet(wave: Block, by_phase: Block, omegas: tl.tuple, SHAPE: Constants) -> tl.tuple:
    """The jet of sines or cosines, given their derivative by the phase."""
    omega_i, omega_j = omegas
    jet: tl.tuple = (wave, omega_i * by_phase, -omega_i * omega_i * wave)
    if SHAPE.num_pairs:
        jet += (omega_j * by_phase, -omega_i * omega_j * wave)
    return jet


@triton.jit
def activate(jet: tl.tuple, SHAPE: Constants) -> tl.tuple:
    """The jet after the activation, and the activation's first three derivatives."""
    z, di, dii = jet[0], jet[1], jet[2]
    if SHAPE.activation == "sin":
        act, act_d1 = sin_cos(z)
        act_d2, act_d3 = -act, -act_d1
    elif SHAPE.activation == "silu":
        decay = tl.exp(-tl.abs(z))
        inverse = 1 / (1 + decay)
        gate, slope = tl.where(z < 0, decay, 1.0) * inverse, decay * inverse * inverse
        act, act_d1, skew = z * gate, gate + z * slope, 1 - 2 * gate
        act_d2, act_d3 = slope * (2 + z * skew), slope * (3 * skew + z * (1 - 6 * slope))
    else:
        act, act_d1 = tanh_with_grad(z)
        act_d2, act_d3 = -2 * act * act_d1, act_d1 * (4 - 6 * act_d1)
    out: tl.tuple = (act, act_d1 * di, act_d1 * dii + act_d2 * di * di)
    if SHAPE.num_pairs:
        dj, dij = jet[3], jet[4]
        out += (act_d1 * dj, act_d1 * dij + act_d2 * di * dj)
    return out, (act_d1, act_d2, act_d3)


@triton.jit
def split_jet(jet: tl.tuple, IS_BOUNDED: tl.constexpr) -> tl.tuple:
    """`split_fp16` of each component. IS_BOUNDED promises that |value| ≤ 1."""
    if len(jet) == 5:
        bounds = (1.0 if IS_BOUNDED else absmax(jet[0]),) + _absmax_of_four(jet[1], jet[2], jet[3], jet[4])
    elif IS_BOUNDED:
        di_max, dii_max = tl.split(absmax(tl.join(jet[1], jet[2])))
        bounds = (1.0, di_max, dii_max)
    else:
        bounds = _absmax_of_four(jet[0], jet[1], jet[2], jet[1])
    out: tl.tuple = ()
    for c in tl.static_range(len(jet)):
        out += (split_fp16(jet[c], bounds[c]),)
    return out


@triton.jit
def _absmax_of_four(a: Block, b: Block, c: Block, d: Block) -> tl.tuple:
    ac_max, bd_max = tl.split(absmax(tl.join(tl.join(a, c), tl.join(b, d))))
    a_max, c_max = tl.split(ac_max)
    b_max, d_max = tl.split(bd_max)
    return a_max, b_max, c_max, d_max


@triton.jit
def jet_matmul(jet: tl.tuple, weight: tl.tuple, acc: tl.tuple) -> tl.tuple:
    """`acc + jet @ weight`, where `jet` and `weight` are split. `acc` may be None."""
    out: tl.tuple = ()
    for c in tl.static_range(len(jet)):
        term = dot_fp16x3(jet[c], weight)
        out += (term if acc is None else acc[c] + term,)
    return out


@triton.jit
def load_hidden_vector(vector: Pointer, SHAPE: Constants) -> Block:
    """A `[1, padded_hidden]` row. The padding is 0, and so stays 0 in every jet."""
    offs_h = tl.arange(0, SHAPE.padded_hidden)[None, :]
    return load_fp32(vector + offs_h, offs_h < SHAPE.hidden_size)


@triton.jit
def load_column(weight: Pointer, axis: Scalar, SHAPE: Constants) -> Block:
    """A column of the first weight of a network without features, as a padded row."""
    offs_h = tl.arange(0, SHAPE.padded_hidden)[None, :]
    return load_fp32(weight + offs_h * SHAPE.in_features + axis, offs_h < SHAPE.hidden_size)


@triton.jit
def load_fp32(ptrs: Pointer, mask: Block) -> Block:
    return tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _bias_jet(bias: Pointer, SHAPE: Constants, CFG: Constants) -> tl.tuple:
    zeros = tl.zeros((CFG.block_m, SHAPE.padded_hidden), tl.float32)
    jet: tl.tuple = (zeros + load_hidden_vector(bias, SHAPE),)
    for _ in tl.static_range(1, SHAPE.jet_size):
        jet += (zeros,)
    return jet
