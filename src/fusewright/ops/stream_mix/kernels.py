"""out[m] = Σ_i h_res[i, m]·x[i] + Σ_i (h_pre @ h_post)[i, m]·transformed[i]

Each program computes `h_pre @ h_post` while its loads are in flight, so each input is read once and the
output written once. The backward kernel is also one pass, and its programs accumulate partial sums of the
matrices' gradients. The arithmetic is in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.streams import (
    Tiling,
    dot_fp32,
    load_stream_rows,
    load_tile,
    load_weights,
    store_tile,
    weighted_sum,
)
from fusewright.ops.common.sums import split_reducer
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.layout import clamp, grads_or_empty
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

BACKWARD_CTAS_PER_SM = 12  # of one warp each


@triton.jit(do_not_specialize=["num_tokens"])
def stream_mix_kernel(
    x: Pointer, transformed: Pointer, h_res: Pointer, h_pre: Pointer, h_post: Pointer, out: Pointer,
    num_tokens: Scalar, CFG: Constants,
) -> None:  # fmt: skip
    pre, post = _load_matrix(h_pre, CFG), _load_matrix(h_post, CFG)
    offsets, mask = _tile_offsets(tl.program_id(0), num_tokens, CFG)
    x_rows = load_stream_rows(x + offsets, mask, CFG)
    transformed_rows = load_stream_rows(transformed + offsets, mask, CFG)
    pre_post = _small_matmul(pre, post)
    acc = tl.zeros((CFG.padded_streams, CFG.block_d), tl.float32)
    for i in tl.static_range(CFG.num_streams):
        acc += load_weights(h_res + i * CFG.num_streams, CFG) * x_rows[i]
        acc += _select_row(pre_post, i) * transformed_rows[i]
    store_tile(out + offsets, mask, acc, CFG)


@triton.jit(do_not_specialize=["num_tokens", "num_tiles"])
def stream_mix_backward_kernel(
    grad: Pointer, x: Pointer, transformed: Pointer, h_res: Pointer, h_pre: Pointer, h_post: Pointer,
    grad_x: Pointer, grad_transformed: Pointer, partials: Pointer, num_tokens: Scalar, num_tiles: Scalar,
    CFG: Constants,
) -> None:  # fmt: skip
    """Any of the three outputs may be None. A program's row of `partials` holds h_res, h_pre and h_post."""
    N: tl.constexpr = CFG.num_streams
    pre, post = _load_matrix(h_pre, CFG), _load_matrix(h_post, CFG)
    pre_post = _small_matmul(pre, post)
    grad_res, grad_pre_post = tl.zeros_like(pre_post), tl.zeros_like(pre_post)
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        offsets, mask = _tile_offsets(tile, num_tokens, CFG)
        grad_tile = load_tile(grad + offsets, mask, CFG)
        if partials is not None:
            x_tile = load_tile(x + offsets, mask, CFG)
            transformed_tile = load_tile(transformed + offsets, mask, CFG)
            grad_res = dot_fp32(grad_res, x_tile, tl.trans(grad_tile), CFG.precision)
            grad_pre_post = dot_fp32(grad_pre_post, transformed_tile, tl.trans(grad_tile), CFG.precision)
        for i in tl.range(N, loop_unroll_factor=N if N <= 4 else 1):
            if grad_x is not None:
                grad_row = weighted_sum(load_weights(h_res + i * N, CFG), grad_tile)
                tl.store(grad_x + offsets + i * CFG.hidden_size, grad_row, mask=mask)
            if grad_transformed is not None:
                grad_row = weighted_sum(_select_row(pre_post, i), grad_tile)
                tl.store(grad_transformed + offsets + i * CFG.hidden_size, grad_row, mask=mask)

    if partials is not None:
        matrix_offsets, matrix_mask = _matrix_offsets(CFG)
        partials += tl.program_id(0) * 3 * N * N + matrix_offsets
        tl.store(partials, grad_res, mask=matrix_mask)
        tl.store(partials + N * N, _small_matmul(grad_pre_post, tl.trans(post)), mask=matrix_mask)
        tl.store(partials + 2 * N * N, _small_matmul(tl.trans(pre), grad_pre_post), mask=matrix_mask)


