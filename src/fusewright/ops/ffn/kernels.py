"""out = residual + dropout(activation(x @ w1.T + b1) @ w2.T + b2), as back-to-back GEMMs in one launch.

A program keeps its rows of x and of the output on chip, and loops over tiles of the intermediate dimension.
So x is read once and the output written once; at 128 → 512, PyTorch moves ten times as much. With too few
tokens to fill the GPU, that loop is split across programs (split-K), and the last to finish reduces.
Accumulation is in float32. The intermediate is rounded to the input's dtype once, after the activation.
Float32 products are 3xTF32 for few tokens, and for many the float16 splits of `operands`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import activate_biased
from fusewright.ops.dropout_add.kernels import apply_dropout
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.ops.ffn import tiles
from fusewright.ops.ffn.operands import accumulate, as_operand, project
from fusewright.ops.ffn.tiles import drop_activations, load_rows, split_k_init, split_k_reduce, store_rows
from fusewright.ops.ffn.weights import load_weights, weight_splitter
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import dispatch_tf32
from fusewright.runtime.op import Function


@triton.jit(do_not_specialize=["M", "threshold"])
def ffn_kernel(
    x: Pointer, w1: Pointer, b1: Pointer, w2: Pointer, b2: Pointer, residual: Pointer, seed: Pointer,
    act_seed: Pointer, out: Pointer, workspace: Pointer, M: Scalar, threshold: Scalar, scale: Scalar,
    act_dropout: tl.tuple, SKIP: tl.constexpr, B2_STRIDE: tl.constexpr, SHAPE: Constants, CFG: Constants,
    ACT: Constants,
) -> None:  # fmt: skip
    N: tl.constexpr = SHAPE.intermediate_size
    pid_m, split, counter = split_k_init(workspace, SHAPE.padded_out, CFG)
    offs_m, offs_out = block_indices(pid_m, CFG.block_m), tl.arange(0, SHAPE.padded_out)
    x_tile = load_rows(x, offs_m, M, SHAPE.in_features, SHAPE.padded_in)
    acc = tl.zeros((CFG.block_m, SHAPE.padded_out), tl.float32)
    if b2 is not None:
        acc += tl.load(b2 + offs_out * B2_STRIDE, mask=offs_out < SHAPE.out_features)[None, :]
    if seed is None:  # overlaps the load of x: 6% faster than in the epilogue
        acc = _add_residual(acc, x_tile, residual, offs_m, M, SKIP, SHAPE)
    acc = tl.where(split == 0, acc, 0.0)

    x_rows = as_operand(x_tile, CFG)
    if CFG.swap_ab:
        acc = tl.trans(acc)
    for start in tl.range(split * CFG.block_n, N, CFG.split_k * CFG.block_n, num_stages=CFG.num_stages):
        offs_n = start + tl.arange(0, CFG.block_n)
        w1_tile, bias, w2_tile = load_weights(w1, b1, w2, offs_n, SHAPE, CFG)
        if CFG.swap_ab:
            act = activate_biased(project(w1_tile, x_rows, CFG), bias[:, None], ACT)
            act = drop_activations(act, act_seed, offs_m[None, :], offs_n[:, None], act_dropout)
            acc = dot(tl.trans(w2_tile), act.to(x_tile.dtype), acc, CFG.precision)
        else:
            act = activate_biased(project(x_rows, w1_tile, CFG), bias[None, :], ACT)
            act = drop_activations(act, act_seed, offs_m[:, None], offs_n[None, :], act_dropout)
            acc = accumulate(act, w2_tile, acc, CFG)
    if CFG.swap_ab:
        acc = tl.trans(acc)

    is_last, acc = split_k_reduce(acc, workspace, counter, CFG)
    if is_last:
        if seed is not None:
            acc = apply_dropout(acc, seed, offs_m, offs_out, threshold, scale)
            acc = _add_residual(acc, x_tile, residual, offs_m, M, SKIP, SHAPE)
        store_rows(out, offs_m, M, SHAPE.out_features, acc)


@triton.jit
def _add_residual(
    acc: Block, x_tile: Block, residual: Pointer, offs_m: Block, M: Scalar, SKIP: tl.constexpr,
    SHAPE: Constants,
) -> Block:  # fmt: skip
    if SKIP:
        acc += x_tile
    elif residual is not None:
        acc += load_rows(residual, offs_m, M, SHAPE.out_features, SHAPE.padded_out)
    return acc


def _launcher(tiling: tiles.Tiling, config: tiles.Config, out_dtype: torch.dtype, **fixed: Any) -> Function:
    launch: Function = tiling.launch(ffn_kernel, tiling.num_m_tiles * config.split_k, config, **fixed)
    if tiling.suits_warp_specialization(config):
        from fusewright.ops.ffn import hopper

        launch = hopper.launcher(tiling, out_dtype, launch, **fixed)
    if not config.presplit:
        return launch
    split_weights = weight_splitter(tiling)
    return lambda x, w1, b1, w2, *others: launch(x, *split_weights(w1, b1, w2), *others)


def plan(
    x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, residual: Any, seed: Any, skip: bool,
    activation: str, p: float, act_seed: Any, act_p: float,
) -> Function:  # fmt: skip
    threshold, scale = threshold_and_scale(p)
    tiling = tiles.Tiling(tiles.forward_config, x, w1, b1, w2, activation, act_p)
    fixed = {
        "threshold": threshold,
        "scale": scale,
        "SKIP": skip,
        "B2_STRIDE": 0 if b2 is None else b2.stride(0),
    }
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    launch = dispatch_tf32(x, lambda tf32: _launcher(tiling, tiling.config_for(tf32), dtype, **fixed))
    new_workspace = tiling.workspace_allocator(tiling.shape.padded_out)
    new_out = allocator((*x.shape[:-1], len(w2)), dtype, x.device)
    needs_copy = not x.is_contiguous() or (residual is not None and not residual.is_contiguous())

    def run(
        x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, residual: Any, seed: Any, skip: bool,
        activation: str, p: float, act_seed: Any, act_p: float,
    ) -> Tensor:  # fmt: skip
        if needs_copy:
            x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        out = new_out()
        launch(x, w1, b1, w2, b2, residual, seed, act_seed, out, new_workspace())
        return out

    return run
