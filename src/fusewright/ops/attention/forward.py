"""out = softmax(scores) · v, by online softmax over tiles of keys.

Scores never reach global memory. They and all accumulators are float32; P is rounded to the input dtype for
P · v. For the backward pass `lse` is stored as two terms, row_max and log(row_sum), because under a mask of
-1e9 their sum would round the second away.
"""

import triton
import triton.language as tl

from fusewright.ops.attention.tiles import (
    DO_NOT_SPECIALIZE,
    FLOAT32_MIN,
    LOG2_E,
    load_tile,
    loop_bounds,
    mask_boundary,
    schedule,
    score_mod,
    store_rows,
)
from fusewright.ops.dropout_add.kernels import keep_mask, row_keys
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, dot


@triton.jit
def _accumulate_pv(
    acc: Block, alpha: Block, p: Block, v: Pointer, strides: Strides, coords: tl.tuple, seqlen_k: Scalar,
    CFG: Constants,
) -> Block:  # fmt: skip
    v_tile = load_tile(v, strides, coords, seqlen_k, CFG.block_n, CFG)
    return dot(p.to(v_tile.dtype), v_tile, acc * alpha[:, None], CFG.precision)


@triton.jit(do_not_specialize=DO_NOT_SPECIALIZE)
def attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, attn_mask: Pointer, seq_bounds: Pointer, seed: Pointer, out: Pointer,
    lse: Pointer, seqlen_q: Scalar, seqlen_k: Scalar, window_left: Scalar, window_right: Scalar,
    batch_heads: Scalar, swizzle: Scalar, scale: Scalar, softcap: Scalar, dropout_threshold: Scalar,
    dropout_scale: Scalar, strides: tl.tuple, mask_layout: tl.tuple, CFG: Constants,
) -> None:  # fmt: skip
    q_strides, k_strides, v_strides, out_strides = strides
    num_blocks = tl.cdiv(seqlen_q, CFG.block_m)
    batch_head, block = schedule(num_blocks, batch_heads, swizzle)
    b, h = batch_head // CFG.num_heads, batch_head % CFG.num_heads
    start_m = (num_blocks - 1 - block) * CFG.block_m  # reversed, so that the longest loops start first
    m = start_m + tl.arange(0, CFG.block_m)
    row = batch_head.to(tl.int64) * seqlen_q + m
    q_tile = load_tile(q, q_strides, (b, h, start_m), seqlen_q, CFG.block_m, CFG)
    band = (seqlen_q, seqlen_k, window_left, window_right)
    loop_start, num_tiles, limits = loop_bounds(start_m, band, seq_bounds, CFG.block_m, CFG.block_n)
    if seed is not None:
        dropout_keys = row_keys(seed, row)[:, None]

    row_max, row_sum = tl.full((CFG.block_m,), FLOAT32_MIN, tl.float32), tl.zeros((CFG.block_m,), tl.float32)
    acc = tl.zeros((CFG.block_m, CFG.block_d), tl.float32)
    p, alpha = tl.zeros((CFG.block_m, CFG.block_n), tl.float32), tl.zeros((CFG.block_m,), tl.float32)
    for step in range(num_tiles):
        kv_head, start_n = h // CFG.group_size, loop_start + step * CFG.block_n
        n = tl.multiple_of(start_n, 16) + tl.arange(0, CFG.block_n)[None, :]
        k_tile = load_tile(k, k_strides, (b, kv_head, start_n), seqlen_k, CFG.block_n, CFG)
        qk = dot(q_tile, tl.trans(k_tile), None, CFG.precision)
        if CFG.use_tma:  # the previous tile's P · v, so that it overlaps this tile's softmax
            previous = (b, kv_head, tl.maximum(start_n - CFG.block_n, loop_start))
            acc = _accumulate_pv(acc, alpha, p, v, v_strides, previous, seqlen_k, CFG)
        scores = score_mod(qk, scale, softcap, attn_mask, mask_layout, (b, h, m[:, None], n), seqlen_q, CFG)[
            0
        ]
        scores = mask_boundary(scores, start_n, limits)
        if CFG.fold_scale:  # row_max is then scaled, and in base 2
            new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
            alpha, p = tl.exp2(row_max - new_max), tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
        else:
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            alpha, p = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
        if seed is not None:
            p = tl.where(keep_mask(dropout_keys, n, dropout_threshold), p, 0.0)
        if not CFG.use_tma:
            acc = _accumulate_pv(acc, alpha, p, v, v_strides, (b, kv_head, start_n), seqlen_k, CFG)
    if CFG.use_tma:
        last = (b, h // CFG.group_size, loop_start + (num_tiles - 1) * CFG.block_n)
        acc = _accumulate_pv(acc, alpha, p, v, v_strides, last, seqlen_k, CFG)

    row_max, row_sum = tl.where(row_sum == 0, 0.0, row_max), tl.where(row_sum == 0, 1.0, row_sum)
    out_scale = dropout_scale / row_sum
    if seq_bounds is not None:
        min_stop = limits[1]  # -1 if cu_seqlens is invalid
        out_scale = tl.where(min_stop < 0, float("nan"), out_scale)
    store_rows(out, out_strides, (b, h, start_m), seqlen_q, acc * out_scale[:, None], CFG)
    tl.store(lse + row, row_max / LOG2_E if CFG.fold_scale else row_max, mask=m < seqlen_q)
    tl.store(lse + batch_heads.to(tl.int64) * seqlen_q + row, tl.log(row_sum), mask=m < seqlen_q)
