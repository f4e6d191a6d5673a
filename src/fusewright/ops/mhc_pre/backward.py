"""Backward pass of `mhc_pre`, from the streams and the saved per-token `stats`.

    collapse   grad_pre[i] = x[i] · grad_collapsed
    coefs      through Sinkhorn and the sigmoids to grad_proj = grad_z·rstd, the gradient of x @ fn.T, and to
               the RMS norm's coefficient norm_coef = (grad_proj · z)·rstd / (n·C)
    streams    grad_x = grad_residual + pre ⊗ grad_collapsed + grad_proj @ fn − norm_coef·x
               grad_fn = grad_proj.T @ x

With n streams of hidden size C this moves (4n + 2)·C elements per token, and writes grad_x once. Sums over
tokens are in float32 and use no atomics. `grad_proj @ fn` has only the precision that x's dtype needs.
`single_pass_backward.py` does the first and last steps in one launch, and moves (3n + 1)·C.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import column_indices, dot_fp32, load_tile, store_weights
from fusewright.ops.mhc_pre.kernels import scale_and_shift, z_sections
from fusewright.ops.mhc_pre.projection import load_fn, load_grad_proj
from fusewright.ops.sinkhorn.kernels import matrix_indices, sinkhorn_tile_backward
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.target import Target


class Config(NamedTuple):
    block_m: int
    group_size: int  # streams per program; must divide num_streams
    block_d: int
    num_warps: int
    num_stages: int
    ctas_per_sm: int  # to launch


def streams_config(x: Tensor, fn: Tensor, target: Target) -> Config:
    num_streams = x.shape[-2]
    if not target.has_large_smem or num_streams > 4:
        return Config(32, 2 if num_streams == 2 else 1, 64, 4, 1, 2)
    return Config(16, num_streams, 64, 4, 3 if x.itemsize == 2 else 2, 2)


@triton.jit
def mhc_collapse_backward_kernel(
    x: Pointer, grad_collapsed: Pointer, grad_pre: Pointer, CFG: Constants
) -> None:
    token, acc = tl.program_id(0).to(tl.int64), tl.zeros((CFG.padded_streams, CFG.block_d), tl.float32)
    for start in range(0, CFG.hidden_size, CFG.block_d):
        cols = column_indices(start, CFG)
        x_tile = load_tile(x + token * CFG.num_streams * CFG.hidden_size + cols, cols < CFG.hidden_size, CFG)
        grad = tl.load(
            grad_collapsed + token * CFG.hidden_size + cols, mask=cols < CFG.hidden_size, other=0.0
        )
        acc += x_tile.to(tl.float32) * grad
    store_weights(grad_pre + token * CFG.num_streams, tl.sum(acc, 1), CFG)


@triton.jit(do_not_specialize=["num_tokens", "iters"])
def mhc_coefficients_backward_kernel(
    grad_pre: Pointer, grad_post: Pointer, grad_comb: Pointer, scale: Pointer, base: Pointer, stats: Pointer,
    grad_proj: Pointer, norm_coefs: Pointer, norm_slopes: Pointer, partials: Pointer, num_tokens: Scalar,
    iters: Scalar, eps: Scalar, SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    """A program's row of `partials` holds its partial gradients of `scale` and `base`.

    If `grad_pre` is None, pre's part of `grad_proj` gets slopes, to be multiplied by it, and `norm_slopes`
    those of the norm coefficient. A launch with only `grad_pre` then puts pre's part of `partials` right.
    """
    tokens, i, j = matrix_indices(CFG)
    cols, masks = z_sections(tokens, i, j, num_tokens, CFG)
    pre_mask, post_mask, comb_mask = masks
    grad_outputs: tl.tuple = ()
    if grad_pre is None:
        grad_outputs += (pre_mask.to(tl.float32),)
    else:
        grad_outputs += (tl.load(grad_pre + tokens * CFG.n + j, mask=pre_mask, other=0.0),)
    if grad_post is not None:
        grad_outputs += (
            tl.load(grad_post + tokens * CFG.n + j, mask=post_mask, other=0.0) * 2,
            tl.load(grad_comb + (tokens * CFG.n + i) * CFG.n + j, mask=comb_mask, other=0.0),
        )
    stats += tokens * SHAPE.stats_size
    partials += tl.program_id(0).to(tl.int64) * (3 + SHAPE.N)
    rstd = tl.load(stats + SHAPE.N + CFG.n, mask=tokens < num_tokens, other=0.0)
    grad_dot_z = tl.zeros_like(rstd)
    for section in tl.static_range(len(grad_outputs)):
        z = tl.load(stats + cols[section], mask=masks[section], other=0.0)
        logits = scale_and_shift(z, scale + section, base + cols[section], masks[section])
        if section < 2:
            grad = grad_outputs[section] * tl.sigmoid(logits) * tl.sigmoid(-logits)
            base_mask = j < CFG.n
        else:
            grad = sinkhorn_tile_backward(grad_outputs[section], logits, iters, eps, CFG)
            base_mask = (i < CFG.n) & (j < CFG.n)
        tl.store(partials + section, tl.sum(grad * z))
        tl.store(partials + 3 + cols[section], tl.sum(grad, 0, keep_dims=True), mask=base_mask)
        grad *= tl.load(scale + section) * rstd
        if grad_post is not None:
            tl.store(grad_proj + tokens * SHAPE.N + cols[section], grad, mask=masks[section])
        if section == 0 and grad_pre is None:
            tl.store(norm_slopes + tokens * CFG.n + j, grad * z * rstd / SHAPE.K, mask=pre_mask)
        else:
            grad_dot_z += tl.sum(tl.sum(grad * z, 2, keep_dims=True), 1, keep_dims=True)
    if grad_post is not None:
        tl.store(norm_coefs + tokens, grad_dot_z * rstd / SHAPE.K, mask=tokens < num_tokens)


@triton.jit(do_not_specialize=["num_tokens"])
def mhc_streams_backward_kernel(
    x: Pointer, fn: Pointer, stats: Pointer, grad_proj: Pointer, norm_coefs: Pointer, grad_collapsed: Pointer,
    grad_residual: Pointer, residual_comb: Pointer, grad_x: Pointer, partials: Pointer, num_tokens: Scalar,
    SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    """A program owns `block_d` columns of a group of streams, and loops over its split of the tokens.

    `partials[split]` gets a partial sum of grad_fn. Either `partials` or `grad_x` may be None.
    """
    D: tl.constexpr = SHAPE.hidden_size
    NUM_GROUPS: tl.constexpr = SHAPE.num_streams // CFG.group_size
    IS_FP16: tl.constexpr = x.dtype.element_ty == tl.float16  # TF32 has the same precision
    DGRAD_PRECISION: tl.constexpr = "tf32" if IS_FP16 and SHAPE.precision == "tf32x3" else SHAPE.precision
    first_stream = tl.program_id(0) % NUM_GROUPS * CFG.group_size
    cols = tl.program_id(0) // NUM_GROUPS * CFG.block_d + tl.arange(0, CFG.block_d)
    split, offs_n = tl.program_id(1), tl.program_id(2) * SHAPE.block_n + tl.arange(0, SHAPE.block_n)
    fn_tiles: tl.tuple = ()
    grad_fn: tl.tuple = ()
    for s in tl.static_range(CFG.group_size):
        fn_tiles += (_to_dgrad_dtype(load_fn(fn, offs_n, (first_stream + s) * D + cols, cols < D, SHAPE), x),)
        grad_fn += (tl.zeros((CFG.block_d, SHAPE.block_n), tl.float32),)

    num_m_tiles = tl.cdiv(num_tokens, CFG.block_m)
    for step in tl.range(split, num_m_tiles, tl.num_programs(1), num_stages=CFG.num_stages):
        # In reverse order, since the last tokens are still in L2.
        offs_m = block_indices(num_m_tiles - 1 - step, CFG.block_m)[:, None]
        mask_m = offs_m < num_tokens
        mask, offsets = mask_m & (cols < D)[None, :], offs_m * SHAPE.K + cols[None, :]
        grad_proj_tile = load_grad_proj(grad_proj, offs_m, mask_m, offs_n, SHAPE)
        if grad_x is not None:
            grad_collapsed_tile = tl.load(grad_collapsed + offs_m * D + cols[None, :], mask=mask, other=0.0)
            norm_coef = tl.load(norm_coefs + offs_m, mask=mask_m, other=0.0)
            if residual_comb is not None:
                residual_tiles: tl.tuple = ()
                for j in tl.static_range(SHAPE.num_streams):
                    residual_tiles += (tl.load(grad_residual + offsets + j * D, mask=mask, other=0.0),)
        next_grad_fn: tl.tuple = ()
        for s in tl.static_range(CFG.group_size):
            i = first_stream + s
            x_tile = tl.load(x + offsets + i * D, mask=mask, other=0.0)
            if partials is not None:
                rhs = grad_proj_tile.to(tl.bfloat16) if fn.dtype.element_ty == tl.bfloat16 else grad_proj_tile
                next_grad_fn += (dot_fp32(grad_fn[s], tl.trans(x_tile), rhs, SHAPE.precision),)
            if grad_x is not None:
                acc = dot(_to_dgrad_dtype(grad_proj_tile, x), fn_tiles[s], None, DGRAD_PRECISION)
                if SHAPE.block_n < SHAPE.N:
                    for start in range(SHAPE.block_n, SHAPE.N, SHAPE.block_n):
                        a = _to_dgrad_dtype(
                            load_grad_proj(grad_proj, offs_m, mask_m, start + offs_n, SHAPE), x
                        )
                        b = _to_dgrad_dtype(load_fn(fn, start + offs_n, i * D + cols, cols < D, SHAPE), x)
                        acc = dot(a, b, acc, DGRAD_PRECISION)
                pre = tl.load(stats + offs_m * SHAPE.stats_size + SHAPE.N + i, mask=mask_m, other=0.0)
                acc += pre * grad_collapsed_tile
                acc -= norm_coef * x_tile
                if residual_comb is not None:
                    for j in tl.static_range(SHAPE.num_streams):
                        comb_ptrs = residual_comb + (offs_m * SHAPE.num_streams + i) * SHAPE.num_streams + j
                        acc += tl.load(comb_ptrs, mask=mask_m, other=0.0).to(tl.float32) * residual_tiles[j]
                elif grad_residual is not None:
                    acc += tl.load(grad_residual + offsets + i * D, mask=mask, other=0.0)
                tl.store(grad_x + offsets + i * D, acc, mask=mask)
        if partials is not None:
            grad_fn = next_grad_fn

    if partials is not None:
        partials += (split.to(tl.int64) * SHAPE.N + offs_n[None, :]) * SHAPE.K + cols[:, None]
        for s in tl.static_range(CFG.group_size):
            fn_mask = (cols < D)[:, None] & (offs_n < SHAPE.N)[None, :]
            tl.store(partials + (first_stream + s) * D, grad_fn[s], mask=fn_mask)


@triton.jit
def _to_dgrad_dtype(operand: Block, x: Pointer) -> Block:
    """Cast an operand of `grad_proj @ fn`. Float16 streams use float32: grad_proj can leave their range."""
    return operand.to(tl.bfloat16 if x.dtype.element_ty == tl.bfloat16 else tl.float32)
