"""Per-token mixing weights and the branch's input, from the streams, in three launches.

    project    x @ fn.T and Σ x² in one read of the streams, with split-K to fill the GPU
    coefs      the split-K reduction, the RMS norm, the sigmoids and Sinkhorn
    collapse   Σ_i pre[i]·x[i], in reverse token order, since the last tokens are still in L2

With n streams of hidden size C this moves (2n + 1)·C elements per token, less any L2 hits. Everything has
float32 accuracy until `collapsed` is stored. `single_pass.py` projects and collapses in one launch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import Tiling, dot_fp32, load_stream_rows, tile_coords
from fusewright.ops.mhc_pre import single_pass
from fusewright.ops.mhc_pre.projection import ProblemShape, load_fn
from fusewright.ops.sinkhorn.kernels import matrix_indices, sinkhorn_launch, sinkhorn_tile
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of

MAX_SPLIT_K = 32


class Config(NamedTuple):
    block_m: int
    block_k: int
    num_warps: int
    num_stages: int
    ctas_per_sm: int  # to launch


def projection_config(x: Tensor, fn: Tensor, target: Target) -> Config:
    if not target.has_large_smem:
        return Config(64, 32 if fn.itemsize == 4 else 64, 4, 2, 2)
    if fn.itemsize == 2:
        return Config(64, 128, 4, 3, 2)
    if len(fn) > 32:
        return Config(64, 64, 4, 3, 2)
    return Config(128, 64, 4, 4, 2) if x.dtype == torch.bfloat16 else Config(128, 32, 4, 3, 2)


@triton.jit(do_not_specialize=["num_tokens", "split_k"])
def mhc_project_kernel(
    x: Pointer, fn: Pointer, partials: Pointer, num_tokens: Scalar, split_k: Scalar, SHAPE: Constants,
    CFG: Constants,
) -> None:  # fmt: skip
    """`partials[split, token]` gets the N partial sums of the GEMM, followed by that of the squares."""
    split, offs_m = tl.program_id(0) % split_k, block_indices(tl.program_id(0) // split_k, CFG.block_m)
    offs_n = tl.program_id(1) * SHAPE.block_n + tl.arange(0, SHAPE.block_n)
    mask_m = offs_m < num_tokens
    acc, sum_sq = tl.zeros((CFG.block_m, SHAPE.block_n), tl.float32), tl.zeros((CFG.block_m,), tl.float32)
    for k_tile in range(split, tl.cdiv(SHAPE.K, CFG.block_k), split_k):
        offs_k = tl.arange(0, CFG.block_k) + k_tile * CFG.block_k
        mask_k = offs_k < SHAPE.K
        mask = mask_m[:, None] & mask_k[None, :]
        x_tile = tl.load(x + offs_m[:, None] * SHAPE.K + offs_k[None, :], mask=mask, other=0.0)
        acc = dot_fp32(acc, x_tile, tl.trans(load_fn(fn, offs_n, offs_k, mask_k, SHAPE)), SHAPE.precision)
        x_fp32 = x_tile.to(tl.float32)
        sum_sq += tl.sum(x_fp32 * x_fp32, 1)
    partials += (split.to(tl.int64) * num_tokens + offs_m) * (SHAPE.N + 1)
    tl.store(partials[:, None] + offs_n[None, :], acc, mask=mask_m[:, None] & (offs_n < SHAPE.N)[None, :])
    tl.store(partials + SHAPE.N, sum_sq, mask=mask_m & (tl.program_id(1) == 0))


@triton.jit(do_not_specialize=["num_tokens", "split_k", "iters"])
def mhc_coefficients_kernel(
    partials: Pointer, scale: Pointer, base: Pointer, post: Pointer, comb: Pointer, stats: Pointer,
    num_tokens: Scalar, split_k: Scalar, iters: Scalar, eps: Scalar, norm_eps: Scalar, SHAPE: Constants,
    CFG: Constants,
) -> None:  # fmt: skip
    tokens, i, j = matrix_indices(CFG)
    cols, masks = z_sections(tokens, i, j, num_tokens, CFG)
    pre_mask, post_mask, comb_mask = masks
    partials, stats = partials + tokens * (SHAPE.N + 1), stats + tokens * SHAPE.stats_size
    split_stride = num_tokens.to(tl.int64) * (SHAPE.N + 1)
    sum_sq = _reduce_splits(partials + SHAPE.N, tokens < num_tokens, split_k, split_stride)
    rstd = 1 / tl.sqrt_rn(sum_sq / SHAPE.K + norm_eps)
    logits: tl.tuple = ()
    for section in tl.static_range(3):
        z = _reduce_splits(partials + cols[section], masks[section], split_k, split_stride) * rstd
        tl.store(stats + cols[section], z, mask=masks[section])
        logits += (scale_and_shift(z, scale + section, base + cols[section], masks[section]),)
    pre_logits, post_logits, comb_logits = logits
    tl.store(stats + SHAPE.N + j, tl.sigmoid(pre_logits) + eps, mask=pre_mask)
    tl.store(stats + SHAPE.N + CFG.n, rstd, mask=tokens < num_tokens)
    tl.store(post + tokens * CFG.n + j, 2 * tl.sigmoid(post_logits), mask=post_mask)
    comb_ptrs = comb + (tokens * CFG.n + i) * CFG.n + j
    tl.store(comb_ptrs, sinkhorn_tile(comb_logits, iters, eps, CFG), mask=comb_mask)


@triton.jit
def z_sections(tokens: Block, i: Block, j: Block, num_tokens: Scalar, CFG: Constants) -> tl.tuple:
    """The columns of z that belong to (pre, post, comb), and their masks."""
    vector_mask = (tokens < num_tokens) & (j < CFG.n)
    return (j, j + CFG.n, (2 + i) * CFG.n + j), (vector_mask, vector_mask, vector_mask & (i < CFG.n))


@triton.jit
def scale_and_shift(z: Block, scale: Pointer, base: Pointer, mask: Block) -> Block:
    shift = tl.load(tl.broadcast_to(base, z.shape), mask=mask, other=0.0)
    return tl.where(mask, z * tl.load(scale) + shift, 0.0)


@triton.jit
def _reduce_splits(ptrs: Pointer, mask: Block, split_k: Scalar, stride: Scalar) -> Block:
    acc = tl.zeros(ptrs.shape, tl.float32)
    for start in range(0, split_k, 8):
        for k in tl.static_range(8):  # unrolled so that the loads overlap
            acc += tl.load(ptrs + (start + k) * stride, mask=mask & (start + k < split_k), other=0.0)
    return acc


@triton.jit
def mhc_collapse_kernel(x: Pointer, stats: Pointer, out: Pointer, SHAPE: Constants, CFG: Constants) -> None:
    token, cols = tile_coords(tl.num_programs(0) - 1 - tl.program_id(0), CFG)
    x_rows = load_stream_rows(x + token * SHAPE.K + cols, cols < SHAPE.hidden_size, CFG)
    acc = tl.zeros(cols.shape, tl.float32)
    for i in tl.static_range(CFG.num_streams):
        pre = tl.load(stats + token * SHAPE.stats_size + SHAPE.N + i)
        acc += pre * x_rows[i].to(tl.float32)
    tl.store(out + token * SHAPE.hidden_size + cols, acc, mask=cols < SHAPE.hidden_size)


def plan(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> Function:
    device, leading, shape = x.device, x.shape[:-2], ProblemShape.of(x)
    num_tokens, n, is_single_pass = math.prod(leading), shape.num_streams, single_pass.is_profitable(x, fn)
    if is_single_pass:
        split_k, project = single_pass.plan(x, num_tokens, eps, norm_eps)
    else:
        split_k, project = _plan_projection(x, fn, num_tokens)
    launch_coefs = sinkhorn_launch(
        mhc_coefficients_kernel, x, iters, eps, split_k=split_k, norm_eps=float(norm_eps), SHAPE=shape
    )
    tiling = Tiling(x, max_warps=4)
    collapse = tiling.launch(mhc_collapse_kernel, tiling.num_tiles, SHAPE=shape)
    new_post, new_comb, new_stats = (
        allocator((*leading, *dims), torch.float32, device) for dims in ((n,), (n, n), (shape.stats_size,))
    )
    new_collapsed = allocator((*leading, shape.hidden_size), x.dtype, device)

    def run(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *_: object) -> tuple[Tensor, ...]:
        x, fn, scale, base = x.contiguous(), fn.contiguous(), scale.contiguous(), base.contiguous()
        collapsed = new_collapsed()
        partials = project(x, fn, scale, base, collapsed) if is_single_pass else project(x, fn)
        post, comb, stats = new_post(), new_comb(), new_stats()
        launch_coefs(partials, scale, base, post, comb, stats)
        if not is_single_pass:
            collapse(x, stats, collapsed)
        return post, comb, collapsed, stats

    return run


def _plan_projection(x: Tensor, fn: Tensor, num_tokens: int) -> tuple[int, Callable[..., Tensor]]:
    """The number of splits, and a function from `(x, fn)` to their partial sums."""
    device, shape, target = x.device, ProblemShape.of(x), target_of(x.device)
    config = projection_config(x, fn, target)
    num_m_tiles, num_n_tiles = cdiv(num_tokens, config.block_m), cdiv(shape.N, shape.block_n)
    splits_to_fill_gpu = config.ctas_per_sm * target.num_sms // max(num_m_tiles * num_n_tiles, 1)
    split_k = clamp(splits_to_fill_gpu, 1, min(MAX_SPLIT_K, cdiv(shape.K, 2 * config.block_k)))
    launch = Launch(
        mhc_project_kernel,
        (num_m_tiles * split_k, num_n_tiles),
        device,
        num_tokens=num_tokens,
        split_k=split_k,
        SHAPE=shape,
        CFG=config,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    new_partials = allocator((split_k, num_tokens, shape.N + 1), torch.float32, device)

    def project(x: Tensor, fn: Tensor) -> Tensor:
        launch(x, fn, partials := new_partials())
        return partials

    return split_k, project
