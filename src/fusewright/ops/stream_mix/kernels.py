"""out[m] = Σ_i res[i, m]·x[i] + Σ_i (pre @ post)[i, m]·transformed[i]

Each block multiplies `pre` and `post` for itself while its streams are on their way, so each input is
read once and the output written once. The backward pass is one more such pass, whose blocks also sum
their share of the matrices' gradients. Float32 until the stores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import (
    Tiling,
    add_product,
    load_each,
    load_stacked,
    load_weights,
    store_stacked,
    weighted_sum,
)
from fusewright.ops.common.sums import adder
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.layout import clamp, grads_or_empty
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

RESIDENT = 12  # warps of the backward pass for each multiprocessor


@triton.jit(do_not_specialize=["tokens"])
def stream_mix_kernel(
    x: Pointer, transformed: Pointer, res: Pointer, pre: Pointer, post: Pointer, out: Pointer, tokens: Scalar,
    TILE: Constants,
) -> None:  # fmt: skip
    pre, post = _load_matrix(pre, TILE), _load_matrix(post, TILE)
    place, inside = _tile(tl.program_id(0), tokens, TILE)
    kept, added = load_each(x + place, inside, TILE), load_each(transformed + place, inside, TILE)
    product = _multiply(pre, post)
    total = tl.zeros((TILE.padded, TILE.columns), tl.float32)
    for i in tl.static_range(TILE.streams):
        total += load_weights(res + i * TILE.streams, TILE) * kept[i]
        total += _row(product, i) * added[i]
    store_stacked(out + place, inside, total, TILE)


@triton.jit(do_not_specialize=["tokens", "tiles"])
def stream_mix_backward_kernel(
    grad: Pointer, x: Pointer, transformed: Pointer, res: Pointer, pre: Pointer, post: Pointer,
    grad_x: Pointer, grad_transformed: Pointer, sums: Pointer, tokens: Scalar, tiles: Scalar, TILE: Constants,
) -> None:  # fmt: skip
    """Any of the three results may be None. A row of `sums` is one block's share for res, pre and post."""
    N: tl.constexpr = TILE.streams
    pre, post = _load_matrix(pre, TILE), _load_matrix(post, TILE)
    product = _multiply(pre, post)
    for_res, for_product = tl.zeros_like(product), tl.zeros_like(product)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place, inside = _tile(tile, tokens, TILE)
        upstream = load_stacked(grad + place, inside, TILE)
        if sums is not None:
            kept, added = (
                load_stacked(x + place, inside, TILE),
                load_stacked(transformed + place, inside, TILE),
            )
            for_res = add_product(for_res, kept, tl.trans(upstream), TILE.precision)
            for_product = add_product(for_product, added, tl.trans(upstream), TILE.precision)
        for i in tl.range(N, loop_unroll_factor=N if N <= 4 else 1):
            if grad_x is not None:
                share = weighted_sum(load_weights(res + i * N, TILE), upstream)
                tl.store(grad_x + place + i * TILE.width, share, mask=inside)
            if grad_transformed is not None:
                share = weighted_sum(_row(product, i), upstream)
                tl.store(grad_transformed + place + i * TILE.width, share, mask=inside)

    if sums is not None:
        square, exists = _square(TILE)
        sums += tl.program_id(0) * 3 * N * N + square
        tl.store(sums, for_res, mask=exists)
        tl.store(sums + N * N, _multiply(for_product, tl.trans(post)), mask=exists)
        tl.store(sums + 2 * N * N, _multiply(tl.trans(pre), for_product), mask=exists)


@triton.jit
def _tile(tile: Scalar, tokens: Scalar, TILE: Constants) -> tl.tuple:
    """Every token has the same weights, so a tile runs on from one token's columns into the next's."""
    position = block_indices(tile, TILE.columns)
    t = position // TILE.width
    place = tl.max_contiguous(position + t * ((TILE.streams - 1) * TILE.width), TILE.run)
    return place[None, :], (t < tokens)[None, :]


@triton.jit
def _square(TILE: Constants) -> tl.tuple:
    i, m = tl.arange(0, TILE.padded)[:, None], tl.arange(0, TILE.padded)[None, :]
    return i * TILE.streams + m, (i < TILE.streams) & (m < TILE.streams)


@triton.jit
def _load_matrix(matrix: Pointer, TILE: Constants) -> Block:
    square, exists = _square(TILE)
    return tl.load(matrix + square, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def _multiply(a: Block, b: Block) -> Block:
    """`a @ b`, summed over the first axis: Triton would make the usual form a TF32 product."""
    return tl.sum(tl.trans(a)[:, :, None] * b[:, None, :], 0)


@triton.jit
def _row(matrix: Block, i: Scalar) -> Block:
    """Row `i`, as a weight for each stream."""
    return tl.sum(tl.where(tl.arange(0, matrix.shape[0])[:, None] == i, matrix, 0.0), 0)[:, None]


def plan(x: Tensor, *_: Tensor) -> Function:
    tiling = Tiling(x, 1, across_tokens=True)
    launch = tiling.launch(stream_mix_kernel, tiling.blocks, tokens=tiling.tokens)
    new_out = allocator(x.shape, x.dtype, x.device)

    def run(*args: Tensor) -> Tensor:
        out = new_out()
        launch(*[arg.contiguous() for arg in args], out)
        return out

    return run


def plan_backward(grad: Tensor, x: Tensor, _: Tensor, *rest: Any) -> Function:
    matrices, (for_x, for_transformed, for_matrices) = rest[:3], rest[3:]
    tiling = Tiling(x, 1, across_tokens=True)
    blocks = clamp(tiling.blocks, 1, RESIDENT * target_of(x.device).num_sms)
    launch = tiling.launch(stream_mix_backward_kernel, blocks, tokens=tiling.tokens, tiles=tiling.blocks)
    new_grad = allocator(x.shape, x.dtype, x.device)
    new_sums, add_up = adder(blocks, [(matrix.shape, matrix.dtype) for matrix in matrices], x.device)

    def run(*args: Any) -> tuple[Tensor, ...]:
        grad_x, grad_transformed = (new_grad() if need else None for need in (for_x, for_transformed))
        sums = new_sums() if for_matrices else None
        launch(*[arg.contiguous() for arg in args[:6]], grad_x, grad_transformed, sums)
        return grads_or_empty(
            (grad_x, grad_transformed, *((None,) * 3 if sums is None else add_up(sums))), args[1:6]
        )

    return run
