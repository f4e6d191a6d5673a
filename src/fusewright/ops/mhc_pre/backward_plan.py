"""The launches of `mhc_pre`'s backward pass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fusewright.ops.common.streams import Tiling
from fusewright.ops.common.sums import split_reducer
from fusewright.ops.mhc_pre import single_pass_backward
from fusewright.ops.mhc_pre.backward import (
    mhc_coefficients_backward_kernel,
    mhc_collapse_backward_kernel,
    mhc_streams_backward_kernel,
    streams_config,
)
from fusewright.ops.mhc_pre.projection import ProblemShape, takes_single_pass
from fusewright.ops.sinkhorn.kernels import sinkhorn_launch
from fusewright.runtime.allocation import allocator
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import aligned, cdiv, clamp, grads_or_empty
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


def plan(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, stats: Tensor, grad_post: Tensor, grad_comb: Tensor,
    grad_collapsed: Tensor, grad_residual: Tensor | None, residual_comb: Tensor | None, iters: int,
    eps: float, needs_grad_x: bool, needs_grad_fn: bool,
) -> Function:  # fmt: skip
    if needs_grad_x and needs_grad_fn and grad_residual is not None and takes_single_pass(x, fn):
        return _plan_single_pass(x, fn, scale, base, iters, eps)
    device, shape, target = x.device, ProblemShape.of(x), target_of(x.device)
    num_tokens = math.prod(x.shape[:-2])
    collapse = Tiling(x, max_warps=4).launch(mhc_collapse_backward_kernel, num_tokens)
    launch_coefs, new_affine_partials, reduce_affine = _plan_coefficients(x, scale, base, iters, eps)

    config, num_n_tiles = streams_config(x, fn, target), cdiv(shape.N, shape.block_n)
    num_k_tiles = shape.num_streams // config.group_size * cdiv(shape.hidden_size, config.block_d)
    num_m_tiles = cdiv(num_tokens, config.block_m)
    num_splits = clamp(config.ctas_per_sm * target.num_sms // num_k_tiles, 1, max(num_m_tiles, 1))

    def streams_launch(with_fn: bool) -> Launch:
        grid = (num_k_tiles, num_splits, num_n_tiles if with_fn else 1)
        fixed = {"num_tokens": num_tokens, "SHAPE": shape, "CFG": config}
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        return Launch(mhc_streams_backward_kernel, grid, device, **fixed, **options)

    # With several N tiles, grad_x reduces over them while grad_fn has programs for each: two launches.
    if num_n_tiles == 1:
        passes = [(needs_grad_x, needs_grad_fn)]
    else:
        passes = [(needs_grad_x, False), (False, needs_grad_fn)]
    launches = [(streams_launch(with_fn), with_x, with_fn) for with_x, with_fn in passes if with_x or with_fn]
    new_fn_partials, reduce_fn = split_reducer(num_splits, [(fn.shape, fn.dtype)], device)
    new_grad_x = allocator(x.shape, x.dtype, device)
    new_grad_pre, new_grad_proj, new_norm_coefs = (
        allocator((num_tokens, size), torch.float32, device) for size in (shape.num_streams, shape.N, 1)
    )

    def run(
        x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, stats: Tensor, grad_post: Tensor,
        grad_comb: Tensor, grad_collapsed: Tensor, grad_residual: Tensor | None, residual_comb: Tensor | None,
        *_: object,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        x, fn, scale, base = x.contiguous(), fn.contiguous(), scale.contiguous(), base.contiguous()
        stats, grad_collapsed = stats.contiguous(), grad_collapsed.contiguous()
        grad_post, grad_comb = grad_post.contiguous(), grad_comb.contiguous()
        grad_residual = None if grad_residual is None else grad_residual.contiguous()
        residual_comb = None if residual_comb is None else residual_comb.contiguous()
        grad_pre, grad_proj, norm_coefs = new_grad_pre(), new_grad_proj(), new_norm_coefs()
        affine_partials = new_affine_partials()
        collapse(x, grad_collapsed, grad_pre)
        launch_coefs(
            grad_pre, grad_post, grad_comb, scale, base, stats, grad_proj, norm_coefs, None, affine_partials
        )
        grad_x = new_grad_x() if needs_grad_x else None
        fn_partials = new_fn_partials() if needs_grad_fn else None
        for launch, with_x, with_fn in launches:
            outs = grad_x if with_x else None, fn_partials if with_fn else None
            launch(x, fn, stats, grad_proj, norm_coefs, grad_collapsed, grad_residual, residual_comb, *outs)
        grad_fn = None if fn_partials is None else reduce_fn(fn_partials)[0]
        return grads_or_empty((grad_x, grad_fn, *reduce_affine(affine_partials)), (x, fn, scale, base))

    return run


def _plan_single_pass(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float) -> Function:
    shape, num_tokens = ProblemShape.of(x), math.prod(x.shape[:-2])
    launch_coefs, new_affine_partials, reduce_affine = _plan_coefficients(x, scale, base, iters, eps)
    # The same kernel again, since every call of one `Launch` must have None in the same places.
    launch_pre_coefs, _, _ = _plan_coefficients(x, scale, base, iters, eps)
    num_splits, launch = single_pass_backward.plan(x, num_tokens)
    new_fn_partials, reduce_fn = split_reducer(num_splits, [(fn.shape, fn.dtype)], x.device)
    new_grad_x = allocator(x.shape, x.dtype, x.device)
    new_per_stream, new_grad_proj, new_norm_coefs = (
        allocator((num_tokens, size), torch.float32, x.device) for size in (shape.num_streams, shape.N, 1)
    )

    def run(
        x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, stats: Tensor, grad_post: Tensor,
        grad_comb: Tensor, grad_collapsed: Tensor, grad_residual: Tensor, residual_comb: Tensor | None,
        *_: object,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        x, grad_collapsed, grad_residual = aligned(x), aligned(grad_collapsed), aligned(grad_residual)
        fn, scale, base, stats = fn.contiguous(), scale.contiguous(), base.contiguous(), stats.contiguous()
        residual_comb = None if residual_comb is None else residual_comb.contiguous()
        coefs, affine_partials = (new_grad_proj(), new_norm_coefs(), new_per_stream()), new_affine_partials()
        grad_post, grad_comb = grad_post.contiguous(), grad_comb.contiguous()
        launch_coefs(None, grad_post, grad_comb, scale, base, stats, *coefs, affine_partials)
        grad_x, grad_pre, fn_partials = new_grad_x(), new_per_stream(), new_fn_partials()
        tiled = x, grad_collapsed, grad_residual
        launch(*tiled, x, grad_collapsed, residual_comb, fn, stats, *coefs, grad_x, grad_pre, fn_partials)
        launch_pre_coefs(grad_pre, None, None, scale, base, stats, None, None, None, affine_partials)
        return grad_x, *reduce_fn(fn_partials), *reduce_affine(affine_partials)

    return run


def _plan_coefficients(
    x: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float
) -> tuple[Launch, Callable[[], Tensor], Callable[[Tensor], tuple[Tensor, ...]]]:
    """The launch, and the `split_reducer` of its partial gradients of `scale` and `base`."""
    launch = sinkhorn_launch(mhc_coefficients_backward_kernel, x, iters, eps, SHAPE=ProblemShape.of(x))
    return launch, *split_reducer(launch.grid[0], [(p.shape, p.dtype) for p in (scale, base)], x.device)
