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

from fusewright.ops.common.sums import split_reducer
from fusewright.ops.fourier_derivatives.adjoints import (
    accumulate,
    accumulate_column_sums,
    activation_backward,
    fourier_layer_backward,
    last_layer_backward,
    plain_layer_backward,
    weight_grad,
)
from fusewright.ops.fourier_derivatives.jets import activate, first_layer, hidden_layer, jet_matmul, split_jet
from fusewright.ops.fourier_derivatives.reference import Layers
from fusewright.ops.fourier_derivatives.tiling import Config, ProblemShape, Tiling, jet_axes
from fusewright.ops.fourier_derivatives.weights import (
    hidden_weight_offsets,
    load_hidden_weight,
    split_weights_kernel,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, grads_or_empty
from fusewright.runtime.op import Function


def backward_config(shape: ProblemShape, jets_per_sm: float) -> Config:
    if shape.padded_hidden > 64:
        return Config(16 if jets_per_sm <= 16 or shape.num_pairs else 32, 32, 8)
    return Config(16, 64, 4)  # a block_m of 32 would spill registers and overflow the instruction cache


# The loops disable LICM: the hoisted addresses would need more registers than there are.
@triton.jit(do_not_specialize=["num_points"])
def fourier_derivatives_backward_kernel(
    grad_outputs: tl.tuple, x: Pointer, b: Pointer, layers: tl.tuple, presplit: tl.tuple, scratch: Pointer,
    partials: Pointer, x_partials: Pointer, num_points: Scalar, SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    """`x_partials[index]` must be zeroed, and gets that jet's part of grad_x. None also skips grad_b."""
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, _ = layers
    JET_NUMEL: tl.constexpr = SHAPE.jet_size * SHAPE.padded_hidden * CFG.block_m
    scratch += tl.program_id(0).to(tl.int64) * (SHAPE.depth - 1) * JET_NUMEL
    grad_ptrs = _zero_partials(partials, SHAPE)
    grad_first_w, grad_first_b, grad_hidden_w, grad_hidden_b, grad_last_w, grad_last_b, grad_freqs = grad_ptrs

    num_work_items = tl.cdiv(num_points, CFG.block_m) * SHAPE.num_jets
    for item in tl.range(tl.program_id(0), num_work_items, tl.num_programs(0), disable_licm=True):
        index = tl.cast(item, tl.int32) % SHAPE.num_jets
        axes, offs_m = jet_axes(index, SHAPE), block_indices(item // SHAPE.num_jets, CFG.block_m)[:, None]
        mask_m = offs_m < num_points
        jet = first_layer(x, b, first_weight, first_bias, presplit, offs_m, mask_m, axes, SHAPE, CFG)
        for layer in tl.range(SHAPE.depth - 1, disable_licm=True):
            _store_jet(scratch + layer * JET_NUMEL, jet, SHAPE, CFG)
            jet = hidden_layer(jet, hidden_weight, hidden_bias, presplit, layer, SHAPE, CFG)
        tl.debug_barrier()  # a jet may be loaded by other threads than those that stored it

        act_jet, act_derivatives = activate(jet, SHAPE)
        grad = last_layer_backward(
            grad_outputs, act_jet, last_weight, grad_last_w, grad_last_b, offs_m, mask_m, index, SHAPE
        )
        grad = activation_backward(grad, jet, act_derivatives)
        for step in tl.range(SHAPE.depth - 1, disable_licm=True):
            layer = SHAPE.depth - 2 - step
            jet = _load_jet(scratch + layer * JET_NUMEL, SHAPE, CFG)
            offsets, mask = hidden_weight_offsets(layer, SHAPE)
            act_jet, act_derivatives = activate(jet, SHAPE)
            accumulate_column_sums(grad_hidden_b + layer * SHAPE.hidden_size, grad[0], SHAPE)
            split_grad = split_jet(grad, False)
            accumulate(
                grad_hidden_w + offsets, weight_grad(split_grad, act_jet, SHAPE.activation != "silu"), mask
            )
            weight = load_hidden_weight(hidden_weight, presplit, layer, SHAPE, CFG)
            grad = activation_backward(jet_matmul(split_grad, weight, None), jet, act_derivatives)

        accumulate_column_sums(grad_first_b, grad[0], SHAPE)
        grad_x = (
            None if x_partials is None else x_partials + index * num_points.to(tl.int64) * SHAPE.in_features
        )
        if SHAPE.num_freqs == 0:
            plain_layer_backward(grad, x, first_weight, grad_x, grad_first_w, offs_m, mask_m, axes, SHAPE)
        else:
            fourier_layer_backward(
                grad, x, b, first_weight, presplit, grad_x, grad_freqs, grad_first_w, offs_m, mask_m, axes,
                SHAPE, CFG,
            )  # fmt: skip
        tl.debug_barrier()


@triton.jit
def _zero_partials(partials: Pointer, SHAPE: Constants) -> tl.tuple:
    """Zero this program's row of `partials`. Return pointers into it for the six `Layers`, and then for b."""
    FIRST_BIAS: tl.constexpr = SHAPE.hidden_size * (
        2 * SHAPE.num_freqs if SHAPE.num_freqs else SHAPE.in_features
    )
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
def _store_jet(scratch: Pointer, jet: tl.tuple, SHAPE: Constants, CFG: Constants) -> None:
    """Stored in the MMA accumulator's fragment order, so that no layout conversion is needed."""
    M: tl.constexpr = CFG.block_m
    N: tl.constexpr = SHAPE.padded_hidden
    for c in tl.static_range(SHAPE.jet_size):
        fragments = jet[c].reshape(M // 16, 2, 8, N // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
        tl.store(scratch + c * M * N + tl.arange(0, M * N), fragments.reshape(M * N))


@triton.jit
def _load_jet(scratch: Pointer, SHAPE: Constants, CFG: Constants) -> tl.tuple:
    M: tl.constexpr = CFG.block_m
    N: tl.constexpr = SHAPE.padded_hidden
    jet: tl.tuple = ()
    for c in tl.static_range(SHAPE.jet_size):
        fragments = tl.load(scratch + c * M * N + tl.arange(0, M * N))
        row_major = fragments.reshape(M // 16, N // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
        jet += (row_major.reshape(M, N),)
    return jet


def plan(
    grad_u: Tensor, grad_du: Tensor, grad_d2u: Tensor, x: Tensor, b: Tensor, *layers_and_options: Any
) -> Function:
    *layers, activation, hessian, needs_grad_features = layers_and_options
    tiling = Tiling(backward_config, x, b, Layers(*layers), activation, hessian)
    device, shape, config = x.device, tiling.shape, tiling.config
    resident_ctas = tiling.target.num_sms * 8 // config.num_warps
    num_programs = clamp(tiling.num_work_items, 1, resident_ctas)
    launch = tiling.launch(fourier_derivatives_backward_kernel, num_programs)
    scratch_shape = (
        num_programs,
        max(shape.depth - 1, 1),
        shape.jet_size,
        shape.padded_hidden,
        config.block_m,
    )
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
        layers = Layers._make([tensor.contiguous() for tensor in layers_and_options[:-3]])
        presplit, partials, x_partials = (new_terms(), new_scales()), new_partials(), None
        if needs_grad_features:
            x_partials = x.new_zeros((shape.num_jets, *x.shape), dtype=torch.float32)
        split_weights(layers.first_weight, layers.hidden_weight, presplit)
        launch(grad_outputs, x, b, tuple(layers), presplit, new_scratch(), partials, x_partials)
        *grad_layers, grad_b = reduce(partials)
        grad_x_and_b = (None, None) if x_partials is None else (x_partials.sum(0).to(x.dtype), grad_b)
        return *grads_or_empty(grad_x_and_b, (x, b)), *grad_layers

    return run
