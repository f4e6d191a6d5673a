"""Backward pass of the fused FFN. The intermediate activations are recomputed on chip.

With preact = x @ w1.T + b1, act = activation(preact) and grad_preact = (grad @ w2) · activation′(preact):

    grad_x = grad_preact @ w1          grad_w1 = grad_preact.T @ x          grad_w2 = grad.T @ act

grad_x (dgrad) reduces over the intermediate dimension and the weight gradients (wgrad) over tokens. Each has
its own kernel, so no sum needs atomics and the results are deterministic. wgrad splits the tokens across
enough programs to fill the GPU; a final launch reduces their float32 partial sums and rounds once. act and
grad_preact are rounded to the input's dtype for the GEMMs.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import activate_with_grad
from fusewright.ops.common.sums import split_reducer
from fusewright.ops.ffn import tiles
from fusewright.ops.ffn.operands import accumulate, as_operand, project
from fusewright.ops.ffn.tiles import drop_activations, load_rows, split_k_init, split_k_reduce, store_rows
from fusewright.ops.ffn.weights import load_weights, weight_splitter
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.op import Function


@triton.jit(do_not_specialize=["M"])
def ffn_input_gradient_kernel(
    grad: Pointer, x: Pointer, w1: Pointer, b1: Pointer, w2: Pointer, grad_residual: Pointer,
    act_seed: Pointer, grad_x: Pointer, workspace: Pointer, M: Scalar, act_dropout: tl.tuple,
    SHAPE: Constants, CFG: Constants, ACT: Constants,
) -> None:  # fmt: skip
    N: tl.constexpr = SHAPE.intermediate_size
    pid_m, split, counter = split_k_init(workspace, SHAPE.padded_in, CFG)
    offs_m = block_indices(pid_m, CFG.block_m)
    x_tile = as_operand(load_rows(x, offs_m, M, SHAPE.in_features, SHAPE.padded_in), CFG)
    grad_tile = as_operand(load_rows(grad, offs_m, M, SHAPE.out_features, SHAPE.padded_out), CFG)
    acc = tl.zeros((CFG.block_m, SHAPE.padded_in), tl.float32)
    for start in tl.range(split * CFG.block_n, N, CFG.split_k * CFG.block_n, num_stages=CFG.num_stages):
        offs_n = start + tl.arange(0, CFG.block_n)
        w1_tile, bias, w2_tile = load_weights(w1, b1, w2, offs_n, SHAPE, CFG)
        preact = project(x_tile, w1_tile, CFG) + bias[None, :]
        grad_act = project(grad_tile, w2_tile, CFG)
        grad_act = drop_activations(grad_act, act_seed, offs_m[:, None], offs_n[None, :], act_dropout)
        _, derivative = activate_with_grad(preact, ACT)
        acc = accumulate(grad_act * derivative, w1_tile, acc, CFG)
    is_last, acc = split_k_reduce(acc, workspace, counter, CFG)
    if is_last:
        if grad_residual is not None:
            acc += load_rows(grad_residual, offs_m, M, SHAPE.in_features, SHAPE.padded_in)
        store_rows(grad_x, offs_m, M, SHAPE.in_features, acc)


@triton.jit(do_not_specialize=["M"])
def ffn_weight_gradients_kernel(
    grad: Pointer, x: Pointer, w1: Pointer, b1: Pointer, w2: Pointer, act_seed: Pointer, partials: Pointer,
    M: Scalar, act_dropout: tl.tuple, FC1: tl.constexpr, FC2: tl.constexpr, SHAPE: Constants, CFG: Constants,
    ACT: Constants,
) -> None:  # fmt: skip
    """Partial gradients of layer FC1, FC2 or both. A split's row of `partials` is laid out as w1, w2, b1."""
    N: tl.constexpr = SHAPE.intermediate_size
    NUM_N_TILES: tl.constexpr = (N + CFG.block_n - 1) // CFG.block_n
    pid_n, split = tl.program_id(0) % NUM_N_TILES, tl.program_id(0) // NUM_N_TILES
    num_splits = tl.num_programs(0) // NUM_N_TILES
    offs_n = pid_n * CFG.block_n + tl.arange(0, CFG.block_n)
    w1_tile, bias, w2_tile = load_weights(w1, b1, w2, offs_n, SHAPE, CFG)

    # Every tile below has N as its first dimension, so no GEMM result has to be transposed for the next GEMM.
    grad_w1 = tl.zeros((CFG.block_n, SHAPE.padded_in), tl.float32)
    grad_w2 = tl.zeros((CFG.block_n, SHAPE.padded_out), tl.float32)
    grad_b1 = tl.zeros((CFG.block_n,), tl.float32)
    for m_tile in range(split, tl.cdiv(M, CFG.block_m), num_splits):
        offs_m = block_indices(m_tile, CFG.block_m)
        x_tile = as_operand(load_rows(x, offs_m, M, SHAPE.in_features, SHAPE.padded_in), CFG)
        grad_tile = as_operand(load_rows(grad, offs_m, M, SHAPE.out_features, SHAPE.padded_out), CFG)
        preact = project(w1_tile, x_tile, CFG) + bias[:, None]
        if FC1:
            grad_act = project(w2_tile, grad_tile, CFG)
        act, derivative = activate_with_grad(preact, ACT)
        if FC2:
            act = drop_activations(act, act_seed, offs_m[None, :], offs_n[:, None], act_dropout)
            grad_w2 = accumulate(act, grad_tile, grad_w2, CFG)
        if FC1:
            grad_act = drop_activations(grad_act, act_seed, offs_m[None, :], offs_n[:, None], act_dropout)
            grad_preact = grad_act * derivative
            grad_b1 += tl.sum(grad_preact, 1)
            grad_w1 = accumulate(grad_preact, x_tile, grad_w1, CFG)

    offs_n = offs_n.to(tl.int64)
    partials += split.to(tl.int64) * (N * (SHAPE.in_features + SHAPE.out_features + 1))
    if FC1:
        store_rows(partials, offs_n, N, SHAPE.in_features, grad_w1)
        tl.store(partials + N * (SHAPE.in_features + SHAPE.out_features) + offs_n, grad_b1, mask=offs_n < N)
    if FC2:
        offs_out = block_indices(0, SHAPE.padded_out)[None, :]
        mask = (offs_n < N)[:, None] & (offs_out < SHAPE.out_features)
        tl.store(partials + N * SHAPE.in_features + offs_out * N + offs_n[:, None], grad_w2, mask=mask)


