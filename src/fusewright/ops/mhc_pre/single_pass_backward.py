"""`grad_pre` and the streams' gradients in one read of four bfloat16 streams from DRAM, on Hopper.

As in `mhc_streams_backward_kernel`, a program owns `BLOCK_D` columns and a group of programs shares a tile of
tokens. But the group also computes `grad_pre` for a later tile, each program for a run of one token's
columns, and exchanges the sums. When that tile's turn comes, its `x` and `grad_collapsed` are still in L2.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.exchange import poll, receive, send, with_mailbox
from fusewright.ops.mhc_pre.projection import ProblemShape, load_fn, load_grad_proj, to_float32
from fusewright.runtime.descriptors import tma_descriptor
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import target_of

BLOCK_M, BLOCK_D = tl.constexpr(16), tl.constexpr(64)
RUN = tl.constexpr(BLOCK_M.value * BLOCK_D.value)  # columns of one token for a program's part of grad_pre
BOX = tl.constexpr(256)  # TMA's longest side, so a run is loaded as four rows
STEPS_AHEAD = tl.constexpr(2)  # 1 is 2% slower on an H100


@triton.jit(do_not_specialize=["num_tokens"])
def mhc_single_pass_backward_kernel(
    x: Pointer, grad_collapsed: Pointer, grad_residual: Pointer, x_runs: Pointer, collapsed_runs: Pointer,
    residual_comb: Pointer, fn: Pointer, stats: Pointer, grad_proj: Pointer, norm_coefs: Pointer,
    norm_slopes: Pointer, grad_x: Pointer, grad_pre: Pointer, partials: Pointer, mailbox: Pointer,
    num_tokens: Scalar, SHAPE: Constants, PADDED_RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """The first five arguments are TMA descriptors. `x_runs` and `collapsed_runs` tile the first two by runs.

    `grad_proj` holds slopes for `grad_pre` in its first columns, and `norm_coefs` lacks their share.
    """
    D: tl.constexpr = SHAPE.hidden_size
    first_col, group, num_groups = tl.program_id(0) * BLOCK_D, tl.program_id(1), tl.num_programs(1)
    cols, offs_n, streams = first_col + tl.arange(0, BLOCK_D), tl.arange(0, 32), tl.arange(0, 4)[None, :]
    fn_tiles: tl.tuple = ()
    grad_fn: tl.tuple = ()
    for i in tl.static_range(4):
        fn_tiles += (load_fn(fn, offs_n, cols + i * D, cols < D, SHAPE),)
        grad_fn += (tl.zeros((32, BLOCK_D), tl.float32),)

    # In reverse order, since the last tokens are still in L2.
    first_tile = tl.cdiv(num_tokens, BLOCK_M) - 1 - group
    for step in tl.static_range(STEPS_AHEAD):
        _send_grad_pre(x_runs, collapsed_runs, mailbox, first_tile - num_groups * step, num_tokens, SHAPE)
    for done in tl.range(0, first_tile + 1, num_groups, num_stages=3):
        tile = first_tile - done
        offs_m = block_indices(tile, BLOCK_M)[:, None]
        mask_m = offs_m < num_tokens
        runs = tl.arange(0, PADDED_RUNS)[None, None, :]
        tokens = tl.minimum(offs_m, num_tokens - 1)[:, :, None]
        slots = _slots(mailbox, tokens, tl.minimum(runs, D // RUN - 1), streams[:, :, None], SHAPE)
        seen = poll((slots,))
        _send_grad_pre(x_runs, collapsed_runs, mailbox, tile - num_groups * STEPS_AHEAD, num_tokens, SHAPE)

        x_tiles = _load_streams(x, tile, first_col, SHAPE)
        grad_collapsed_tile = to_float32(grad_collapsed.load([tile * BLOCK_M, first_col]))
        residual_tiles = _load_streams(grad_residual, tile, first_col, SHAPE)
        token_stats = stats + offs_m * SHAPE.stats_size
        pre = _columns(tl.load(token_stats + SHAPE.N + streams, mask=mask_m, other=0.0))
        mixed: tl.tuple = ()
        for i in tl.static_range(4):
            acc = pre[i][:, None] * grad_collapsed_tile
            if residual_comb is None:
                acc += to_float32(residual_tiles[i])
            else:
                comb_ptrs = residual_comb + (offs_m * 4 + i) * 4 + streams
                comb = _columns(tl.load(comb_ptrs, mask=mask_m, other=0.0).to(tl.float32))
                for j in tl.static_range(4):
                    acc += comb[j][:, None] * to_float32(residual_tiles[j])
            mixed += (acc,)

        grad_proj_tile = load_grad_proj(grad_proj, offs_m, mask_m, offs_n, SHAPE)
        norm_coef = tl.load(norm_coefs + offs_m, mask=mask_m, other=0.0)
        grad_pre_tile = tl.sum(tl.where(runs < D // RUN, receive((slots,), seen)[0], 0.0), 2)
        tl.store(grad_pre + offs_m * 4 + streams, grad_pre_tile, mask=mask_m & (first_col == 0))
        slopes = tl.load(norm_slopes + offs_m * 4 + streams, mask=mask_m, other=0.0)
        norm_coef += tl.sum(grad_pre_tile * slopes, 1)[:, None]
        repeated = tl.broadcast_to(grad_pre_tile[:, None, :], (BLOCK_M, 8, 4)).reshape(BLOCK_M, 32)
        grad_proj_tile = (grad_proj_tile * tl.where(offs_n[None, :] < 4, repeated, 1.0)).to(tl.bfloat16)

        next_grad_fn: tl.tuple = ()
        grad_x_tiles: tl.tuple = ()
        for i in tl.static_range(4):
            next_grad_fn += (dot(tl.trans(grad_proj_tile), x_tiles[i], grad_fn[i]),)
            acc = tl.fma(tl.broadcast_to(-norm_coef, mixed[i].shape), to_float32(x_tiles[i]), mixed[i])
            grad_x_tiles += (dot(grad_proj_tile, fn_tiles[i], acc).to(tl.bfloat16),)
        for i in tl.static_range(4):
            tl.store(grad_x + offs_m * SHAPE.K + (cols + i * D)[None, :], grad_x_tiles[i], mask=mask_m)
        grad_fn = next_grad_fn

    partials += (group.to(tl.int64) * SHAPE.N + offs_n[:, None]) * SHAPE.K + cols[None, :]
    for i in tl.static_range(4):
        tl.store(partials + i * D, grad_fn[i], mask=(offs_n < SHAPE.N)[:, None])


@triton.jit
def _send_grad_pre(
    x: Pointer, grad_collapsed: Pointer, mailbox: Pointer, tile: Scalar, num_tokens: Scalar, SHAPE: Constants
) -> None:
    """`tile` is below 0 after the last."""
    RUNS: tl.constexpr = SHAPE.hidden_size // RUN
    token, run = tile * BLOCK_M + tl.program_id(0) // RUNS, tl.program_id(0) % RUNS
    x_run = x.load([token * 4, run * (RUN // BOX), 0])
    grad_run = grad_collapsed.load([token, run * (RUN // BOX), 0])
    sums = tl.sum((to_float32(x_run) * to_float32(grad_run)).reshape(4, RUN), 1)
    slots = _slots(mailbox, token.to(tl.int64), run, tl.arange(0, 4), SHAPE)
    send(slots, sums, (token >= 0) & (token < num_tokens))


@triton.jit
def _slots(mailbox: Pointer, tokens: Block, runs: Block, streams: Block, SHAPE: Constants) -> Pointer:
    return mailbox + (tokens * (SHAPE.hidden_size // RUN) + runs) * 4 + streams


@triton.jit
def _load_streams(descriptor: Pointer, tile: Scalar, first_col: Scalar, SHAPE: Constants) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(4):
        tiles += (descriptor.load([tile * BLOCK_M, first_col + i * SHAPE.hidden_size]),)
    return tiles


@triton.jit
def _columns(tile: Block) -> tl.tuple:
    """The four columns of `tile`. One vector load and this take fewer instructions than four loads."""
    even, odd = tile.reshape(BLOCK_M, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


def plan(x: Tensor, num_tokens: int) -> tuple[int, Callable[..., None]]:
    """The number of partial sums of grad_fn, and the launch, which takes all tensors but the mailbox."""
    shape, block = ProblemShape.of(x), (BLOCK_M.value, BLOCK_D.value)
    group_size, num_runs = shape.hidden_size // BLOCK_D.value, shape.hidden_size // RUN.value
    num_groups = clamp(2 * target_of(x.device).num_sms // group_size, 1, cdiv(num_tokens, BLOCK_M.value))
    streams, branch = (tma_descriptor((num_tokens, w), (w, 1), block) for w in (shape.K, shape.hidden_size))
    box, run = BOX.value, (RUN.value // BOX.value, BOX.value)
    streams_runs, branch_runs = (
        tma_descriptor(
            (num_tokens * n, shape.hidden_size // box, box), (shape.hidden_size, box, 1), (n, *run)
        )
        for n in (4, 1)
    )
    launch = Launch(
        mhc_single_pass_backward_kernel,
        (group_size, num_groups),
        x.device,
        dict(enumerate((streams, branch, streams, streams_runs, branch_runs))),
        num_tokens=num_tokens,
        SHAPE=shape,
        PADDED_RUNS=next_power_of_2(num_runs),
    )
    return num_groups, with_mailbox(launch, (num_tokens, num_runs, 4), x.device)
