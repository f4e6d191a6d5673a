"""The projection and the collapse in one read of four 16-bit streams, on Hopper.

`fn` is too large for one SM, so a group of programs shares a tile of tokens. Each keeps `BLOCK_D` columns of
every stream's part of `fn` in registers. It holds the same columns of the tile there too, while the group
exchanges its partial sums, and then collapses them.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.exchange import poll, receive, send, with_mailbox
from fusewright.ops.common.mma import sum_warps
from fusewright.ops.mhc_pre.projection import ProblemShape, takes_single_pass, to_float32
from fusewright.runtime.allocation import allocator
from fusewright.runtime.descriptors import tma_descriptor
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import INTERPRETED, Launch
from fusewright.runtime.layout import aligned, cdiv, clamp
from fusewright.runtime.target import target_of

_INTERPRETED = tl.constexpr(INTERPRETED)

BLOCK_M, BLOCK_D, NUM_WARPS = tl.constexpr(16), tl.constexpr(512), tl.constexpr(8)
SLICE = tl.constexpr(BLOCK_D.value // 2)  # a warp's columns, of one stream
SLOTS = tl.constexpr(8)  # of a token and sender: one sector, with pre's four sums and four times the squares'
LANES = tl.constexpr(4)  # threads that share the senders of one sum

MIN_BYTES = 256 << 20  # of the streams; with fewer, loading `fn` takes too large a share


@triton.jit(do_not_specialize=["num_tokens"])
def mhc_project_collapse_kernel(
    x: Pointer, fn: Pointer, scale: Pointer, base: Pointer, out: Pointer, partials: Pointer, mailbox: Pointer,
    num_tokens: Scalar, eps: Scalar, norm_eps: Scalar, SHAPE: Constants,
) -> None:  # fmt: skip
    """`x` is a descriptor of `[streams, tokens, hidden_size]`. `partials` is as from `mhc_project_kernel`."""
    first_col, num_groups = tl.program_id(0) * BLOCK_D, tl.num_programs(1)
    cols, fn_tiles = first_col + tl.arange(0, BLOCK_D), _load_fn(fn, first_col, SHAPE)
    pre_scale = tl.load(scale).to(tl.float32)
    pre_base = tl.load(base + tl.arange(0, 4 * BLOCK_M) % 4).to(tl.float32)[:, None]

    # In reverse order: the last tokens are still in L2, and `mhc_post` will start with the first.
    first_tile = tl.cdiv(num_tokens, BLOCK_M) - 1 - tl.program_id(1)
    x_tile = x.load([0, first_tile * BLOCK_M, first_col])
    _project(x_tile, fn_tiles, partials, mailbox, first_tile, num_tokens, SHAPE)
    for done in tl.range(0, first_tile + 1, num_groups, num_stages=3):
        tile = first_tile - done
        next_tile = tile - num_groups  # below 0 after the last
        next_x_tile = x.load([0, next_tile * BLOCK_M, first_col])
        _project(next_x_tile, fn_tiles, partials, mailbox, next_tile, num_tokens, SHAPE)

        proj, sum_sq = _receive_sums(mailbox, tile, SHAPE)
        pre = tl.sigmoid(proj * tl.rsqrt(sum_sq / SHAPE.K + norm_eps) * pre_scale + pre_base) + eps
        # The maximum of equal values. Without it Triton computes the sigmoids again in every thread.
        pre = tl.max(tl.broadcast_to(pre, (4 * BLOCK_M, LANES)), 1).reshape(BLOCK_M, 4).trans()
        collapsed = tl.sum(pre[:, :, None] * to_float32(x_tile), 0)
        offs_m = block_indices(tile, BLOCK_M)[:, None]
        tl.store(out + offs_m * SHAPE.hidden_size + cols[None, :], collapsed, mask=offs_m < num_tokens)
        x_tile = next_x_tile


@triton.jit
def _load_fn(fn: Pointer, first_col: Scalar, SHAPE: Constants) -> tl.tuple:
    """Tiles of `[warp, 8 rows, that warp's slice]`.

    A product with the identity leaves them in the MMA's registers. Triton would keep them in shared memory.
    """
    warps, rows = tl.arange(0, NUM_WARPS)[:, None, None], tl.arange(0, 16)[None, :, None]
    offs_k = warps // 2 * SHAPE.hidden_size + warps % 2 * SLICE + first_col
    offs_k += tl.arange(0, SLICE)[None, None, :]
    eye = tl.broadcast_to(tl.arange(0, 8)[None, :, None] == rows.permute(0, 2, 1), (NUM_WARPS, 8, 16))
    tiles: tl.tuple = ()
    for first_row in tl.static_range(0, SHAPE.N, 8):
        tile = tl.load(fn + (rows + first_row) * SHAPE.K + offs_k, mask=rows < 8, other=0.0)
        tiles += (dot(eye.to(tl.float32).to(tile.dtype), tile, None).to(tile.dtype),)
    return tiles


@triton.jit
def _by_warp(x_tile: Block, USE: tl.constexpr) -> Block:
    """`[warp, tokens, that warp's slice]`.

    Triton 3.8 copies a reshaped tile through shared memory for each use but the first. An empty instruction
    that differs by `USE` makes each of them a first.
    """
    if not _INTERPRETED:
        x_tile = tl.inline_asm_elementwise(" " * USE, "=r,0", [x_tile], x_tile.dtype, True, 2)
    x_tile = x_tile.reshape(4, BLOCK_M, 2, SLICE).permute(0, 2, 1, 3)
    return x_tile.reshape(NUM_WARPS, BLOCK_M, SLICE)


@triton.jit
def _project(
    x_tile: Block, fn_tiles: tl.tuple, partials: Pointer, mailbox: Pointer, tile: Scalar, num_tokens: Scalar,
    SHAPE: Constants,
) -> None:  # fmt: skip
    """Each warp multiplies a slice of one stream. The squares are the diagonal of one more MMA."""
    sums: tl.tuple = ()
    for i in tl.static_range(len(fn_tiles)):
        sums += (dot(_by_warp(x_tile, i), fn_tiles[i].permute(0, 2, 1), None),)
    squares = dot(_by_warp(x_tile, 3), _by_warp(x_tile, 4).permute(0, 2, 1), None)
    rows = tl.arange(0, BLOCK_M)
    squares = tl.where((rows[:, None] == rows[None, :])[None], squares, 0.0)
    sum_sq = tl.broadcast_to(tl.sum(squares, 2, keep_dims=True), sums[0].shape)
    joined = tl.join(tl.join(sums[0], sums[1]), tl.join(sums[2], sum_sq)).permute(0, 1, 4, 3, 2)
    result = sum_warps(joined.reshape(NUM_WARPS, BLOCK_M, 32))
    offs_m, offs_n = block_indices(tile, BLOCK_M)[:, None], tl.arange(0, 32)[None, :]
    slots = _slots(mailbox, tile, tl.program_id(0), rows[:, None], SHAPE) + offs_n % SLOTS
    slots = tl.multiple_of(slots, (4, 4))  # not vectorised, so that both stores take one layout
    send(slots, result, (tile >= 0) & ((offs_n < 4) | (offs_n >= 28)))
    partials += (tl.program_id(0).to(tl.int64) * num_tokens + offs_m) * (SHAPE.N + 1) + offs_n
    tl.store(partials, result, mask=(offs_m >= 0) & (offs_m < num_tokens) & (offs_n <= SHAPE.N))


@triton.jit
def _slots(mailbox: Pointer, tile: Scalar, senders: Block, rows: Block, SHAPE: Constants) -> Pointer:
    return mailbox + ((tile.to(tl.int64) * (SHAPE.hidden_size // BLOCK_D) + senders) * BLOCK_M + rows) * SLOTS


@triton.jit
def _receive_sums(mailbox: Pointer, tile: Scalar, SHAPE: Constants) -> tl.tuple:
    """The projection for pre and the sum of squares, as `[token and stream, 1]`."""
    SENDERS: tl.constexpr = SHAPE.hidden_size // BLOCK_D
    index, lanes = tl.arange(0, 4 * BLOCK_M)[:, None], tl.arange(0, LANES)[None, :]
    slots: tl.tuple = ()
    for first in tl.static_range(0, max(SENDERS, 2 * LANES), LANES):  # Triton would recompute a lone pair
        row = _slots(mailbox, tile, tl.minimum(lanes + first, SENDERS - 1), index // 4, SHAPE)
        slots += (row + index % 4, row + 4)
    values = receive(slots, poll(slots))
    proj, sum_sq = tl.zeros_like(values[0]), tl.zeros_like(values[0])
    for i in tl.static_range(0, len(slots), 2):
        is_sender = lanes + i // 2 * LANES < SENDERS
        proj += tl.where(is_sender, values[i], 0.0)
        sum_sq += tl.where(is_sender, values[i + 1], 0.0)
    return tl.sum(proj, 1, keep_dims=True), tl.sum(sum_sq, 1, keep_dims=True)


def is_profitable(x: Tensor, fn: Tensor) -> bool:
    return takes_single_pass(x, fn) and (INTERPRETED or x.nbytes >= MIN_BYTES)


def plan(x: Tensor, num_tokens: int, eps: float, norm_eps: float) -> tuple[int, Callable[..., Tensor]]:
    """The number of splits, and a function from `(x, fn, scale, base, collapsed)` to their partial sums."""
    shape, block_m = ProblemShape.of(x), BLOCK_M.value
    split_k, num_tiles = shape.hidden_size // BLOCK_D.value, cdiv(num_tokens, block_m)
    streams = tma_descriptor(
        (4, num_tokens, shape.hidden_size), (shape.hidden_size, shape.K, 1), (4, block_m, BLOCK_D.value)
    )
    grid = split_k, clamp(target_of(x.device).num_sms // split_k, 1, num_tiles)
    kernel = Launch(
        mhc_project_collapse_kernel, grid, x.device, {0: streams}, num_tokens=num_tokens, eps=float(eps),
        norm_eps=float(norm_eps), SHAPE=shape, num_warps=NUM_WARPS.value,
    )  # fmt: skip
    launch = with_mailbox(kernel, (num_tiles, split_k, block_m, SLOTS.value), x.device)
    new_partials = allocator((split_k, num_tokens, shape.N + 1), torch.float32, x.device)

    def run(x: Tensor, *others: Tensor) -> Tensor:
        launch(aligned(x), *others, partials := new_partials())
        return partials

    return split_k, run
