"""Attention for prefill over the paged KV cache, for any number of sequences in two launches.

The first applies any QK norm and RoPE, and writes k and v to their pages. The second is FlashAttention's
forward pass, reading every key from a page. The host cuts the tokens into tiles that are aligned to their
positions, so a tile of queries or keys always lies in one page.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from fusewright.llm.backends.cuda.decode_attention import EMPTY_MAX, online_softmax_update
from fusewright.llm.backends.cuda.row_table import as_pointer
from fusewright.llm.backends.paged_kv import PagedKV
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import MAX_POSITIONS, AttentionSpec
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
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


def tile_size(kv: PagedKV, target: Target) -> int:
    row_bytes = max(mma_size(layer.mixer.head_dim) for layer in kv.spec.layers) * kv.dtype.itemsize
    return clamp((16384 if target.shared_memory > 2**16 else 8192) // row_bytes, 16, min(64, kv.page_size))


def config(spec: AttentionSpec, kv: PagedKV, block: int) -> Config:
    sizes = (spec.head_dim, mma_size(spec.head_dim), next_power_of_2(spec.head_dim // 2), block, kv.page_size)
    return Config(spec.num_heads, spec.num_kv_heads, *sizes, len(kv.windows), spec.window < MAX_POSITIONS)


def build_table(items: Sequence[WorkItem], kv: PagedKV, block: int) -> tuple[np.ndarray, int]:
    """The tiles, latest first so that long loops start early, and then the pages. Also the tile count."""
    num_tiles = sum(cdiv(item.end, block) - item.start // block for item in items)
    tiles, addresses, row = [], list[int](), 0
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
    table: Pointer, layer_slot: Pointer, q_out: Pointer, k_out: Pointer, eps: Scalar, C: Constants,
) -> None:  # fmt: skip
    """A program takes one query head or one KV head of one tile. `k_out` gets the rotated keys too."""
    head = tl.program_id(0)
    page_group, layer_offset = _load_slot(layer_slot, C)
    first, rows, is_own, _, pages = _load_tile(table, tl.program_id(1), page_group, C)
    half = tl.arange(0, C.block_half)[None, :]
    mask, angles = is_own & (half < C.head_dim // 2), rows * C.head_dim + half
    cos_sin = tl.load(cos + angles, mask=mask), tl.load(sin + angles, mask=mask)
    if head < C.num_heads:
        offsets = (rows * C.num_heads + head) * C.head_dim + half
        low, high = _norm_rope(q + offsets, q_norm, cos_sin, half, mask, eps, C)
        tl.store(q_out + offsets, low, mask=mask)
        tl.store(q_out + offsets + C.head_dim // 2, high, mask=mask)
    else:
        kv_head = head - C.num_heads
        offsets = (rows * C.num_kv_heads + kv_head) * C.head_dim + half
        low, high = _norm_rope(k + offsets, k_norm, cos_sin, half, mask, eps, C)
        tl.store(k_out + offsets, low, mask=mask)
        tl.store(k_out + offsets + C.head_dim // 2, high, mask=mask)
        keys = _key_rows(k, pages, layer_offset, kv_head, first, C)
        tl.store(keys + half, low, mask=mask)
        tl.store(keys + half + C.head_dim // 2, high, mask=mask)
        d = tl.arange(0, C.block_d)[None, :]
        v_tile = tl.load(
            v + (rows * C.num_kv_heads + kv_head) * C.head_dim + d, mask=is_own & (d < C.head_dim)
        )
        tl.store(keys + C.num_kv_heads * C.page_size * C.head_dim + d, v_tile, mask=is_own & (d < C.head_dim))


@triton.jit(do_not_specialize=["window"])
def paged_attention_kernel(
    q: Pointer, table: Pointer, layer_slot: Pointer, out: Pointer, window: Scalar, scale: Scalar,
    C: Constants,
) -> None:  # fmt: skip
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
    _, row_sum, acc = online_softmax_update(state, queries, k_tile, v_tile, visible, scale)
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
def _norm_rope(
    x: Pointer, weight: Pointer, cos_sin: tl.tuple, half: Block, mask: Block, eps: Scalar, C: Constants
) -> tl.tuple:
    """The two halves of each head, rotated."""
    HALF: tl.constexpr = C.head_dim // 2
    low, high = (
        tl.load(x, mask=mask, other=0.0).to(tl.float32),
        tl.load(x + HALF, mask=mask, other=0.0).to(tl.float32),
    )
    if weight is not None:
        rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / C.head_dim + eps)
        low *= rstd * tl.load(weight + half, mask=half < HALF)
        high *= rstd * tl.load(weight + HALF + half, mask=half < HALF)
    cos, sin = cos_sin
    return low * cos - high * sin, high * cos + low * sin
