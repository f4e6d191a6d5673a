"""Attention for prefill over the paged KV cache, for any number of sequences in two launches.

The first applies any head norms and RoPE, and writes k and v to their pages. The second is FlashAttention's
forward pass, reading every key from a page. The host cuts the tokens into tiles that are aligned to their
positions, so a tile of queries or keys always lies in one page.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from fusewright.llm.backends.cuda.decode_attention import EMPTY_MAX, add_sink, online_softmax_update
from fusewright.llm.backends.cuda.heads import norm_values, query_growth
from fusewright.llm.backends.cuda.row_table import as_pointer
from fusewright.llm.backends.paged_kv import PagedKV
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import MAX_POSITIONS, AttentionSpec
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, norm_scale
from fusewright.runtime.layout import cdiv, clamp, mma_size, next_power_of_2
from fusewright.runtime.target import Target

# A tile is its first position, that position's row in the batch, its item's start and end, and
# where in the table that item's page addresses begin.
TILE_WORDS = tl.constexpr(5)


class Config(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_d: int  # `head_dim`, padded
    block_half: int  # half of it, padded
    block: int  # positions in a tile
    page_size: int
    num_groups: int  # of layers, in the page table
    has_window: bool


def tile_size(spec: AttentionSpec, kv: PagedKV, target: Target) -> int:
    is_large = target.has_large_smem and kv.dtype.itemsize == 2
    tile_bytes = 32768 if is_large else 16384 if target.shared_memory > 2**16 else 8192
    return clamp(tile_bytes // (mma_size(spec.head_dim) * kv.dtype.itemsize), 16, min(64, kv.page_size))


def launch_options(config: Config, kv: PagedKV, target: Target) -> dict[str, int]:
    """A buffer holds a tile of keys and one of values, beside the tile of queries.

    Triton shares the stages between the load of a page's address and that of its tiles. So it takes five to
    get a third buffer, without which no load overlaps the arithmetic.
    """
    num_tiles = target.shared_memory * 7 // 8 // (config.block * config.block_d * kv.dtype.itemsize)
    num_buffers = clamp((num_tiles - 1) // 2, 1, 3 if target.has_large_smem else 2)
    num_stages = 5 if num_buffers == 3 else num_buffers
    return {"num_warps": 8 if config.block_d > 256 else 4, "num_stages": num_stages}


def config(spec: AttentionSpec, kv: PagedKV, block: int) -> Config:
    sizes = (spec.head_dim, mma_size(spec.head_dim), next_power_of_2(spec.head_dim // 2), block, kv.page_size)
    return Config(spec.num_heads, spec.num_kv_heads, *sizes, len(kv.windows), spec.window < MAX_POSITIONS)


def build_table(
    items: Sequence[WorkItem], kv: PagedKV, block: int, min_tiles: int = 0
) -> tuple[np.ndarray, int]:
    """The tiles, latest first so that long loops start early, and then the pages. Also the tile count."""
    used = sum(cdiv(item.end, block) - item.start // block for item in items)
    num_tiles = max(used, min_tiles)
    empty = (0, 0, 0, 0, num_tiles * TILE_WORDS.value)
    tiles, addresses, row = [empty] * (num_tiles - used), list[int](), 0
    for request, start, count in items:
        pages_at = num_tiles * TILE_WORDS.value + len(addresses)
        for first in range(start // block * block, start + count, block):
            tiles.append((first, row + first - start, start, start + count, pages_at))
        for index in range(cdiv(start + count, kv.page_size)):
            addresses += [
                0 if (page := pages[index]) is None else page.data.data_ptr()
                for pages in request.pages.groups
            ]
        row += count
    return np.concatenate((np.ravel(sorted(tiles, reverse=True)), addresses), dtype=np.int64), num_tiles


@triton.jit
def rope_append_kernel(
    q: Pointer, k: Pointer, v: Pointer, q_norm: Pointer, k_norm: Pointer, cos: Pointer, sin: Pointer,
    table: Pointer, layer_slot: Pointer, q_out: Pointer, k_out: Pointer, C: Constants, HEADS: Constants,
) -> None:  # fmt: skip
    """A program takes one query head or one KV head of one tile. `k_out` gets the rotated keys too."""
    head = tl.program_id(0)
    page_group, layer_offset = _load_slot(layer_slot, C)
    first, rows, is_own, _, pages = _load_tile(table, tl.program_id(1), page_group, C)
    half = tl.arange(0, C.block_half)[None, :]
    channels, mask = _pair_channels(half, C, HEADS), is_own & (half < C.head_dim // 2)
    angles, is_rotated = rows * HEADS.rotary_dim + half, is_own & (half < HEADS.rotary_dim // 2)
    cos_sin = (
        tl.load(cos + angles, mask=is_rotated, other=1.0),
        tl.load(sin + angles, mask=is_rotated, other=0.0),
    )
    if head < C.num_heads:
        index, growth = rows * C.num_heads + head, query_growth(first + tl.arange(0, C.block)[:, None], HEADS)
        low, high = _norm_rope(q + index * HEADS.q_stride, q_norm, cos_sin, channels, half, mask, C, HEADS)
        _store_pair(q_out + index * C.head_dim, channels, low * growth, high * growth, mask)
    else:
        kv_head = head - C.num_heads
        offsets = (rows * C.num_kv_heads + kv_head) * C.head_dim
        low, high = _norm_rope(k + offsets, k_norm, cos_sin, channels, half, mask, C, HEADS)
        _store_pair(k_out + offsets, channels, low, high, mask)
        keys = _key_rows(k, pages, layer_offset, kv_head, first, C)
        _store_pair(keys, channels, low, high, mask)
        d = tl.arange(0, C.block_d)[None, :]
        v_tile = tl.load(v + offsets + d, mask=is_own & (d < C.head_dim), other=0.0)
        v_tile = norm_values(v_tile, C.head_dim, HEADS)
        tl.store(keys + C.num_kv_heads * C.page_size * C.head_dim + d, v_tile, mask=is_own & (d < C.head_dim))


@triton.jit(do_not_specialize=["window"])
def paged_attention_kernel(
    q: Pointer, sinks: Pointer, gates: Pointer, table: Pointer, layer_slot: Pointer, out: Pointer,
    window: Scalar, scale: Scalar, C: Constants,
) -> None:  # fmt: skip
    """Any `gates` are the query projection, in which each head's query is followed by its output gate."""
    head, kv_head = tl.program_id(0), tl.program_id(0) // (C.num_heads // C.num_kv_heads)
    page_group, layer_offset = _load_slot(layer_slot, C)
    first, rows, is_own, bounds, pages = _load_tile(table, tl.program_id(1), page_group, C)
    start, end = bounds
    d, n = tl.arange(0, C.block_d)[None, :], tl.arange(0, C.block)[None, :]
    offsets, mask_d = (rows * C.num_heads + head) * C.head_dim + d, d < C.head_dim
    queries, positions = (
        tl.load(q + offsets, mask=is_own & mask_d, other=0.0),
        first + tl.arange(0, C.block)[:, None],
    )
    VALUES: tl.constexpr = C.num_kv_heads * C.page_size * C.head_dim

    row_sum = tl.zeros((C.block,), tl.float32)
    state = (row_sum + EMPTY_MAX, row_sum, tl.zeros((C.block, C.block_d), tl.float32))
    for tile in range(
        tl.maximum(tl.maximum(first, start) + 1 - window, 0) // C.block * C.block, first, C.block
    ):
        keys = _key_rows(q, pages, layer_offset, kv_head, tile, C) + d
        k_tile, v_tile = tl.load(keys, mask=mask_d, other=0.0), tl.load(keys + VALUES, mask=mask_d, other=0.0)
        if C.has_window:
            state = online_softmax_update(
                state, queries, k_tile, v_tile, tile + n > positions - window, scale
            )
        else:
            state = online_softmax_update(state, queries, k_tile, v_tile, None, scale)

    # The diagonal tile. Positions from `end` on were never written, so they are not read.
    keys, mask = _key_rows(q, pages, layer_offset, kv_head, first, C) + d, (positions < end) & mask_d
    k_tile, v_tile = tl.load(keys, mask=mask, other=0.0), tl.load(keys + VALUES, mask=mask, other=0.0)
    visible = (first + n <= positions) & (first + n > positions - window)
    state = online_softmax_update(state, queries, k_tile, v_tile, visible, scale)
    _, row_sum, acc = add_sink(state, () if sinks is None else (tl.load(sinks + head),))
    if gates is not None:
        gates += ((rows * C.num_heads + head) * 2 + 1) * C.head_dim + d
        acc *= tl.sigmoid(tl.load(gates, mask=is_own & mask_d).to(tl.float32))
    tl.store(out + offsets, acc / row_sum[:, None], mask=is_own & mask_d)


