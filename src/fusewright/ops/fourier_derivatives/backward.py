"""Backward pass of `fourier_derivatives`, as a persistent kernel that recomputes the jets.

For each work item a program runs the forward pass, saves each layer's jet in its own scratch buffer, and
then backpropagates. The buffer is reused and stays in L2, so memory does not grow with the number of points.
Each program accumulates parameter gradients in its own row of partial sums, which a final launch reduces, so
the results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.fp16x3 import absmax, dot_fp16x3, split_fp16, trans_split
from fusewright.ops.common.sums import split_reducer
from fusewright.ops.fourier_derivatives.jets import (
    TWO_PI,
    Config,
    Tiling,
    activate,
    feature_jets,
    first_layer,
    hidden_layer,
    jet_matmul,
    load_fp32,
    load_hidden_vector,
    split_jet,
)
from fusewright.ops.fourier_derivatives.reference import Layers
from fusewright.ops.fourier_derivatives.weights import (
    first_weight_offsets,
    hidden_weight_offsets,
    load_first_weight,
    load_hidden_weight,
    split_weights_kernel,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, grads_or_empty
from fusewright.runtime.op import Function


def backward_config(hidden_size: int, rows_per_sm: float) -> Config:
    if hidden_size > 64:
        return Config(16 if rows_per_sm <= 16 else 32, 32, 8)
    return Config(16, 64, 4)  # a block_m of 32 would spill registers and overflow the instruction cache


# The loops disable LICM: the hoisted addresses would need more registers than there are.
@triton.jit(do_not_specialize=["num_points"])
def fourier_derivatives_backward_kernel(
    grad_outputs: tl.tuple, x: Pointer, b: Pointer, layers: tl.tuple, presplit: tl.tuple, scratch: Pointer,
    partials: Pointer, x_partials: Pointer, num_points: Scalar, SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    """`x_partials[axis]` must be zeroed, and gets that axis's part of grad_x. None also skips grad_b."""
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, _ = layers
    K: tl.constexpr = SHAPE.in_features
    JET_NUMEL: tl.constexpr = 3 * SHAPE.padded_hidden * CFG.block_m
    scratch += tl.program_id(0).to(tl.int64) * (SHAPE.depth - 1) * JET_NUMEL
    grad_ptrs = _zero_partials(partials, SHAPE)
    grad_first_w, grad_first_b, grad_hidden_w, grad_hidden_b, grad_last_w, grad_last_b, grad_freqs = grad_ptrs

    num_work_items = tl.cdiv(num_points, CFG.block_m) * K
    for item in tl.range(tl.program_id(0), num_work_items, tl.num_programs(0), disable_licm=True):
        axis, offs_m = tl.cast(item, tl.int32) % K, block_indices(item // K, CFG.block_m)[:, None]
        mask_m = offs_m < num_points
        jet = first_layer(x, b, first_weight, first_bias, presplit, offs_m, mask_m, axis, SHAPE, CFG)
        for layer in tl.range(SHAPE.depth - 1, disable_licm=True):
            _store_jet(scratch + layer * JET_NUMEL, jet, SHAPE, CFG)
            jet = hidden_layer(jet, hidden_weight, hidden_bias, presplit, layer, SHAPE, CFG)
        tl.debug_barrier()  # a jet may be loaded by other threads than those that stored it

        act_jet, act_derivatives = activate(jet, SHAPE)
        grad = _last_layer_backward(
            grad_outputs, act_jet, last_weight, grad_last_w, grad_last_b, offs_m, mask_m, axis, SHAPE
        )
        grad = _activation_backward(grad, jet, act_derivatives)
        for step in tl.range(SHAPE.depth - 1, disable_licm=True):
            layer = SHAPE.depth - 2 - step
            jet = _load_jet(scratch + layer * JET_NUMEL, SHAPE, CFG)
            offsets, mask = hidden_weight_offsets(layer, SHAPE)
            act_jet, act_derivatives = activate(jet, SHAPE)
            _accumulate_bias_grad(grad_hidden_b + layer * SHAPE.hidden_size, grad, SHAPE)
            split_grad = _split_grad(grad)
            _accumulate(grad_hidden_w + offsets, _weight_grad(split_grad, act_jet), mask)
            weight = load_hidden_weight(hidden_weight, presplit, layer, SHAPE, CFG)
            grad = _activation_backward(jet_matmul(split_grad, weight, None), jet, act_derivatives)

        _accumulate_bias_grad(grad_first_b, grad, SHAPE)
        split_grad = _split_grad(grad)
        for k in tl.range(tl.cdiv(SHAPE.num_freqs, CFG.block_f), disable_licm=True):
            offs_f = tl.arange(0, CFG.block_f)[None, :] + k * CFG.block_f
            sin_jet, cos_jet, omega = feature_jets(x, b, offs_m, mask_m, offs_f, axis, SHAPE)
            offs_w, mask_w = first_weight_offsets(2 * k, SHAPE, CFG)
            _accumulate(grad_first_w + offs_w, _weight_grad(split_grad, sin_jet), mask_w)
            _accumulate(grad_first_w + offs_w + SHAPE.num_freqs, _weight_grad(split_grad, cos_jet), mask_w)
            if x_partials is not None:
                w_sin = load_first_weight(first_weight, presplit, 2 * k, SHAPE, CFG)
                grad_sin_jet = jet_matmul(split_grad, w_sin, None)
                w_cos = load_first_weight(first_weight, presplit, 2 * k + 1, SHAPE, CFG)
                grad_cos_jet = jet_matmul(split_grad, w_cos, None)
                grad_phase, grad_omega = _features_backward(
                    grad_sin_jet, grad_cos_jet, sin_jet, cos_jet, omega
                )
                for d in range(K):
                    offs_b, mask_f = offs_f + d * SHAPE.num_freqs, offs_f < SHAPE.num_freqs
                    grad_x = tl.sum(grad_phase * load_fp32(b + offs_b, mask_f), 1, keep_dims=True)
                    _accumulate(
                        x_partials + (offs_m + axis * num_points.to(tl.int64)) * K + d, grad_x, mask_m
                    )
                    grad_b = grad_phase * load_fp32(x + offs_m * K + d, mask_m)
                    grad_b += tl.where(axis == d, grad_omega, 0.0)
                    _accumulate(grad_freqs + offs_b, tl.sum(grad_b, 0, keep_dims=True), mask_f)
        tl.debug_barrier()


@triton.jit
def _zero_partials(partials: Pointer, SHAPE: Constants) -> tl.tuple:
    """Zero this program's row of `partials`. Return pointers into it for the six `Layers`, and then for b."""
    FIRST_BIAS: tl.constexpr = SHAPE.hidden_size * 2 * SHAPE.num_freqs
    HIDDEN_WEIGHT: tl.constexpr = FIRST_BIAS + SHAPE.hidden_size
    HIDDEN_BIAS: tl.constexpr = HIDDEN_WEIGHT + (SHAPE.depth - 1) * SHAPE.hidden_size * SHAPE.hidden_size
    LAST_WEIGHT: tl.constexpr = HIDDEN_BIAS + (SHAPE.depth - 1) * SHAPE.hidden_size
    LAST_BIAS: tl.constexpr = LAST_WEIGHT + SHAPE.out_features * SHAPE.hidden_size
    B: tl.constexpr = LAST_BIAS + SHAPE.out_features
    ROW_STRIDE: tl.constexpr = (B + SHAPE.in_features * SHAPE.num_freqs + 15) // 16 * 16
    row = partials + tl.program_id(0).to(tl.int64) * ROW_STRIDE
    for start in range(0, ROW_STRIDE, 1024):
        offsets = tl.arange(0, 1024) + start
        tl.store(row + offsets, 0.0, mask=offsets < ROW_STRIDE)
    return (
        row,
        row + FIRST_BIAS,
        row + HIDDEN_WEIGHT,
        row + HIDDEN_BIAS,
        row + LAST_WEIGHT,
        row + LAST_BIAS,
        row + B,
    )


@triton.jit
def _last_layer_backward(
    grad_outputs: tl.tuple, jet: tl.tuple, weight: Pointer, grad_weight: Pointer, grad_bias: Pointer,
    offs_m: Block, mask_m: Block, axis: Scalar, SHAPE: Constants,
) -> tl.tuple:  # fmt: skip
    """Accumulate the output layer's gradients, and return that of `jet`. Only axis 0 counts grad_u."""
    grad_u_ptr, grad_du_ptr, grad_d2u_ptr = grad_outputs
    value, d1, d2 = jet
    grad_value, grad_d1, grad_d2 = tl.zeros_like(value), tl.zeros_like(value), tl.zeros_like(value)
    for n in range(SHAPE.out_features):
        offsets = offs_m * SHAPE.out_features + n
        w = load_hidden_vector(weight + n * SHAPE.hidden_size, SHAPE)
        grad_u = load_fp32(grad_u_ptr + offsets, mask_m & (axis == 0))
        grad_du = load_fp32(grad_du_ptr + offsets * SHAPE.in_features + axis, mask_m)
        grad_d2u = load_fp32(grad_d2u_ptr + offsets * SHAPE.in_features + axis, mask_m)
        _accumulate_column_sums(
            grad_weight + n * SHAPE.hidden_size, grad_u * value + grad_du * d1 + grad_d2u * d2, SHAPE
        )
        _accumulate(grad_bias + n, tl.sum(grad_u), None)
        grad_value += w * grad_u
        grad_d1 += w * grad_du
        grad_d2 += w * grad_d2u
    return grad_value, grad_d1, grad_d2


@triton.jit
def _activation_backward(grad: tl.tuple, jet: tl.tuple, act_derivatives: tl.tuple) -> tl.tuple:
    grad_value, grad_d1, grad_d2 = grad
    _, d1, d2 = jet
    act_d1, act_d2, act_d3 = act_derivatives
    return (
        act_d1 * grad_value + act_d2 * (d1 * grad_d1 + d2 * grad_d2) + act_d3 * d1 * d1 * grad_d2,
        act_d1 * grad_d1 + 2 * act_d2 * d1 * grad_d2,
        act_d1 * grad_d2,
    )


@triton.jit
def _features_backward(
    grad_sin_jet: tl.tuple, grad_cos_jet: tl.tuple, sin_jet: tl.tuple, cos_jet: tl.tuple, omega: Block
) -> tl.tuple:
    """The gradients of phase / 2π and of omega / 2π."""
    grad_sin, grad_sin_d1, grad_sin_d2 = grad_sin_jet
    grad_cos, grad_cos_d1, grad_cos_d2 = grad_cos_jet
    sin, _, _ = sin_jet
    cos, _, _ = cos_jet
    grad_sin -= omega * (grad_cos_d1 + omega * grad_sin_d2)
    grad_cos += omega * (grad_sin_d1 - omega * grad_cos_d2)
    grad_omega = cos * (grad_sin_d1 - 2 * omega * grad_cos_d2) - sin * (grad_cos_d1 + 2 * omega * grad_sin_d2)
    return (cos * grad_sin - sin * grad_cos) * TWO_PI, grad_omega * TWO_PI


@triton.jit
def _split_grad(grad: tl.tuple) -> tl.tuple:
    """`split_fp16` of each component. d1 is joined twice, to make four tiles for one `absmax`."""
    value, d1, d2 = grad
    value_d2_max, d1_max_twice = tl.split(absmax(tl.join(tl.join(value, d2), tl.join(d1, d1))))
    value_max, d2_max = tl.split(value_d2_max)
    return split_fp16(value, value_max), split_fp16(d1, tl.split(d1_max_twice)[0]), split_fp16(d2, d2_max)


@triton.jit
def _weight_grad(split_grad: tl.tuple, input_jet: tl.tuple) -> Block:
    """`grad.T @ input`, summed over the three components of the jets."""
    split_input = split_jet(input_jet)
    acc = dot_fp16x3(trans_split(split_grad[0]), split_input[0])
    for order in tl.static_range(1, 3):
        acc += dot_fp16x3(trans_split(split_grad[order]), split_input[order])
    return acc


@triton.jit
def _accumulate(ptrs: Pointer, values: Block, mask: Block) -> None:
    """An atomic add, as that does not stall on a load. It is deterministic: one thread per address."""
    tl.atomic_add(ptrs, values, mask=mask, sem="relaxed")


@triton.jit
def _accumulate_column_sums(vector: Pointer, values: Block, SHAPE: Constants) -> None:
    offs_h = tl.arange(0, SHAPE.padded_hidden)
    _accumulate(vector + offs_h, tl.sum(values, 0), offs_h < SHAPE.hidden_size)


@triton.jit
def _accumulate_bias_grad(grad_bias: Pointer, grad: tl.tuple, SHAPE: Constants) -> None:
    grad_value, _, _ = grad
    _accumulate_column_sums(grad_bias, grad_value, SHAPE)


@triton.jit
def _store_jet(scratch: Pointer, jet: tl.tuple, SHAPE: Constants, CFG: Constants) -> None:
    """Stored in the MMA accumulator's fragment order, so that no layout conversion is needed."""
    M: tl.constexpr = CFG.block_m
    N: tl.constexpr = SHAPE.padded_hidden
    for order in tl.static_range(3):
        fragments = jet[order].reshape(M // 16, 2, 8, N // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
        tl.store(scratch + order * M * N + tl.arange(0, M * N), fragments.reshape(M * N))


@triton.jit
def _load_jet(scratch: Pointer, SHAPE: Constants, CFG: Constants) -> tl.tuple:
    M: tl.constexpr = CFG.block_m
    N: tl.constexpr = SHAPE.padded_hidden
    jet: tl.tuple = ()
    for order in tl.static_range(3):
        fragments = tl.load(scratch + order * M * N + tl.arange(0, M * N))
        row_major = fragments.reshape(M // 16, N // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
        jet += (row_major.reshape(M, N),)
    return jet


def plan(
    grad_u: Tensor, grad_du: Tensor, grad_d2u: Tensor, x: Tensor, b: Tensor, *layers_and_options: Any
) -> Function:
    *layers, activation, needs_grad_features = layers_and_options
    tiling = Tiling(backward_config, x, b, Layers(*layers), activation)
    device, shape, config = x.device, tiling.shape, tiling.config
    resident_ctas = tiling.target.num_sms * 8 // config.num_warps
    num_programs = clamp(tiling.num_work_items, 1, resident_ctas)
    launch = tiling.launch(fourier_derivatives_backward_kernel, num_programs)
    scratch_shape = (num_programs, max(shape.depth - 1, 1), 3, shape.padded_hidden, config.block_m)
    new_scratch = allocator(scratch_shape, torch.float32, device)
    num_slots = shape.depth - 1 + 2 * cdiv(shape.num_freqs, config.block_f)
    split_weights = Launch(split_weights_kernel, (num_slots,), device, SHAPE=shape, CFG=config)
    terms_shape = (num_slots, 2, shape.padded_hidden, max(shape.padded_hidden, config.block_f))
    new_terms = allocator(terms_shape, torch.float16, device)
    new_scales = allocator((num_slots,), torch.float32, device)
    outputs = [(param.shape, param.dtype) for param in (*layers, b)]
    new_partials, reduce = split_reducer(num_programs, outputs, device, padded=True)

    def run(
        grad_u: Tensor, grad_du: Tensor, grad_d2u: Tensor, x: Tensor, b: Tensor, *layers_and_options: Any
    ) -> tuple[Tensor, ...]:
        grad_outputs = grad_u.contiguous(), grad_du.contiguous(), grad_d2u.contiguous()
        x, b = x.contiguous(), b.contiguous()
        layers = Layers._make([tensor.contiguous() for tensor in layers_and_options[:-2]])
        presplit, partials, x_partials = (new_terms(), new_scales()), new_partials(), None
        if needs_grad_features:
            x_partials = x.new_zeros((shape.in_features, *x.shape), dtype=torch.float32)
        split_weights(layers.first_weight, layers.hidden_weight, presplit)
        launch(grad_outputs, x, b, tuple(layers), presplit, new_scratch(), partials, x_partials)
        *grad_layers, grad_b = reduce(partials)
        grad_x_and_b = (None, None) if x_partials is None else (x_partials.sum(0).to(x.dtype), grad_b)
        return *grads_or_empty(grad_x_and_b, (x, b)), *grad_layers

    return run
