"""out[m] = Σ_i comb[i, m]·x[i] + post[m]·y

Forward and backward are one pass each, in float32. With n streams of hidden size C, the forward pass moves
(2n + 1)·C elements per token. The backward pass moves (2n + 2)·C, and n·C more if it writes grad_x itself.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import (
    Tiling,
    column_indices,
    dot_fp32,
    load_stream_rows,
    load_tile,
    load_weights,
    store_tile,
    store_weights,
    tile_coords,
    weighted_sum,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer
from fusewright.runtime.layout import grads_or_empty
from fusewright.runtime.op import Function


@triton.jit
def mhc_post_kernel(
    x: Pointer, y: Pointer, post: Pointer, comb: Pointer, out: Pointer, CFG: Constants
) -> None:
    N: tl.constexpr = CFG.num_streams
    token, cols = tile_coords(tl.program_id(0), CFG)
    offsets, mask = token * N * CFG.hidden_size + cols, cols < CFG.hidden_size
    x_rows = load_stream_rows(x + offsets, mask, CFG)
    y_row = tl.load(y + token * CFG.hidden_size + cols, mask=mask, other=0.0)
    acc = y_row * load_weights(post + token * N, CFG)
    for i in tl.static_range(N):
        acc += load_weights(comb + (token * N + i) * N, CFG) * x_rows[i]
    store_tile(out + offsets, mask, acc, CFG)


@triton.jit
def mhc_post_backward_kernel(
    grad: Pointer, x: Pointer, y: Pointer, post: Pointer, comb: Pointer, grad_x: Pointer, grad_y: Pointer,
    grad_post: Pointer, grad_comb: Pointer, CFG: Constants,
) -> None:  # fmt: skip
    """One program per token, since grad_post and grad_comb reduce over columns. `grad_x` may be None."""
    N: tl.constexpr = CFG.num_streams
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, CFG.padded_streams)
    post_weights = load_weights(post + token * N, CFG)
    acc_post = tl.zeros((CFG.padded_streams,), tl.float32)
    acc_comb = tl.zeros((CFG.padded_streams, CFG.padded_streams), tl.float32)
    for start in range(0, CFG.hidden_size, CFG.block_d):
        cols = column_indices(start, CFG)
        offsets, mask = token * N * CFG.hidden_size + cols, cols < CFG.hidden_size
        x_tile, grad_tile = load_tile(x + offsets, mask, CFG), load_tile(grad + offsets, mask, CFG)
        y_row = tl.load(y + token * CFG.hidden_size + cols, mask=mask, other=0.0)
        acc_comb = dot_fp32(acc_comb, x_tile, tl.trans(grad_tile), CFG.precision)
        acc_post += tl.sum(grad_tile.to(tl.float32) * y_row, 1)
        tl.store(grad_y + token * CFG.hidden_size + cols, weighted_sum(post_weights, grad_tile), mask=mask)
        if grad_x is not None:
            for i in tl.range(N, loop_unroll_factor=N if N <= 4 else 1):
                grad_row = weighted_sum(load_weights(comb + (token * N + i) * N, CFG), grad_tile)
                tl.store(grad_x + offsets + i * CFG.hidden_size, grad_row, mask=mask)
    store_weights(grad_post + token * N, acc_post, CFG)
    comb_mask = (streams < N)[:, None] & (streams < N)[None, :]
    tl.store(grad_comb + (token * N + streams[:, None]) * N + streams[None, :], acc_comb, mask=comb_mask)


def plan(x: Tensor, *_: Tensor) -> Function:
    tiling = Tiling(x, max_warps=4)
    launch = tiling.launch(mhc_post_kernel, tiling.num_tiles)
    new_out = allocator(x.shape, x.dtype, x.device)

    def run(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        out = new_out()
        launch(x.contiguous(), y.contiguous(), post.contiguous(), comb.contiguous(), out)
        return out

    return run


def plan_backward(
    grad: Tensor, x: Tensor, y: Tensor, post: Tensor, comb: Tensor, needs_grad_x: bool
) -> Function:
    tiling = Tiling(x, max_warps=1)
    launch = tiling.launch(mhc_post_backward_kernel, tiling.num_tokens, num_stages=2)
    new_grad_x, new_grad_y, new_grad_post, new_grad_comb = (
        allocator(arg.shape, arg.dtype, arg.device) for arg in (x, y, post, comb)
    )

    def run(
        grad: Tensor, x: Tensor, y: Tensor, post: Tensor, comb: Tensor, needs_grad_x: bool
    ) -> tuple[Tensor, ...]:
        grads = new_grad_x() if needs_grad_x else None, new_grad_y(), new_grad_post(), new_grad_comb()
        launch(
            grad.contiguous(), x.contiguous(), y.contiguous(), post.contiguous(), comb.contiguous(), *grads
        )
        return grads_or_empty(grads, (x, y, post, comb))

    return run
