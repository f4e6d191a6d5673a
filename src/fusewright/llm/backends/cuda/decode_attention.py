"""Attention for one new token per row: head norms, RoPE, the KV cache write, split-KV attention and any gate.

A program serves all query heads of one KV head, so the cache is read once. Its tiles are dealt round-robin
to `num_splits` programs, as many as fill the GPU. The grid is fixed, and programs with no tile prefetch some
of the MLP's weights into L2. The first tile is loaded before the PDL wait. The new token joins from
registers, so no program reads what another has just written to the cache.

A large batch fills the GPU without splits, and pipelines its loads instead. It takes splits only while it
has a long row, and only that row's programs then work.

A second, tiny launch merges the splits. Leaving that to the last program to finish measured no faster on an
H100 at 256 positions, and 7% slower for the whole step at 8,300.

Tiles are aligned, so each lies in one page, whose address is in the row table. q and k are rounded once,
after RoPE, and the softmax weights to the cache's dtype for their matmul. Scores are in base 2, and
partial results stay float32.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.llm.backends.cuda.heads import norm_values, query_growth
from fusewright.llm.backends.cuda.row_table import PAGES, POSITION, as_pointer
from fusewright.llm.backends.paged_kv import PagedKV
from fusewright.llm.models.spec import AttentionSpec
from fusewright.ops.common.prefetch import prefetch_weight
from fusewright.ops.rope.kernels import rotate_half_indices
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    dot,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import clamp, mma_size, next_power_of_2
from fusewright.runtime.target import Target

EMPTY_MAX = tl.constexpr(-1e30)  # the running maximum before any key; -inf would give inf - inf
_LOG2_E = tl.constexpr(math.log2(math.e))

MAX_SMALL_BATCH = 16  # rows that are bound by latency, and take every split that fills the GPU
LONG_SPLITS = 16  # of a batch that has a long row
LONG_ROW = 640  # positions per split from which that is quicker
MIN_PREFETCH_PROGRAMS = tl.constexpr(32)  # fewer idle ones leave the others' shares undone


class Config(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_d: int  # `head_dim`, padded
    group: int  # query heads per KV head
    block_g: int  # `group`, padded
    block_n: int  # positions in a tile
    min_split: int  # positions that are worth a split of their own
    max_splits: int
    page_size: int
    num_groups: int  # of layers, in the page table
    num_warps: int
    num_stages: int
    use_pdl: bool


def config(spec: AttentionSpec, rows: int, kv: PagedKV, target: Target, has_long_row: bool = False) -> Config:
    block_d, group = mma_size(spec.head_dim), spec.num_heads // spec.num_kv_heads
    # A small batch does best when a split is one large tile, all of it loaded before the wait. An SM has room
    # for only one such CTA, and those of wide heads would crowd out the projections around them.
    is_small, has_large_tiles = rows <= MAX_SMALL_BATCH, target.shared_memory > 2**17
    if is_small:
        num_programs = rows * spec.num_kv_heads * split_count(rows, spec.num_kv_heads, target, has_long_row)
        num_warps = 8 if num_programs <= target.num_sms and has_large_tiles and block_d <= 128 else 4
    else:  # with several waves of CTAs, small ones hide each other's latency
        num_warps = (
            8 if rows * spec.num_kv_heads <= target.num_sms and has_large_tiles else max(block_d // 128, 2)
        )
    block_n = min(16 if kv.dtype.itemsize == 4 else num_warps * 16 * 128 // max(block_d, 128), kv.page_size)
    return Config(
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_dim,
        block_d,
        group,
        block_g=mma_size(group),
        block_n=block_n,
        min_split=block_n if is_small else 4 * kv.page_size,
        max_splits=next_power_of_2(
            split_count(min(rows, 2) if is_small else rows, spec.num_kv_heads, target, True)
        ),
        page_size=kv.page_size,
        num_groups=len(kv.windows),
        num_warps=num_warps,
        num_stages=3 if not is_small and target.has_large_smem else 1,
        use_pdl=target.supports_pdl,
    )


def split_count(rows: int, num_kv_heads: int, target: Target, has_long_row: bool) -> int:
    to_fill = clamp(target.num_sms // (rows * num_kv_heads), 1, 128) if rows <= MAX_SMALL_BATCH else 1
    return max(to_fill, LONG_SPLITS) if has_long_row and rows > 1 else to_fill


def long_row_length(rows: int, num_kv_heads: int, target: Target) -> int | None:
    """The length past which a row makes its batch take more splits, if any does."""
    usual = split_count(rows, num_kv_heads, target, False)
    return LONG_ROW * usual if split_count(rows, num_kv_heads, target, True) > usual else None


@triton.jit(do_not_specialize=["row_stride", "page_group", "layer_offset", "window"])
def decode_attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, q_norm: Pointer, k_norm: Pointer, sinks: Pointer, cos_sin: Pointer,
    table: Pointer, out: Pointer, partial_lse: Pointer, w_gate: Pointer, w_up: Pointer, row_stride: Scalar,
    page_group: Scalar, layer_offset: Scalar, window: Scalar, scale: Scalar, C: Constants,
    HEADS: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """`out` has a result for each split. With one split it is final, and `partial_lse` is None."""
    pdl_launch_dependents(C.use_pdl)
    if C.min_split == C.block_n:
        split, num_splits, kv_head, row = (
            tl.program_id(0),
            tl.num_programs(0),
            tl.program_id(1),
            tl.program_id(2),
        )
    else:  # the later splits, which are mostly idle, are scheduled last
        split, num_splits, kv_head, row = (
            tl.program_id(2),
            tl.num_programs(2),
            tl.program_id(0),
            tl.program_id(1),
        )
    table += row.to(tl.int64) * row_stride
    position = tl.load(table + POSITION).to(tl.int32)
    first, active_splits = split_range(position, window, num_splits, C)
    if split >= active_splits:
        prefetch_mlp(w_gate, w_up, active_splits, PREFETCH)
        return
    if position < 0:  # a vacant row
        pdl_wait(C.use_pdl)
        return

    pages = table + PAGES + page_group
    head_offset = (layer_offset + kv_head * C.head_dim) * C.page_size
    start = first // C.block_n * C.block_n + split * C.block_n
    new_slot = key_pointer(k, pages, head_offset, position, C) + position % C.page_size * C.head_dim
    first_k, first_v = load_kv(k, pages, head_offset, start, position, C)
    # The new key and value are loaded for every query, in its layout, so that no thread needs another's.
    g = tl.arange(0, C.block_g)[:, None]
    d = tl.arange(0, C.block_d)[None, :].broadcast_to(C.block_g, C.block_d)
    q_weight, k_weight = load_norm_weight(q_norm, d, C, HEADS), load_norm_weight(k_norm, d, C, HEADS)
    sink = load_sinks(sinks, kv_head, split == 0, C)
    scale *= query_growth(position, HEADS)

    pdl_wait(C.use_pdl)
    kv_offset, mask_d = (row * C.num_kv_heads + kv_head) * C.head_dim, d < C.head_dim
    heads = row * C.num_heads + kv_head * C.group + g
    cos = tl.load(cos_sin + 2 * row * HEADS.rotary_dim + d, mask=d < HEADS.rotary_dim, other=1.0)
    sin = tl.load(cos_sin + (2 * row + 1) * HEADS.rotary_dim + d, mask=d < HEADS.rotary_dim, other=0.0)
    q_pair = load_pair(q + heads * HEADS.q_stride, d, mask_d & (g < C.group), HEADS)
    k_pair = load_pair(k + kv_offset, d, mask_d, HEADS)
    new_v = norm_values(tl.load(v + kv_offset + d, mask=mask_d, other=0.0), C.head_dim, HEADS)
    queries = norm_rope(q_pair, q_weight, cos, sin, d, q_norm is not None, C, HEADS)
    new_k = norm_rope(k_pair, k_weight, cos, sin, d, k_norm is not None, C, HEADS)

    # The first split caches the new token, and starts its softmax from it. The others start empty.
    is_first = split == 0
    is_cached = mask_d & is_first & (g == 0)
    tl.store(new_slot + d, new_k, mask=is_cached)
    tl.store(new_slot + C.num_kv_heads * C.page_size * C.head_dim + d, new_v, mask=is_cached)
    score = tl.sum(queries.to(tl.float32) * new_k.to(tl.float32), 1) * scale
    row_sum = tl.zeros_like(score) + is_first.to(tl.float32)
    state = (tl.where(is_first, score, EMPTY_MAX), row_sum, row_sum[:, None] * new_v.to(tl.float32))
    n = start + tl.arange(0, C.block_n)[None, :]
    state = online_softmax_update(state, queries, first_k, first_v, (n >= first) & (n < position), scale)
    for tile in range(start + active_splits * C.block_n, position, active_splits * C.block_n):
        k_tile, v_tile = load_kv(k, pages, head_offset, tile, position, C)
        visible = tile + tl.arange(0, C.block_n)[None, :] < position
        state = online_softmax_update(state, queries, k_tile, v_tile, visible, scale)

    row_max, row_sum, acc = add_sink(state, sink)
    slot, mask = heads * num_splits + split, mask_d & (g < C.group)
    acc /= row_sum[:, None]
    if partial_lse is None:
        acc *= output_gate(q, heads, d, mask, C, HEADS)
    tl.store(out + slot * C.head_dim + d, acc, mask=mask)
    if partial_lse is not None:
        tl.store(partial_lse + slot, (row_max + tl.log2(row_sum))[:, None], mask=g < C.group)


@triton.jit(do_not_specialize=["row_stride", "window", "num_splits"])
def merge_splits_kernel(
    table: Pointer, q: Pointer, partial_out: Pointer, partial_lse: Pointer, out: Pointer, row_stride: Scalar,
    window: Scalar, num_splits: Scalar, BLOCK_D: tl.constexpr, C: Constants, HEADS: Constants,
) -> None:  # fmt: skip
    """Average the splits' outputs, each weighted by the exponential of its logsumexp."""
    pdl_launch_dependents(C.use_pdl)
    row = tl.program_id(2)
    head = row * C.num_heads + tl.program_id(1)
    d = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(table + row.to(tl.int64) * row_stride + POSITION).to(tl.int32)
    _, active_splits = split_range(position, window, num_splits, C)
    split = tl.arange(0, C.max_splits)[:, None]
    slot, active = head * num_splits + split, split < active_splits
    pdl_wait(C.use_pdl)
    lse = tl.load(partial_lse + slot, mask=active, other=float("-inf"))
    parts = tl.load(partial_out + slot * C.head_dim + d, mask=active & (d < C.head_dim), other=0.0)
    gate = output_gate(q, head, d, d < C.head_dim, C, HEADS)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(weights * parts, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + head * C.head_dim + d, merged * gate, mask=d < C.head_dim)


