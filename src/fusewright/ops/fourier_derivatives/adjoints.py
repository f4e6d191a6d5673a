"""The backward pass of each step in `jets.py`. A `grad` is a tuple with the components of a jet."""

import triton
import triton.language as tl

from fusewright.ops.common.fp16x3 import dot_fp16x3, trans_split
from fusewright.ops.fourier_derivatives.jets import (
    TWO_PI,
    features,
    jet_matmul,
    load_column,
    load_fp32,
    load_hidden_vector,
    split_jet,
    wave_jet,
)
from fusewright.ops.fourier_derivatives.tiling import jet_axes
from fusewright.ops.fourier_derivatives.weights import first_weight_offsets, load_first_weight
from fusewright.runtime.language import Block, Constants, Pointer, Scalar


@triton.jit
def last_layer_backward(
    grad_outputs: tl.tuple, jet: tl.tuple, weight: Pointer, grad_weight: Pointer, grad_bias: Pointer,
    offs_m: Block, mask_m: Block, index: Scalar, SHAPE: Constants,
) -> tl.tuple:  # fmt: skip
    """Accumulate the output layer's gradients, and return that of `jet`, for the results that it delivers."""
    grad_u_ptr, grad_du_ptr, grad_d2u_ptr = grad_outputs
    K: tl.constexpr = SHAPE.in_features
    i, j = jet_axes(index, SHAPE)
    zeros = tl.zeros_like(jet[0])
    grad_value, grad_di, grad_dii, grad_dij = zeros, zeros, zeros, zeros
    for n in range(SHAPE.out_features):
        offsets = offs_m * SHAPE.out_features + n
        row_i, row_j, mask_i = offsets * K + i, offsets * K + j, mask_m & (index < K)
        w = load_hidden_vector(weight + n * SHAPE.hidden_size, SHAPE)
        grad_u = load_fp32(grad_u_ptr + offsets, mask_m & (index == 0))
        grad_du = load_fp32(grad_du_ptr + row_i, mask_i)
        grad_d2u = load_fp32(grad_d2u_ptr + (row_i * K + i if SHAPE.num_pairs else row_i), mask_i)
        grad_w = grad_u * jet[0] + grad_du * jet[1] + grad_d2u * jet[2]
        if SHAPE.num_pairs:
            mask_ij = mask_m & (index < SHAPE.num_pairs)
            grad_mixed = load_fp32(grad_d2u_ptr + row_i * K + j, mask_ij)
            grad_mixed += load_fp32(grad_d2u_ptr + row_j * K + i, mask_ij)
            grad_w += grad_mixed * jet[4]
            grad_dij += w * grad_mixed
        accumulate_column_sums(grad_weight + n * SHAPE.hidden_size, grad_w, SHAPE)
        accumulate(grad_bias + n, tl.sum(grad_u), None)
        grad_value += w * grad_u
        grad_di += w * grad_du
        grad_dii += w * grad_d2u
    grad: tl.tuple = (grad_value, grad_di, grad_dii)
    if SHAPE.num_pairs:
        grad += (zeros, grad_dij)
    return grad


@triton.jit
def activation_backward(grad: tl.tuple, jet: tl.tuple, act_derivatives: tl.tuple) -> tl.tuple:
    act_d1, act_d2, act_d3 = act_derivatives
    di, dii = jet[1], jet[2]
    grad_value = act_d1 * grad[0] + act_d2 * (di * grad[1] + dii * grad[2]) + act_d3 * di * di * grad[2]
    grad_di = act_d1 * grad[1] + 2 * act_d2 * di * grad[2]
    if len(jet) == 3:
        return grad_value, grad_di, act_d1 * grad[2]
    else:
        dj, dij = jet[3], jet[4]
        return (
            grad_value + act_d2 * (dj * grad[3] + dij * grad[4]) + act_d3 * di * dj * grad[4],
            grad_di + act_d2 * dj * grad[4],
            act_d1 * grad[2],
            act_d1 * grad[3] + act_d2 * di * grad[4],
            act_d1 * grad[4],
        )


@triton.jit
def weight_grad(split_grad: tl.tuple, input_jet: tl.tuple, IS_BOUNDED: tl.constexpr) -> Block:
    """`grad.T @ input`, summed over the components of the jets."""
    split_input = split_jet(input_jet, IS_BOUNDED)
    acc = dot_fp16x3(trans_split(split_grad[0]), split_input[0])
    for c in tl.static_range(1, len(input_jet)):
        acc += dot_fp16x3(trans_split(split_grad[c]), split_input[c])
    return acc


