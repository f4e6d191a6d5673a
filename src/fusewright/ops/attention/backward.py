"""dq = dS k,  dk = dSᵀ q,  dv = Pᵀ grad,  where P is the softmax, dS = P·(grad vᵀ − δ) and δ = Σ grad·out

One kernel walks along the keys for dq, and another along the queries for dk and dv. Both work out P
again. That is seven products where atomic additions would need five, and gives the same bits every time.
P and dS are rounded to the inputs' dtype for their products.
"""

import triton
import triton.language as tl

from fusewright.ops.attention.tiles import (
    LOG2_E,
    UNSPECIALISED,
    load_rows,
    load_tile,
    place,
    scores_of,
    store_rows,
    walk,
    within_edges,
)
from fusewright.ops.dropout_add.kernels import is_kept, row_keys
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, dot


@triton.jit
def _softmax(scores: Block, peak: Block, log_weight: Block, scale: Scalar, S: Constants) -> Block:
    if S.raw:  # `peak` then holds both, in base 2
        return tl.exp2(scores * (scale * LOG2_E) - peak)
    else:
        return tl.exp((scores - peak) - log_weight)


@triton.jit
def _note(notes: Pointer, n: tl.constexpr, at: tl.tuple, queries: Scalar, S: Constants) -> Block:
    """δ, the peak or the log weight of a tile of queries. Each head has a line of each, padded to 16."""
    line, room = 3 * (at[0] * S.heads + at[1]) + n, tl.cdiv(queries, 16) * 16
    if S.described:
        return notes.load([line, at[2]]).reshape(S.tile)[None, :]
    else:
        i = tl.multiple_of(at[2], 16) + tl.arange(0, S.tile)
        return tl.load(notes + line.to(tl.int64) * room + i, mask=i < room, other=0.0)[None, :]