@triton.jit
def online_softmax_update(
    state: tl.tuple, q: Block, k: Block, v: Block, visible: Block, scale: Scalar
) -> tl.tuple:
    """Fold one tile into `(row_max, row_sum, acc)`."""
    row_max, row_sum, acc = state
    scores = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    scores = scores * scale if visible is None else tl.where(visible, scores * scale, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    alpha, p = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
    return new_max, row_sum * alpha + tl.sum(p, 1), dot(p.to(v.dtype), v, acc * alpha[:, None])


@triton.jit
def load_sinks(sinks: Pointer, kv_head: Scalar, is_due: Scalar, C: Constants) -> tl.tuple:
    """For `add_sink`, those of a tile's query heads. Only one split may count them."""
    if sinks is None:
        return ()
    else:
        heads = kv_head * C.group + tl.arange(0, C.block_g) % C.group
        return (tl.load(sinks + heads, mask=is_due, other=float("-inf")),)


@triton.jit
def add_sink(state: tl.tuple, sink: tl.tuple) -> tl.tuple:
    """A sink, if there is one, is a score that joins the softmax and has no value."""
    if len(sink) > 0:
        row_max, row_sum, acc = state
        score = sink[0].to(tl.float32) * _LOG2_E
        new_max = tl.maximum(row_max, score)
        alpha = tl.exp2(row_max - new_max)
        state = new_max, row_sum * alpha + tl.exp2(score - new_max), acc * alpha[:, None]
    return state


@triton.jit
def prefetch_mlp(w_gate: Pointer, w_up: Pointer, active_splits: Scalar, PREFETCH: Constants) -> None:
    """The share of an idle split of a small batch, if every row has as many."""
    num_heads = tl.num_programs(1) * tl.num_programs(2)
    head = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    pid = (tl.program_id(0) - active_splits) * num_heads + head
    num_programs = tl.maximum((tl.num_programs(0) - active_splits) * num_heads, MIN_PREFETCH_PROGRAMS)
    prefetch_weight(w_gate, pid, num_programs, PREFETCH)
    prefetch_weight(w_up, pid, num_programs, PREFETCH)


@triton.jit
def split_range(position: Scalar, window: Scalar, num_splits: Scalar, C: Constants) -> tl.tuple:
    """The first position in the window, and the number of splits that have work."""
    first = tl.maximum(position + 1 - window, 0)
    length = tl.where(first < position, position - first // C.block_n * C.block_n, 0)
    return first, tl.minimum(tl.maximum(tl.cdiv(length, C.min_split), 1), num_splits)


@triton.jit
def key_pointer(
    like: Pointer, pages: Pointer, head_offset: Scalar, position: Scalar, C: Constants
) -> Pointer:
    """To one head's keys in the page that holds `position`."""
    address = tl.load(pages + position // C.page_size * C.num_groups)
    return as_pointer(address, like.dtype.element_ty) + head_offset


@triton.jit
def load_kv(
    like: Pointer, pages: Pointer, head_offset: Scalar, tile: Scalar, end: Scalar, C: Constants
) -> tl.tuple:
    """Positions from `end` on were never written, so they are not read."""
    n, d = tl.arange(0, C.block_n)[:, None], tl.arange(0, C.block_d)[None, :]
    first_slot = tl.cast(tile, tl.int32) % C.page_size
    keys = key_pointer(like, pages, head_offset, tile, C) + (first_slot + n) * C.head_dim + d
    values, mask = keys + C.num_kv_heads * C.page_size * C.head_dim, (tile + n < end) & (d < C.head_dim)
    return tl.load(keys, mask=mask, other=0.0), tl.load(values, mask=mask, other=0.0)


@triton.jit
def load_pair(head: Pointer, d: Block, mask: Block, HEADS: Constants) -> tl.tuple:
    """Each channel of a head, and the channel that RoPE pairs it with."""
    other, _ = rotate_half_indices(d, HEADS.rotary_dim)
    return tl.load(head + d, mask=mask, other=0.0), tl.load(head + other, mask=mask, other=0.0)


@triton.jit
def load_norm_weight(weight: Pointer, d: Block, C: Constants, HEADS: Constants) -> tl.tuple:
    if weight is None:
        return 1.0, 1.0
    else:
        own, other = load_pair(weight, d, d < C.head_dim, HEADS)
        return norm_scale(own, HEADS.norm_offset), norm_scale(other, HEADS.norm_offset)


@triton.jit
def norm_rope(
    pair: tl.tuple, weights: tl.tuple, cos: Block, sin: Block, d: Block, NORM: tl.constexpr, C: Constants,
    HEADS: Constants,
) -> Block:  # fmt: skip
    x, partner = pair[0].to(tl.float32), pair[1].to(tl.float32)
    _, sign = rotate_half_indices(d, HEADS.rotary_dim)
    rotated = x * weights[0] * cos + sign * partner * weights[1] * sin
    if NORM:
        rotated *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / C.head_dim + HEADS.eps)
    return rotated.to(pair[0].dtype)


@triton.jit
def output_gate(q: Pointer, heads: Block, d: Block, mask: Block, C: Constants, HEADS: Constants) -> Block:
    if HEADS.q_stride == C.head_dim:
        return 1.0
    else:
        return tl.sigmoid(tl.load(q + heads * HEADS.q_stride + C.head_dim + d, mask=mask).to(tl.float32))
