"""dq = dS k,  dk = dSᵀ q,  dv = Pᵀ dout,  where dS = P·(dP − delta), dP = dout vᵀ and delta = Σ dout·out

One kernel loops over keys for dq, and another over queries for dk and dv. Both recompute the softmax P.
That takes seven matmuls where atomic adds would need five, but it is bitwise deterministic. P and dS are
rounded to the input dtype for their matmuls.

The dq kernel runs first, and writes `row_stats[batch · num_heads, 3, seqlen_q]` for the other: delta, row_max
and log_sum, with the last dimension padded to a multiple of 16.
"""

import triton
import triton.language as tl

from fusewright.ops.attention.tiles import (
    DO_NOT_SPECIALIZE,
    LOG2_E,
    load_rows,
    load_tile,
    loop_bounds,
    mask_boundary,
    schedule,
    score_mod,
    store_rows,
)
from fusewright.ops.dropout_add.kernels import keep_mask, row_keys
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, dot


@triton.jit
def _recompute_p(scores: Block, row_max: Block, log_sum: Block, scale: Scalar, CFG: Constants) -> Block:
    if CFG.fold_scale:  # `row_max` then holds the whole lse, in base 2
        return tl.exp2(scores * (scale * LOG2_E) - row_max)
    else:
        return tl.exp((scores - row_max) - log_sum)


@triton.jit
def _load_row_stat(
    row_stats: Pointer, STAT: tl.constexpr, coords: tl.tuple, seqlen_q: Scalar, CFG: Constants
) -> Block:
    """For a tile of queries: delta if STAT is 0, row_max if 1, log_sum if 2."""
    b, h, start_m = coords
    row, padded_len = 3 * (b * CFG.num_heads + h) + STAT, tl.cdiv(seqlen_q, 16) * 16
    if CFG.use_tma:
        return row_stats.load([row, start_m]).reshape(CFG.block_m)[None, :]
    else:
        m = tl.multiple_of(start_m, 16) + tl.arange(0, CFG.block_m)
        return tl.load(row_stats + row.to(tl.int64) * padded_len + m, mask=m < padded_len, other=0.0)[None, :]