@triton.jit(do_not_specialize=UNSPECIALISED)
def query_gradient_kernel(
    q: Pointer, k: Pointer, v: Pointer, grad: Pointer, mask: Pointer, documents: Pointer, seed: Pointer,
    out: Pointer, record: Pointer, notes: Pointer, grad_q: Pointer, grad_scores: Pointer, queries: Scalar,
    keys: Scalar, before: Scalar, after: Scalar, pairs: Scalar, together: Scalar, scale: Scalar,
    softcap: Scalar, threshold: Scalar, kept_scale: Scalar, strides: tl.tuple, mask_layout: tl.tuple,
    S: Constants,
) -> None:  # fmt: skip
    """`strides` are those of q, k, v, grad, out and grad_q. It leaves `notes` for the other kernel."""
    blocks = tl.cdiv(queries, S.own)
    pair, block = place(blocks, pairs, together)
    b, h, first = pair // S.heads, pair % S.heads, (blocks - 1 - block) * S.own
    i, rows = first + tl.arange(0, S.own), pairs.to(tl.int64) * queries
    row, exists = pair.to(tl.int64) * queries + i, i < queries
    own = load_tile(q, strides[0], (b, h, first), queries, S.own, S)
    upstream = load_tile(grad, strides[3], (b, h, first), queries, S.own, S)
    result = load_rows(out, strides[4], (b, h, first), queries, S.own, S)
    if result.dtype == tl.float32:  # by the same kind of product as grad vᵀ, so that their errors cancel
        products = dot(upstream, tl.trans(result), None, S.precision)
        delta = tl.sum(tl.where(i[:, None] == i[None, :], products, 0.0), 1)
    else:
        delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    peak = tl.load(record + row, mask=exists, other=0.0)
    log_weight = tl.load(record + rows + row, mask=exists, other=0.0)
    if S.raw:
        peak = (peak + log_weight) * LOG2_E
    room = tl.cdiv(queries, 16) * 16
    for n in tl.static_range(2 if S.raw else 3):
        tl.store(notes + (3 * pair + n).to(tl.int64) * room + i, (delta, peak, log_weight)[n], mask=i < room)
    start, tiles, edges = walk(first, (queries, keys, before, after), documents, S)
    if seed is not None:
        hashes = row_keys(seed, row)[:, None]

    total = tl.zeros((S.own, S.padded), tl.float32)
    for step in range(tiles):
        at = (b, h // S.group, start + step * S.tile)
        j = tl.multiple_of(at[2], 16) + tl.arange(0, S.tile)[None, :]
        tile = load_tile(k, strides[1], at, keys, S.tile, S)
        scores = dot(own, tl.trans(tile), None, S.precision)
        pull = dot(upstream, tl.trans(load_tile(v, strides[2], at, keys, S.tile, S)), None, S.precision)
        scores, slope = scores_of(
            scores, scale, softcap, mask, mask_layout, (b, h, i[:, None], j, queries), S
        )
        p = _softmax(within_edges(scores, at[2], edges), peak[:, None], log_weight[:, None], scale, S)
        if seed is not None:
            pull = tl.where(is_kept(hashes, j, threshold), pull * kept_scale, 0.0)
        pull = p * (pull - delta[:, None])
        if grad_scores is not None:
            tl.store(grad_scores + row[:, None] * keys + j, pull, mask=exists[:, None] & (j < keys))
        total = dot((pull * slope).to(tile.dtype), tile, total, S.precision)
    store_rows(grad_q, strides[5], (b, h, first), queries, total * scale, S)


@triton.jit(do_not_specialize=UNSPECIALISED)
def key_gradient_kernel(
    q: Pointer, k: Pointer, v: Pointer, grad: Pointer, mask: Pointer, documents: Pointer, seed: Pointer,
    notes: Pointer, grad_k: Pointer, grad_v: Pointer, queries: Scalar, keys: Scalar,
    before: Scalar, after: Scalar, pairs: Scalar, together: Scalar, scale: Scalar,
    softcap: Scalar, threshold: Scalar, kept_scale: Scalar, strides: tl.tuple, mask_layout: tl.tuple,
    S: Constants, SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    """`strides` are those of q, k, v, grad, grad_k and grad_v. A block sums over SUMMED query heads."""
    pair, block = place(tl.cdiv(keys, S.own), pairs, together)
    PARTS: tl.constexpr = S.heads // SUMMED
    b, part, first = pair // PARTS, pair % PARTS, block * S.own
    j = first + tl.arange(0, S.own)[:, None]
    own = load_tile(k, strides[1], (b, part * SUMMED // S.group, first), keys, S.own, S)
    values = load_tile(v, strides[2], (b, part * SUMMED // S.group, first), keys, S.own, S)
    start, tiles, edges = walk(first, (keys, queries, after, before), documents, S)

    total_k, total_v = tl.zeros((S.own, S.padded), tl.float32), tl.zeros((S.own, S.padded), tl.float32)
    tl.assume(tiles * SUMMED > 0)
    for step in range(tiles * SUMMED):
        at = (b, part * SUMMED + step % SUMMED, start + step // SUMMED * S.tile)
        i = at[2] + tl.arange(0, S.tile)[None, :]
        tile = load_tile(q, strides[0], at, queries, S.tile, S)
        upstream = load_tile(grad, strides[3], at, queries, S.tile, S)
        delta, peak = _note(notes, 0, at, queries, S), _note(notes, 1, at, queries, S)
        log_weight = 0.0 if S.raw else _note(notes, 2, at, queries, S)
        scores = dot(own, tl.trans(tile), None, S.precision)
        pull = dot(values, tl.trans(upstream), None, S.precision)
        scores, slope = scores_of(scores, scale, softcap, mask, mask_layout, (b, at[1], i, j, queries), S)
        p = _softmax(within_edges(scores, at[2], edges), peak, log_weight, scale, S)
        kept = p
        if seed is not None:
            stays = is_kept(row_keys(seed, (b * S.heads + at[1]).to(tl.int64) * queries + i), j, threshold)
            kept, pull = tl.where(stays, p, 0.0), tl.where(stays, pull * kept_scale, 0.0)
        total_v = dot(kept.to(tile.dtype), upstream, total_v, S.precision)
        total_k = dot((p * (pull - delta) * slope).to(tile.dtype), tile, total_k, S.precision)
    store_rows(grad_k, strides[4], (b, part, first), keys, total_k * scale, S)
    store_rows(grad_v, strides[5], (b, part, first), keys, total_v * kept_scale, S)
