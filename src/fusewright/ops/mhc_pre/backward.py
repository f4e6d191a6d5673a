"""The gradients of `mhc_pre`, from the streams and each token's short record.

    collapse   dpre[i] = x[i] · dcollapsed
    weigh      back through Sinkhorn and the sigmoids, to `slopes` = dz / rms, and to `pull`, which is the
               norm's share: (slopes · z) / (rms · n·C)
    streams    dx = carried + pre ⊗ dcollapsed + slopes @ fn − pull·x,   dfn = slopes.T @ x

With n streams of width C a token moves (4n + 2)·C elements, and dx is written once. Sums over tokens are
float32 and use no atomics. `slopes @ fn` is no more exact than the streams' dtype needs.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import Tiling, add_product, columns_from, load_stacked, store_weights
from fusewright.ops.common.sums import adder
from fusewright.ops.mhc_pre.kernels import logits_of, parts
from fusewright.ops.mhc_pre.products import Sizes, load_fn
from fusewright.ops.sinkhorn.kernels import balance_backward, launch_on_squares, square_axes
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, grads_or_empty
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of


class Tile(NamedTuple):
    tokens: int
    group: int  # streams; it divides their number
    columns: int
    warps: int
    stages: int
    resident: int  # blocks to launch for each multiprocessor


def streams_tile(x: Tensor, fn: Tensor, target: Target) -> Tile:
    n = x.shape[-2]
    if not target.has_large_smem or n > 4:
        return Tile(32, 2 if n == 2 else 1, 64, 4, 1, 2)
    return Tile(16, n, 64, 4, 3 if x.itemsize == 2 else 2, 2)


@triton.jit
def mhc_collapse_backward_kernel(
    x: Pointer, grad_collapsed: Pointer, grad_pre: Pointer, TILE: Constants
) -> None:
    t, total = tl.program_id(0).to(tl.int64), tl.zeros((TILE.padded, TILE.columns), tl.float32)
    for start in range(0, TILE.width, TILE.columns):
        c = columns_from(start, TILE)
        stacked = load_stacked(x + t * TILE.streams * TILE.width + c, c < TILE.width, TILE)
        upstream = tl.load(grad_collapsed + t * TILE.width + c, mask=c < TILE.width, other=0.0)
        total += stacked.to(tl.float32) * upstream
    store_weights(grad_pre + t * TILE.streams, tl.sum(total, 1), TILE)


@triton.jit(do_not_specialize=["tokens", "iters"])
def mhc_weigh_backward_kernel(
    grad_pre: Pointer, grad_post: Pointer, grad_comb: Pointer, scale: Pointer, base: Pointer, record: Pointer,
    slopes: Pointer, pulls: Pointer, sums: Pointer, tokens: Scalar, iters: Scalar, eps: Scalar,
    S: Constants, M: Constants,
) -> None:  # fmt: skip
    """A row of `sums` is one block's share of the gradients of `scale` and `base`."""
    t, i, j = square_axes(M)
    columns, inside = parts(t, i, j, tokens, M)
    upstream = (
        tl.load(grad_pre + t * M.n + j, mask=inside[0], other=0.0),
        tl.load(grad_post + t * M.n + j, mask=inside[1], other=0.0) * 2,
        tl.load(grad_comb + (t * M.n + i) * M.n + j, mask=inside[2], other=0.0),
    )
    record, sums = record + t * S.record, sums + tl.program_id(0).to(tl.int64) * (3 + S.mixes)
    inverse_rms = tl.load(record + S.mixes + M.n, mask=t < tokens, other=0.0)
    pull = tl.zeros_like(inverse_rms)
    for part in tl.static_range(3):
        z = tl.load(record + columns[part], mask=inside[part], other=0.0)
        logits = logits_of(z, scale + part, base + columns[part], inside[part])
        if part < 2:
            grad, stored = upstream[part] * tl.sigmoid(logits) * tl.sigmoid(-logits), j < M.n
        else:
            grad, stored = balance_backward(upstream[part], logits, iters, eps, M), (i < M.n) & (j < M.n)
        tl.store(sums + part, tl.sum(grad * z))
        tl.store(sums + 3 + columns[part], tl.sum(grad, 0, keep_dims=True), mask=stored)
        grad *= tl.load(scale + part) * inverse_rms
        tl.store(slopes + t * S.mixes + columns[part], grad, mask=inside[part])
        pull += tl.sum(tl.sum(grad * z, 2, keep_dims=True), 1, keep_dims=True)
    tl.store(pulls + t, pull * inverse_rms / S.length, mask=t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def mhc_streams_backward_kernel(
    x: Pointer, fn: Pointer, record: Pointer, slopes: Pointer, pulls: Pointer, grad_collapsed: Pointer,
    carried: Pointer, mixer: Pointer, grad_x: Pointer, sums: Pointer, tokens: Scalar,
    S: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """A block keeps some columns of a group of streams, and walks through its split of the tokens.

    `sums[split]` gets a share of dfn. Either that or `grad_x` may be None.
    """
    GROUPS: tl.constexpr = S.streams // TILE.group
    HALF: tl.constexpr = x.dtype.element_ty == tl.float16  # which TF32 matches in precision
    ROUGH: tl.constexpr = "tf32" if HALF and S.precision == "tf32x3" else S.precision
    first = tl.program_id(0) % GROUPS * TILE.group
    c = tl.program_id(0) // GROUPS * TILE.columns + tl.arange(0, TILE.columns)
    split, j = tl.program_id(1), tl.program_id(2) * S.chunk + tl.arange(0, S.chunk)
    matrices: tl.tuple = ()
    totals: tl.tuple = ()
    for s in tl.static_range(TILE.group):
        matrices += (_rough(load_fn(fn, j, (first + s) * S.width + c, c < S.width, S), x),)
        totals += (tl.zeros((TILE.columns, S.chunk), tl.float32),)

    blocks = tl.cdiv(tokens, TILE.tokens)
    for block in tl.range(split, blocks, tl.num_programs(1), num_stages=TILE.stages):
        t = block_indices(blocks - 1 - block, TILE.tokens)[:, None]  # the last ones are still in the L2 cache
        live = t < tokens
        inside, place = live & (c < S.width)[None, :], t * S.length + c[None, :]
        slope = _load_slopes(slopes, t, live, j, S)
        if grad_x is not None:
            upstream = tl.load(grad_collapsed + t * S.width + c[None, :], mask=inside, other=0.0)
            pull = tl.load(pulls + t, mask=live, other=0.0)
            if mixer is not None:
                later: tl.tuple = ()
                for m in tl.static_range(S.streams):
                    later += (tl.load(carried + place + m * S.width, mask=inside, other=0.0),)
        updated: tl.tuple = ()
        for s in tl.static_range(TILE.group):
            i = first + s
            values = tl.load(x + place + i * S.width, mask=inside, other=0.0)
            if sums is not None:
                exact = slope.to(tl.bfloat16) if fn.dtype.element_ty == tl.bfloat16 else slope
                updated += (add_product(totals[s], tl.trans(values), exact, S.precision),)
            if grad_x is not None:
                result = dot(_rough(slope, x), matrices[s], None, ROUGH)
                if S.mixes > S.chunk:
                    for start in range(S.chunk, S.mixes, S.chunk):
                        more = _rough(_load_slopes(slopes, t, live, start + j, S), x)
                        matrix = _rough(load_fn(fn, start + j, i * S.width + c, c < S.width, S), x)
                        result = dot(more, matrix, result, ROUGH)
                result += tl.load(record + t * S.record + S.mixes + i, mask=live, other=0.0) * upstream
                result -= pull * values
                if mixer is not None:
                    for m in tl.static_range(S.streams):
                        weight = tl.load(mixer + (t * S.streams + i) * S.streams + m, mask=live, other=0.0)
                        result += weight.to(tl.float32) * later[m]
                elif carried is not None:
                    result += tl.load(carried + place + i * S.width, mask=inside, other=0.0)
                tl.store(grad_x + place + i * S.width, result, mask=inside)
        if sums is not None:
            totals = updated

    if sums is not None:
        sums += (split.to(tl.int64) * S.mixes + j[None, :]) * S.length + c[:, None]
        for s in tl.static_range(TILE.group):
            stored = (c < S.width)[:, None] & (j < S.mixes)[None, :]
            tl.store(sums + (first + s) * S.width, totals[s], mask=stored)


@triton.jit
def _load_slopes(slopes: Pointer, t: Block, live: Block, j: Block, S: Constants) -> Block:
    return tl.load(slopes + t * S.mixes + j[None, :], mask=live & (j < S.mixes)[None, :], other=0.0)


@triton.jit
def _rough(factor: Block, x: Pointer) -> Block:
    """A factor of `slopes @ fn`. It is not lowered for float16 streams, whose range the slopes can leave."""
    return factor.to(tl.bfloat16 if x.dtype.element_ty == tl.bfloat16 else tl.float32)


def plan(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *rest: Any) -> Function:
    iters, eps, for_x, for_fn = rest[-4:]
    device, sizes, target, tokens = x.device, Sizes.of(x), target_of(x.device), math.prod(x.shape[:-2])
    tiling = Tiling(x, 4)
    collapse = tiling.launch(mhc_collapse_backward_kernel, tokens)
    weigh = launch_on_squares(mhc_weigh_backward_kernel, x, iters, eps, S=sizes)
    new_small_sums, add_small = adder(weigh.grid[0], [(p.shape, p.dtype) for p in (scale, base)], device)

    tile, chunks = streams_tile(x, fn, target), cdiv(sizes.mixes, sizes.chunk)
    blocks = sizes.streams // tile.group * cdiv(sizes.width, tile.columns)
    splits = clamp(tile.resident * target.num_sms // blocks, 1, max(cdiv(tokens, tile.tokens), 1))
    options = {"tokens": tokens, "S": sizes, "TILE": tile, "num_warps": tile.warps, "num_stages": tile.stages}
    # When fn has several chunks of rows, dx sums over them and dfn has blocks for each: two launches.
    passes = [(for_x, for_fn)] if chunks == 1 else [(for_x, False), (False, for_fn)]
    launches = [
        (Launch(mhc_streams_backward_kernel, (blocks, splits, chunks if b else 1), device, **options), a, b)
        for a, b in passes
        if a or b
    ]
    new_sums, add_up = adder(splits, [(fn.shape, fn.dtype)], device)
    new_grad_x = allocator(x.shape, x.dtype, device)
    new_scratch = [
        allocator((tokens, size), torch.float32, device) for size in (sizes.streams, sizes.mixes, 1)
    ]

    def run(*args: Any) -> tuple[Tensor, ...]:
        x, fn, scale, base, record, grad_post, grad_comb, grad_collapsed, carried, mixer = (
            None if arg is None else arg.contiguous() for arg in args[:10]
        )
        (grad_pre, slopes, pulls), small_sums = [new() for new in new_scratch], new_small_sums()
        collapse(x, grad_collapsed, grad_pre)
        weigh(grad_pre, grad_post, grad_comb, scale, base, record, slopes, pulls, small_sums)
        grad_x, sums = new_grad_x() if for_x else None, new_sums() if for_fn else None
        for launch, with_x, with_fn in launches:
            results = grad_x if with_x else None, sums if with_fn else None
            launch(x, fn, record, slopes, pulls, grad_collapsed, carried, mixer, *results)
        return grads_or_empty(
            (grad_x, None if sums is None else add_up(sums)[0], *add_small(small_sums)), args[:4]
        )

    return run