@triton.jit(do_not_specialize=DO_NOT_SPECIALIZE)
def attention_dq_kernel(
    q: Pointer, k: Pointer, v: Pointer, dout: Pointer, attn_mask: Pointer, seq_bounds: Pointer, seed: Pointer,
    out: Pointer, lse: Pointer, row_stats: Pointer, dq: Pointer, dscores: Pointer, seqlen_q: Scalar,
    seqlen_k: Scalar, window_left: Scalar, window_right: Scalar, batch_heads: Scalar, swizzle: Scalar,
    scale: Scalar, softcap: Scalar, dropout_threshold: Scalar, dropout_scale: Scalar, strides: tl.tuple,
    mask_layout: tl.tuple, CFG: Constants,
) -> None:  # fmt: skip
    q_strides, k_strides, v_strides, dout_strides, out_strides, dq_strides = strides
    num_blocks = tl.cdiv(seqlen_q, CFG.block_m)
    batch_head, block = schedule(num_blocks, batch_heads, swizzle)
    b, h = batch_head // CFG.num_heads, batch_head % CFG.num_heads
    start_m = (num_blocks - 1 - block) * CFG.block_m
    m, num_rows = start_m + tl.arange(0, CFG.block_m), batch_heads.to(tl.int64) * seqlen_q
    row, row_mask = batch_head.to(tl.int64) * seqlen_q + m, m < seqlen_q
    q_tile = load_tile(q, q_strides, (b, h, start_m), seqlen_q, CFG.block_m, CFG)
    dout_tile = load_tile(dout, dout_strides, (b, h, start_m), seqlen_q, CFG.block_m, CFG)
    out_tile = load_rows(out, out_strides, (b, h, start_m), seqlen_q, CFG.block_m, CFG)
    if out_tile.dtype == tl.float32:  # by the same kind of matmul as dP, so that their errors cancel
        gram = dot(dout_tile, tl.trans(out_tile), None, CFG.precision)
        delta = tl.sum(tl.where(m[:, None] == m[None, :], gram, 0.0), 1)
    else:
        delta = tl.sum(dout_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    row_max = tl.load(lse + row, mask=row_mask, other=0.0)
    log_sum = tl.load(lse + num_rows + row, mask=row_mask, other=0.0)
    if CFG.fold_scale:
        row_max = (row_max + log_sum) * LOG2_E
    padded_len = tl.cdiv(seqlen_q, 16) * 16
    for stat in tl.static_range(2 if CFG.fold_scale else 3):
        value, mask = (delta, row_max, log_sum)[stat], m < padded_len
        tl.store(row_stats + (3 * batch_head + stat).to(tl.int64) * padded_len + m, value, mask=mask)
    band = (seqlen_q, seqlen_k, window_left, window_right)
    loop_start, num_tiles, limits = loop_bounds(start_m, band, seq_bounds, CFG.block_m, CFG.block_n)
    if seed is not None:
        dropout_keys = row_keys(seed, row)[:, None]

    dq_acc = tl.zeros((CFG.block_m, CFG.block_d), tl.float32)
    for step in range(num_tiles):
        kv_head, start_n = h // CFG.group_size, loop_start + step * CFG.block_n
        n = tl.multiple_of(start_n, 16) + tl.arange(0, CFG.block_n)[None, :]
        k_tile = load_tile(k, k_strides, (b, kv_head, start_n), seqlen_k, CFG.block_n, CFG)
        qk = dot(q_tile, tl.trans(k_tile), None, CFG.precision)
        v_tile = load_tile(v, v_strides, (b, kv_head, start_n), seqlen_k, CFG.block_n, CFG)
        dp = dot(dout_tile, tl.trans(v_tile), None, CFG.precision)
        index = (b, h, m[:, None], n)
        scores, dsoftcap = score_mod(qk, scale, softcap, attn_mask, mask_layout, index, seqlen_q, CFG)
        p = _recompute_p(
            mask_boundary(scores, start_n, limits), row_max[:, None], log_sum[:, None], scale, CFG
        )
        if seed is not None:
            dp = tl.where(keep_mask(dropout_keys, n, dropout_threshold), dp * dropout_scale, 0.0)
        ds = p * (dp - delta[:, None])
        if dscores is not None:
            tl.store(dscores + row[:, None] * seqlen_k + n, ds, mask=row_mask[:, None] & (n < seqlen_k))
        dq_acc = dot((ds * dsoftcap).to(k_tile.dtype), k_tile, dq_acc, CFG.precision)
    store_rows(dq, dq_strides, (b, h, start_m), seqlen_q, dq_acc * scale, CFG)


@triton.jit(do_not_specialize=DO_NOT_SPECIALIZE)
def attention_dkdv_kernel(
    q: Pointer, k: Pointer, v: Pointer, dout: Pointer, attn_mask: Pointer, seq_bounds: Pointer, seed: Pointer,
    row_stats: Pointer, dk: Pointer, dv: Pointer, seqlen_q: Scalar, seqlen_k: Scalar, window_left: Scalar,
    window_right: Scalar, batch_heads: Scalar, swizzle: Scalar, scale: Scalar, softcap: Scalar,
    dropout_threshold: Scalar, dropout_scale: Scalar, strides: tl.tuple, mask_layout: tl.tuple,
    CFG: Constants, HEADS_PER_PROGRAM: tl.constexpr,
) -> None:  # fmt: skip
    """Each head of `dk` and `dv` is a sum over HEADS_PER_PROGRAM query heads. Scores are transposed here."""
    q_strides, k_strides, v_strides, dout_strides, dk_strides, dv_strides = strides
    batch_head, block = schedule(tl.cdiv(seqlen_k, CFG.block_n), batch_heads, swizzle)
    OUT_HEADS: tl.constexpr = CFG.num_heads // HEADS_PER_PROGRAM
    b, out_head, start_n = batch_head // OUT_HEADS, batch_head % OUT_HEADS, block * CFG.block_n
    n = start_n + tl.arange(0, CFG.block_n)[:, None]
    kv_head = out_head * HEADS_PER_PROGRAM // CFG.group_size
    k_tile = load_tile(k, k_strides, (b, kv_head, start_n), seqlen_k, CFG.block_n, CFG)
    v_tile = load_tile(v, v_strides, (b, kv_head, start_n), seqlen_k, CFG.block_n, CFG)
    band = (seqlen_k, seqlen_q, window_right, window_left)
    loop_start, num_tiles, limits = loop_bounds(start_n, band, seq_bounds, CFG.block_n, CFG.block_m)

    dk_acc = tl.zeros((CFG.block_n, CFG.block_d), tl.float32)
    dv_acc = tl.zeros((CFG.block_n, CFG.block_d), tl.float32)
    tl.assume(num_tiles * HEADS_PER_PROGRAM > 0)
    for step in range(num_tiles * HEADS_PER_PROGRAM):
        h = out_head * HEADS_PER_PROGRAM + step % HEADS_PER_PROGRAM
        start_m = loop_start + step // HEADS_PER_PROGRAM * CFG.block_m
        coords, m = (b, h, start_m), start_m + tl.arange(0, CFG.block_m)[None, :]
        q_tile = load_tile(q, q_strides, coords, seqlen_q, CFG.block_m, CFG)
        dout_tile = load_tile(dout, dout_strides, coords, seqlen_q, CFG.block_m, CFG)
        delta = _load_row_stat(row_stats, 0, coords, seqlen_q, CFG)
        row_max = _load_row_stat(row_stats, 1, coords, seqlen_q, CFG)
        log_sum = 0.0 if CFG.fold_scale else _load_row_stat(row_stats, 2, coords, seqlen_q, CFG)
        qk = dot(k_tile, tl.trans(q_tile), None, CFG.precision)
        dp = dot(v_tile, tl.trans(dout_tile), None, CFG.precision)
        scores, dsoftcap = score_mod(qk, scale, softcap, attn_mask, mask_layout, (b, h, m, n), seqlen_q, CFG)
        p = _recompute_p(mask_boundary(scores, start_m, limits), row_max, log_sum, scale, CFG)
        p_dropped = p
        if seed is not None:
            dropout_keys = row_keys(seed, (b * CFG.num_heads + h).to(tl.int64) * seqlen_q + m)
            keep = keep_mask(dropout_keys, n, dropout_threshold)
            p_dropped, dp = tl.where(keep, p, 0.0), tl.where(keep, dp * dropout_scale, 0.0)
        dv_acc = dot(p_dropped.to(q_tile.dtype), dout_tile, dv_acc, CFG.precision)
        dk_acc = dot((p * (dp - delta) * dsoftcap).to(q_tile.dtype), q_tile, dk_acc, CFG.precision)
    store_rows(dk, dk_strides, (b, out_head, start_n), seqlen_k, dk_acc * scale, CFG)
    store_rows(dv, dv_strides, (b, out_head, start_n), seqlen_k, dv_acc * dropout_scale, CFG)
