"""From the streams to each token's mixing weights, and to the branch's input, in three launches.

    project    x @ fn.T and Σ x², in one read of the streams, split along them to fill the GPU
    weigh      adds up the splits; the norm, the sigmoids and Sinkhorn
    collapse   Σ_i pre[i]·x[i], last token first, since the streams' end is still in the L2 cache

With n streams of width C a token moves (2n + 1)·C elements, less what the cache saves. Everything has
float32 accuracy until `collapsed` is stored.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import (
    Tiling,
    add_product,
    load_each,
    token_tile,
)
from fusewright.ops.mhc_pre.products import Sizes, load_fn
from fusewright.ops.sinkhorn.kernels import balance, launch_on_squares, square_axes
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of

MAX_SPLITS = 32


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    resident: int  # blocks to launch for each multiprocessor


def projection_tile(x: Tensor, fn: Tensor, target: Target) -> Tile:
    if not target.has_large_smem:
        return Tile(64, 32 if fn.itemsize == 4 else 64, 4, 2, 2)
    if fn.itemsize == 2:
        return Tile(64, 128, 4, 3, 2)
    if len(fn) > 32:
        return Tile(64, 64, 4, 3, 2)
    return Tile(128, 64, 4, 4, 2) if x.dtype == torch.bfloat16 else Tile(128, 32, 4, 3, 2)


@triton.jit(do_not_specialize=["tokens", "splits"])
def mhc_project_kernel(
    x: Pointer, fn: Pointer, sums: Pointer, tokens: Scalar, splits: Scalar, S: Constants, TILE: Constants
) -> None:
    """`sums[split, token]` gets a share of the products, and after them of the squares."""
    split, t = tl.program_id(0) % splits, block_indices(tl.program_id(0) // splits, TILE.tokens)
    j = tl.program_id(1) * S.chunk + tl.arange(0, S.chunk)
    live = t < tokens
    products, squares = tl.zeros((TILE.tokens, S.chunk), tl.float32), tl.zeros((TILE.tokens,), tl.float32)
    for block in range(split, tl.cdiv(S.length, TILE.columns), splits):
        k = tl.arange(0, TILE.columns) + block * TILE.columns
        inside = k < S.length
        values = tl.load(
            x + t[:, None] * S.length + k[None, :], mask=live[:, None] & inside[None, :], other=0.0
        )
        products = add_product(products, values, tl.trans(load_fn(fn, j, k, inside, S)), S.precision)
        wide = values.to(tl.float32)
        squares += tl.sum(wide * wide, 1)
    sums += (split.to(tl.int64) * tokens + t) * (S.mixes + 1)
    tl.store(sums[:, None] + j[None, :], products, mask=live[:, None] & (j < S.mixes)[None, :])
    tl.store(sums + S.mixes, squares, mask=live & (tl.program_id(1) == 0))


@triton.jit(do_not_specialize=["tokens", "splits", "iters"])
def mhc_weigh_kernel(
    sums: Pointer, scale: Pointer, base: Pointer, post: Pointer, comb: Pointer, record: Pointer,
    tokens: Scalar, splits: Scalar, iters: Scalar, eps: Scalar, norm_eps: Scalar, S: Constants, M: Constants,
) -> None:  # fmt: skip
    t, i, j = square_axes(M)
    columns, inside = parts(t, i, j, tokens, M)
    sums, record = sums + t * (S.mixes + 1), record + t * S.record
    step = tokens.to(tl.int64) * (S.mixes + 1)
    inverse_rms = 1 / tl.sqrt_rn(_add_splits(sums + S.mixes, t < tokens, splits, step) / S.length + norm_eps)
    logits: tl.tuple = ()
    for part in tl.static_range(3):
        z = _add_splits(sums + columns[part], inside[part], splits, step) * inverse_rms
        tl.store(record + columns[part], z, mask=inside[part])
        logits += (logits_of(z, scale + part, base + columns[part], inside[part]),)
    tl.store(record + S.mixes + j, tl.sigmoid(logits[0]) + eps, mask=inside[0])
    tl.store(record + S.mixes + M.n, inverse_rms, mask=t < tokens)
    tl.store(post + t * M.n + j, 2 * tl.sigmoid(logits[1]), mask=inside[1])
    tl.store(comb + (t * M.n + i) * M.n + j, balance(logits[2], iters, eps, M), mask=inside[2])


@triton.jit
def parts(t: Block, i: Block, j: Block, tokens: Scalar, M: Constants) -> tl.tuple:
    """Which columns of z belong to pre, post and comb, and a mask for each."""
    row = (t < tokens) & (j < M.n)
    return (j, j + M.n, (2 + i) * M.n + j), (row, row, row & (i < M.n))


@triton.jit
def logits_of(z: Block, scale: Pointer, base: Pointer, inside: Block) -> Block:
    offset = tl.load(tl.broadcast_to(base, z.shape), mask=inside, other=0.0)
    return tl.where(inside, z * tl.load(scale) + offset, 0.0)


@triton.jit
def _add_splits(first: Pointer, inside: Block, splits: Scalar, step: Scalar) -> Block:
    total = tl.zeros(first.shape, tl.float32)
    for start in range(0, splits, 8):
        for k in tl.static_range(8):  # so that the loads overlap
            total += tl.load(first + (start + k) * step, mask=inside & (start + k < splits), other=0.0)
    return total


@triton.jit
def mhc_collapse_kernel(x: Pointer, record: Pointer, out: Pointer, S: Constants, TILE: Constants) -> None:
    t, c = token_tile(tl.num_programs(0) - 1 - tl.program_id(0), TILE)
    streams, total = load_each(x + t * S.length + c, c < S.width, TILE), tl.zeros(c.shape, tl.float32)
    for i in tl.static_range(TILE.streams):
        total += tl.load(record + t * S.record + S.mixes + i) * streams[i].to(tl.float32)
    tl.store(out + t * S.width + c, total, mask=c < S.width)


def plan(x: Tensor, fn: Tensor, _: Tensor, __: Tensor, iters: int, eps: float, norm_eps: float) -> Function:
    device, leading, sizes, target = x.device, x.shape[:-2], Sizes.of(x), target_of(x.device)
    tokens, n, tile = math.prod(leading), sizes.streams, projection_tile(x, fn, target)
    token_blocks, chunks = cdiv(tokens, tile.tokens), cdiv(sizes.mixes, sizes.chunk)
    wanted = tile.resident * target.num_sms // max(token_blocks * chunks, 1)
    splits = clamp(wanted, 1, min(MAX_SPLITS, cdiv(sizes.length, 2 * tile.columns)))
    project = Launch(
        mhc_project_kernel,
        (token_blocks * splits, chunks),
        device,
        tokens=tokens,
        splits=splits,
        S=sizes,
        TILE=tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    weigh = launch_on_squares(
        mhc_weigh_kernel, x, iters, eps, splits=splits, norm_eps=float(norm_eps), S=sizes
    )
    tiling = Tiling(x, 4)
    collapse = tiling.launch(mhc_collapse_kernel, tiling.blocks, S=sizes)
    new_sums = allocator((splits, tokens, sizes.mixes + 1), torch.float32, device)
    new_post, new_comb, new_record = (
        allocator((*leading, *shape), torch.float32, device) for shape in ((n,), (n, n), (sizes.record,))
    )
    new_collapsed = allocator((*leading, sizes.width), x.dtype, device)

    def run(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *_: object) -> tuple[Tensor, ...]:
        x, sums = x.contiguous(), new_sums()
        project(x, fn.contiguous(), sums)
        post, comb, collapsed, record = new_post(), new_comb(), new_collapsed(), new_record()
        weigh(sums, scale.contiguous(), base.contiguous(), post, comb, record)
        collapse(x, record, collapsed)
        return post, comb, collapsed, record

    return run