@triton.jit
def _tile_offsets(tile: Scalar, num_tokens: Scalar, CFG: Constants) -> tl.tuple:
    """All tokens share the weights, so tiles cover the flattened (token, column) axis and may span tokens."""
    flat = block_indices(tile, CFG.block_d)
    tokens = flat // CFG.hidden_size
    offsets = tl.max_contiguous(flat + tokens * ((CFG.num_streams - 1) * CFG.hidden_size), CFG.vec_size)
    return offsets[None, :], (tokens < num_tokens)[None, :]


@triton.jit
def _matrix_offsets(CFG: Constants) -> tl.tuple:
    i, j = tl.arange(0, CFG.padded_streams)[:, None], tl.arange(0, CFG.padded_streams)[None, :]
    return i * CFG.num_streams + j, (i < CFG.num_streams) & (j < CFG.num_streams)


@triton.jit
def _load_matrix(matrix: Pointer, CFG: Constants) -> Block:
    offsets, mask = _matrix_offsets(CFG)
    return tl.load(matrix + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _small_matmul(a: Block, b: Block) -> Block:
    """`a @ b`, reduced over axis 0 because Triton would rewrite the usual form into a TF32 dot."""
    return tl.sum(tl.trans(a)[:, :, None] * b[:, None, :], 0)


@triton.jit
def _select_row(matrix: Block, i: Scalar) -> Block:
    """Row `i`, as a column with one weight per stream."""
    return tl.sum(tl.where(tl.arange(0, matrix.shape[0])[:, None] == i, matrix, 0.0), 0)[:, None]


def plan(x: Tensor, *_: Tensor) -> Function:
    tiling = Tiling(x, max_warps=1, across_tokens=True)
    launch = tiling.launch(stream_mix_kernel, tiling.num_tiles, num_tokens=tiling.num_tokens)
    new_out = allocator(x.shape, x.dtype, x.device)

    def run(*args: Tensor) -> Tensor:
        out = new_out()
        launch(*[arg.contiguous() for arg in args], out)
        return out

    return run


def plan_backward(
    grad: Tensor, x: Tensor, transformed: Tensor, h_res: Tensor, h_pre: Tensor, h_post: Tensor,
    needs_grad_x: bool, needs_grad_transformed: bool, needs_grad_matrices: bool,
) -> Function:  # fmt: skip
    tiling = Tiling(x, max_warps=1, across_tokens=True)
    num_programs = clamp(tiling.num_tiles, 1, BACKWARD_CTAS_PER_SM * target_of(x.device).num_sms)
    launch = tiling.launch(
        stream_mix_backward_kernel, num_programs, num_tokens=tiling.num_tokens, num_tiles=tiling.num_tiles
    )
    new_grad_x, new_grad_transformed = (allocator(x.shape, t.dtype, x.device) for t in (x, transformed))
    new_partials, reduce = split_reducer(
        num_programs, [(h.shape, h.dtype) for h in (h_res, h_pre, h_post)], x.device
    )

    def run(
        grad: Tensor, x: Tensor, transformed: Tensor, h_res: Tensor, h_pre: Tensor, h_post: Tensor, *_: bool
    ) -> tuple[Tensor, ...]:
        inputs = x, transformed, h_res, h_pre, h_post
        grad_x = new_grad_x() if needs_grad_x else None
        grad_transformed = new_grad_transformed() if needs_grad_transformed else None
        partials = new_partials() if needs_grad_matrices else None
        launch(grad.contiguous(), *[t.contiguous() for t in inputs], grad_x, grad_transformed, partials)
        grad_matrices = (None,) * 3 if partials is None else reduce(partials)
        return grads_or_empty((grad_x, grad_transformed, *grad_matrices), inputs)

    return run
