"""Attention in a verifying step, where a request has up to 16 new tokens that attend causally.

It is `decode_attention` with a tile of tokens in place of one. A program serves as many tokens as fill the 16
rows of an MMA, each with all query heads of one KV head. The cache is read only up to the request's first new
token. The new keys and values join from registers, so no program reads what another has just written.
"""

import triton
import triton.language as tl

from fusewright.llm.backends.cuda.decode_attention import (
    EMPTY_MAX,
    add_sink,
    key_pointer,
    load_kv,
    load_norm_weight,
    load_pair,
    load_sinks,
    norm_rope,
    online_softmax_update,
    output_gate,
    prefetch_mlp,
    split_range,
)
from fusewright.llm.backends.cuda.heads import norm_values, query_growth
from fusewright.llm.backends.cuda.row_table import COUNT, OFFSET, PAGES, START
from fusewright.llm.backends.cuda.token_table import MAX_ROWS, MAX_TOKENS, find_tile
from fusewright.llm.models.spec import AttentionSpec
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, pdl_launch_dependents, pdl_wait
from fusewright.runtime.layout import mma_size


def tokens_per_tile(spec: AttentionSpec) -> int:
    group = spec.num_heads // spec.num_kv_heads
    return mma_size(group) // group


@triton.jit(do_not_specialize=["row_stride", "page_group", "layer_offset", "window", "num_rows"])
def verify_attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, q_norm: Pointer, k_norm: Pointer, sinks: Pointer, cos_sin: Pointer,
    table: Pointer, out: Pointer, partial_lse: Pointer, w_gate: Pointer, w_up: Pointer, row_stride: Scalar,
    page_group: Scalar, layer_offset: Scalar, window: Scalar, scale: Scalar, num_rows: Scalar, C: Constants,
    HEADS: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """`out` has a result for each split. With one split it is final, and `partial_lse` is None."""
    pdl_launch_dependents(C.use_pdl)
    TOKENS: tl.constexpr = C.block_g // C.group
    SPLITS_LAST: tl.constexpr = C.min_split != C.block_n
    kv_head, index = tl.program_id(0 if SPLITS_LAST else 1), tl.program_id(1 if SPLITS_LAST else 2)
    split, num_splits = tl.program_id(2 if SPLITS_LAST else 0), tl.num_programs(2 if SPLITS_LAST else 0)
    row = find_tile(table, row_stride, num_rows, index, TOKENS)
    if row == MAX_ROWS:
        if kv_head + index + split == 0:  # a step with no rows, as in warm-up
            pdl_wait(C.use_pdl)
        return
    table += row.to(tl.int64) * row_stride
    start, offset = (
        tl.load(table + START).to(tl.int32),
        tl.load(table + OFFSET).to(tl.int32),
    )
    count = tl.load(table + COUNT).to(tl.int32)
    first, active_splits = split_range(start, window, num_splits, C)
    if split >= active_splits:
        prefetch_mlp(w_gate, w_up, active_splits, PREFETCH)
        return

    pages = table + PAGES + page_group
    head_offset = (layer_offset + kv_head * C.head_dim) * C.page_size
    first_tile = first // C.block_n * C.block_n + split * C.block_n
    g, d = tl.arange(0, C.block_g)[:, None], tl.arange(0, C.block_d)[None, :]
    new = tl.arange(0, MAX_TOKENS)[:, None]
    new_slots = key_pointer(k, pages, head_offset, start, C) + (start % C.page_size + new) * C.head_dim + d
    first_k, first_v = load_kv(k, pages, head_offset, first_tile, start, C)
    q_weight, k_weight = load_norm_weight(q_norm, d, C, HEADS), load_norm_weight(k_norm, d, C, HEADS)
    token, mask_d = g // C.group, d < C.head_dim
    position, is_query = start + offset + token, (token < TOKENS) & (offset + token < count)
    sink = load_sinks(sinks, kv_head, split == 0, C)
    scale *= query_growth(position, HEADS)

    pdl_wait(C.use_pdl)
    # The first split also attends to the new tokens, and that of the request's first tile caches them.
    is_new, new_rows = (new < count) & (split == 0), row - offset + new
    heads = (row + token) * C.num_heads + kv_head * C.group + g % C.group
    kv_offsets = (new_rows * C.num_kv_heads + kv_head) * C.head_dim
    q_pair = load_pair(q + heads * HEADS.q_stride, d, mask_d & is_query, HEADS)
    k_pair = load_pair(k + kv_offsets, d, mask_d & is_new, HEADS)
    new_v = tl.load(v + kv_offsets + d, mask=mask_d & is_new, other=0.0)
    q_cos, q_sin = _load_cos_sin(cos_sin, row + token, d, is_query, HEADS)
    k_cos, k_sin = _load_cos_sin(cos_sin, new_rows, d, is_new, HEADS)
    queries = norm_rope(q_pair, q_weight, q_cos, q_sin, d, q_norm is not None, C, HEADS)
    new_k = norm_rope(k_pair, k_weight, k_cos, k_sin, d, k_norm is not None, C, HEADS)
    new_v = norm_values(new_v, C.head_dim, HEADS)
    tl.store(new_slots, new_k, mask=mask_d & is_new & (offset == 0))
    tl.store(
        new_slots + C.num_kv_heads * C.page_size * C.head_dim, new_v, mask=mask_d & is_new & (offset == 0)
    )

    row_sum = tl.zeros((C.block_g,), tl.float32)
    state = (row_sum + EMPTY_MAX, row_sum, tl.zeros((C.block_g, C.block_d), tl.float32))
    visible = _sees(position, window, first_tile, start, C.block_n)
    state = online_softmax_update(state, queries, first_k, first_v, visible, scale)
    if split == 0:
        causal = _sees(position, window, start, position + 1, MAX_TOKENS)
        state = online_softmax_update(state, queries, new_k, new_v, causal, scale)
    for tile in range(first_tile + active_splits * C.block_n, start, active_splits * C.block_n):
        k_tile, v_tile = load_kv(k, pages, head_offset, tile, start, C)
        visible = _sees(position, window, tile, start, C.block_n)
        state = online_softmax_update(state, queries, k_tile, v_tile, visible, scale)

    row_max, row_sum, acc = add_sink(state, sink)
    row_sum = tl.maximum(row_sum, 1.0)  # a later token's window may have passed all of a split
    slot, mask = heads * num_splits + split, mask_d & is_query
    acc /= row_sum[:, None]
    if partial_lse is None:
        acc *= output_gate(q, heads, d, mask, C, HEADS)
    tl.store(out + slot * C.head_dim + d, acc, mask=mask)
    if partial_lse is not None:
        tl.store(partial_lse + slot, (row_max + tl.log2(row_sum))[:, None], mask=is_query)


@triton.jit
def _sees(position: Block, window: Scalar, tile: Scalar, end: Block, SIZE: tl.constexpr) -> Block:
    """Which of the SIZE keys from `tile` on come before `end`, and are in each query's window."""
    n = tile + tl.arange(0, SIZE)[None, :]
    return (n < end) & (n > position - window)


@triton.jit
def _load_cos_sin(cos_sin: Pointer, rows: Block, d: Block, mask: Block, HEADS: Constants) -> tl.tuple:
    pointers, mask = cos_sin + 2 * rows * HEADS.rotary_dim + d, mask & (d < HEADS.rotary_dim)
    return tl.load(pointers, mask=mask, other=1.0), tl.load(pointers + HEADS.rotary_dim, mask=mask, other=0.0)