def plan_dgrad(
    grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, grad_residual: Any, activation: str,
    act_seed: Any, act_p: float,
) -> Function:  # fmt: skip
    tiling = tiles.Tiling(tiles.dgrad_config, x, w1, b1, w2, activation, act_p)
    launch = tiling.backward_launcher(ffn_input_gradient_kernel, tiling.num_m_tiles * tiling.config.split_k)
    new_grad_x = allocator(x.shape, x.dtype, x.device)
    new_workspace = tiling.workspace_allocator(tiling.shape.padded_in)
    split_weights = weight_splitter(tiling) if tiling.config.presplit else None

    def run(
        grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, grad_residual: Any, activation: str,
        act_seed: Any, act_p: float,
    ) -> Tensor:  # fmt: skip
        if split_weights:
            w1, b1, w2 = split_weights(w1, b1, w2)
        grad_x = new_grad_x()
        grad_residual = None if grad_residual is None else grad_residual.contiguous()
        launch(
            grad.contiguous(), x.contiguous(), w1, b1, w2, grad_residual, act_seed, grad_x, new_workspace()
        )
        return grad_x

    return run


def plan_wgrad(
    grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, activation: str, act_seed: Any, act_p: float
) -> Function:
    tiling = tiles.Tiling(tiles.wgrad_config, x, w1, b1, w2, activation, act_p)
    tiling.config = tiling.config._replace(presplit=False)  # a program loads its weights only once
    num_n_tiles = cdiv(len(w1), tiling.config.block_n)
    resident_ctas = tiling.target.num_sms * 8 // tiling.config.num_warps  # registers limit an SM to 8 warps
    num_splits = clamp(resident_ctas // max(num_n_tiles, 1), 1, max(tiling.num_m_tiles, 1))
    # The accumulators of both layers fit in registers only up to a hidden size of 128.
    passes = [(True, True)] if tiling.hidden_size <= 128 else [(True, False), (False, True)]
    launches = [
        tiling.backward_launcher(ffn_weight_gradients_kernel, num_n_tiles * num_splits, FC1=fc1, FC2=fc2)
        for fc1, fc2 in passes
    ]
    outputs = [(shape, x.dtype) for shape in (w1.shape, w2.shape, w1.shape[:1])]
    new_partials, reduce = split_reducer(num_splits, outputs, x.device)

    def run(
        grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, activation: str, act_seed: Any, act_p: float
    ) -> tuple[Tensor, ...]:
        grad, x, partials = grad.contiguous(), x.contiguous(), new_partials()
        for launch in launches:
            launch(grad, x, w1, b1, w2, act_seed, partials)
        grad_w1, grad_w2, grad_b1 = reduce(partials)
        return grad_w1, grad_b1, grad_w2

    return run