@triton.jit
def _load_slot(layer_slot: Pointer, C: Constants) -> tl.tuple:
    return tl.load(layer_slot), tl.load(layer_slot + 1) * C.page_size


@triton.jit
def _load_tile(table: Pointer, index: Scalar, page_group: Scalar, C: Constants) -> tl.tuple:
    """Its first position, its rows in the batch, a mask of its item's, and that item's bounds and pages."""
    words, t = table + index * TILE_WORDS, tl.arange(0, C.block)[:, None]
    first, start, end = (
        tl.load(words).to(tl.int32),
        tl.load(words + 2).to(tl.int32),
        tl.load(words + 3).to(tl.int32),
    )
    is_own = (first + t >= start) & (first + t < end)
    return first, tl.load(words + 1) + t, is_own, (start, end), table + tl.load(words + 4) + page_group


@triton.jit
def _key_rows(
    like: Pointer, pages: Pointer, layer_offset: Scalar, kv_head: Scalar, tile: Scalar, C: Constants
) -> Pointer:
    """`[block, 1]` pointers to one head's keys at the positions from `tile` on."""
    page = as_pointer(tl.load(pages + tile // C.page_size * C.num_groups), like.dtype.element_ty)
    slots = kv_head * C.page_size + tl.cast(tile, tl.int32) % C.page_size + tl.arange(0, C.block)[:, None]
    return page + layer_offset + slots * C.head_dim


@triton.jit
def _pair_channels(half: Block, C: Constants, HEADS: Constants) -> tl.tuple:
    """The two channels of each pair that RoPE rotates. The rest are paired too, and rotated by 0."""
    ROTATED: tl.constexpr = HEADS.rotary_dim // 2
    if HEADS.rotary_dim == C.head_dim:
        return half, half + ROTATED
    else:
        return half + tl.where(half < ROTATED, 0, ROTATED), half + tl.where(
            half < ROTATED, ROTATED, C.head_dim // 2
        )


@triton.jit
def _norm_rope(
    x: Pointer, weight: Pointer, cos_sin: tl.tuple, channels: tl.tuple, half: Block, mask: Block,
    C: Constants, HEADS: Constants,
) -> tl.tuple:  # fmt: skip
    low = tl.load(x + channels[0], mask=mask, other=0.0).to(tl.float32)
    high = tl.load(x + channels[1], mask=mask, other=0.0).to(tl.float32)
    if weight is not None:
        rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / C.head_dim + HEADS.eps)
        low *= rstd * norm_scale(
            tl.load(weight + channels[0], mask=half < C.head_dim // 2), HEADS.norm_offset
        )
        high *= rstd * norm_scale(
            tl.load(weight + channels[1], mask=half < C.head_dim // 2), HEADS.norm_offset
        )
    cos, sin = cos_sin
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _store_pair(out: Pointer, channels: tl.tuple, low: Block, high: Block, mask: Block) -> None:
    tl.store(out + channels[0], low, mask=mask)
    tl.store(out + channels[1], high, mask=mask)