@triton.jit
def fourier_layer_backward(
    grad: tl.tuple, x: Pointer, b: Pointer, weight: Pointer, presplit: tl.tuple, grad_x: Pointer,
    grad_b: Pointer, grad_weight: Pointer, offs_m: Block, mask_m: Block, axes: tl.tuple, SHAPE: Constants,
    CFG: Constants,
) -> None:  # fmt: skip
    """Accumulate the gradient of the first weight, and those of x and b unless `grad_x` is None."""
    K: tl.constexpr = SHAPE.in_features
    split_grad = split_jet(grad, False)
    for k in tl.range(tl.cdiv(SHAPE.num_freqs, CFG.block_f), disable_licm=True):
        offs_f = tl.arange(0, CFG.block_f)[None, :] + k * CFG.block_f
        sin, cos, omegas = features(x, b, offs_m, mask_m, offs_f, axes, SHAPE)
        offs_w, mask_w = first_weight_offsets(2 * k, SHAPE, CFG)
        wave, by_phase = sin, cos
        for half in tl.range(2, loop_unroll_factor=1, disable_licm=True):
            grad_w = weight_grad(split_grad, wave_jet(wave, by_phase, omegas, SHAPE), True)
            accumulate(grad_weight + offs_w + half * SHAPE.num_freqs, grad_w, mask_w)
            wave, by_phase = by_phase, -wave
        if grad_x is not None:
            grad_sin = jet_matmul(split_grad, load_first_weight(weight, presplit, 2 * k, SHAPE, CFG), None)
            grad_cos = jet_matmul(
                split_grad, load_first_weight(weight, presplit, 2 * k + 1, SHAPE, CFG), None
            )
            grad_phase, grad_omega_i, grad_omega_j = _features_backward(grad_sin, grad_cos, sin, cos, omegas)
            for d in range(K):
                offs_b, mask_f = offs_f + d * SHAPE.num_freqs, offs_f < SHAPE.num_freqs
                from_phases = tl.sum(grad_phase * load_fp32(b + offs_b, mask_f), 1, keep_dims=True)
                accumulate(grad_x + offs_m * K + d, from_phases, mask_m)
                grad_freqs = grad_phase * load_fp32(x + offs_m * K + d, mask_m)
                grad_freqs += tl.where(axes[0] == d, grad_omega_i, 0.0)
                if SHAPE.num_pairs:
                    grad_freqs += tl.where(axes[1] == d, grad_omega_j, 0.0)
                accumulate(grad_b + offs_b, tl.sum(grad_freqs, 0, keep_dims=True), mask_f)


@triton.jit
def plain_layer_backward(
    grad: tl.tuple, x: Pointer, weight: Pointer, grad_x: Pointer, grad_weight: Pointer, offs_m: Block,
    mask_m: Block, axes: tl.tuple, SHAPE: Constants,
) -> None:  # fmt: skip
    """The same for a first layer that takes the coordinates themselves."""
    K: tl.constexpr = SHAPE.in_features
    offs_h = tl.arange(0, SHAPE.padded_hidden)
    for d in range(K):
        grad_w = grad[0] * load_fp32(x + offs_m * K + d, mask_m) + tl.where(axes[0] == d, grad[1], 0.0)
        if SHAPE.num_pairs:
            grad_w += tl.where(axes[1] == d, grad[3], 0.0)
        accumulate(grad_weight + offs_h * K + d, tl.sum(grad_w, 0), offs_h < SHAPE.hidden_size)
        if grad_x is not None:
            from_value = tl.sum(grad[0] * load_column(weight, d, SHAPE), 1, keep_dims=True)
            accumulate(grad_x + offs_m * K + d, from_value, mask_m)


@triton.jit
def _features_backward(
    grad_sin_jet: tl.tuple, grad_cos_jet: tl.tuple, sin: Block, cos: Block, omegas: tl.tuple
) -> tl.tuple:
    """The gradients of the phase and of both omegas, each in turns."""
    omega_i, omega_j = omegas
    # Each component's gradient, projected on the features and on their derivative by the phase.
    radial: tl.tuple = ()
    tangential: tl.tuple = ()
    for c in tl.static_range(len(grad_sin_jet)):
        radial += (sin * grad_sin_jet[c] + cos * grad_cos_jet[c],)
        tangential += (cos * grad_sin_jet[c] - sin * grad_cos_jet[c],)
    grad_phase = tangential[0] - omega_i * (radial[1] + omega_i * tangential[2])
    grad_omega_i, grad_omega_j = tangential[1] - 2 * omega_i * radial[2], tl.zeros_like(sin)
    if len(grad_sin_jet) == 5:
        grad_phase -= omega_j * (radial[3] + omega_i * tangential[4])
        grad_omega_i -= omega_j * radial[4]
        grad_omega_j = tangential[3] - omega_i * radial[4]
    return grad_phase * TWO_PI, grad_omega_i * TWO_PI, grad_omega_j * TWO_PI


@triton.jit
def accumulate(ptrs: Pointer, values: Block, mask: Block) -> None:
    """An atomic add, as that does not stall on a load. It is deterministic: one thread per address."""
    tl.atomic_add(ptrs, values, mask=mask, sem="relaxed")


@triton.jit
def accumulate_column_sums(vector: Pointer, values: Block, SHAPE: Constants) -> None:
    offs_h = tl.arange(0, SHAPE.padded_hidden)
    accumulate(vector + offs_h, tl.sum(values, 0), offs_h < SHAPE.hidden_size)
