"""out[m] = Σ_i comb[i, m]·x[i] + post[m]·y

One pass each way, in float32 until the stores. With n streams of width C, a token moves (2n + 1)·C
elements forward. Backward it moves (2n + 2)·C, and n·C more if the streams' gradient is written here.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import (
    Tiling,
    add_product,
    columns_from,
    load_each,
    load_stacked,
    load_weights,
    store_stacked,
    store_weights,
    token_tile,
    weighted_sum,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer
from fusewright.runtime.layout import grads_or_empty
from fusewright.runtime.op import Function


@triton.jit
def mhc_post_kernel(
    x: Pointer, y: Pointer, post: Pointer, comb: Pointer, out: Pointer, TILE: Constants
) -> None:
    N: tl.constexpr = TILE.streams
    t, c = token_tile(tl.program_id(0), TILE)
    place, inside = t * N * TILE.width + c, c < TILE.width
    kept = load_each(x + place, inside, TILE)
    total = tl.load(y + t * TILE.width + c, mask=inside, other=0.0) * load_weights(post + t * N, TILE)
    for i in tl.static_range(N):
        total += load_weights(comb + (t * N + i) * N, TILE) * kept[i]
    store_stacked(out + place, inside, total, TILE)


@triton.jit
def mhc_post_backward_kernel(
    grad: Pointer, x: Pointer, y: Pointer, post: Pointer, comb: Pointer, grad_x: Pointer, grad_y: Pointer,
    grad_post: Pointer, grad_comb: Pointer, TILE: Constants,
) -> None:  # fmt: skip
    """A block takes a whole token, since two of the gradients are sums over columns. `grad_x` may be None."""
    N: tl.constexpr = TILE.streams
    t, m = tl.program_id(0).to(tl.int64), tl.arange(0, TILE.padded)
    weights = load_weights(post + t * N, TILE)
    for_post = tl.zeros((TILE.padded,), tl.float32)
    for_comb = tl.zeros((TILE.padded, TILE.padded), tl.float32)
    for start in range(0, TILE.width, TILE.columns):
        c = columns_from(start, TILE)
        place, inside = t * N * TILE.width + c, c < TILE.width
        kept, upstream = load_stacked(x + place, inside, TILE), load_stacked(grad + place, inside, TILE)
        branch = tl.load(y + t * TILE.width + c, mask=inside, other=0.0)
        for_comb = add_product(for_comb, kept, tl.trans(upstream), TILE.precision)
        for_post += tl.sum(upstream.to(tl.float32) * branch, 1)
        tl.store(grad_y + t * TILE.width + c, weighted_sum(weights, upstream), mask=inside)
        if grad_x is not None:
            for i in tl.range(N, loop_unroll_factor=N if N <= 4 else 1):
                share = weighted_sum(load_weights(comb + (t * N + i) * N, TILE), upstream)
                tl.store(grad_x + place + i * TILE.width, share, mask=inside)
    store_weights(grad_post + t * N, for_post, TILE)
    exists = (m < N)[:, None] & (m < N)[None, :]
    tl.store(grad_comb + (t * N + m[:, None]) * N + m[None, :], for_comb, mask=exists)


def plan(x: Tensor, *_: Tensor) -> Function:
    tiling = Tiling(x, 4)
    launch = tiling.launch(mhc_post_kernel, tiling.blocks)
    new_out = allocator(x.shape, x.dtype, x.device)

    def run(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        out = new_out()
        launch(x.contiguous(), y.contiguous(), post.contiguous(), comb.contiguous(), out)
        return out

    return run


def plan_backward(grad: Tensor, x: Tensor, y: Tensor, post: Tensor, comb: Tensor, for_x: bool) -> Function:
    tiling = Tiling(x, 1)
    launch = tiling.launch(mhc_post_backward_kernel, tiling.tokens, num_stages=2)
    new_x, *new_others = (allocator(arg.shape, arg.dtype, arg.device) for arg in (x, y, post, comb))

    def run(*args: Tensor) -> tuple[Tensor, ...]:
        found = (new_x() if for_x else None, *[new() for new in new_others])
        launch(*[arg.contiguous() for arg in args[:5]], *found)
        return grads_or_empty(found, args[1:5])

    return run
