"""out = softmax(scores) · v, with the softmax kept up to date tile by tile.

Scores never reach memory. They and all sums are float32; the weights are rounded to the inputs' dtype
for their product with v. For the backward pass, each row's highest score and the log of its sum of
weights are recorded apart, since a mask of -1e9 would swallow the second in a sum.
"""

import triton
import triton.language as tl

from fusewright.ops.attention.tiles import (
    LOG2_E,
    LOWEST,
    UNSPECIALISED,
    load_tile,
    place,
    scores_of,
    store_rows,
    walk,
    within_edges,
)
from fusewright.ops.dropout_add.kernels import is_kept, row_keys
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, dot


@triton.jit
def _add_values(
    total: Block, fade: Block, weights: Block, v: Pointer, strides: Strides, at: tl.tuple, keys: Scalar,
    S: Constants,
) -> Block:  # fmt: skip
    values = load_tile(v, strides, at, keys, S.tile, S)
    return dot(weights.to(values.dtype), values, total * fade[:, None], S.precision)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, mask: Pointer, documents: Pointer, seed: Pointer, out: Pointer,
    record: Pointer, queries: Scalar, keys: Scalar, before: Scalar, after: Scalar, pairs: Scalar,
    together: Scalar, scale: Scalar, softcap: Scalar, threshold: Scalar, kept_scale: Scalar,
    strides: tl.tuple, mask_layout: tl.tuple, S: Constants,
) -> None:  # fmt: skip
    """`strides` are those of q, k, v and out."""
    blocks = tl.cdiv(queries, S.own)
    pair, block = place(blocks, pairs, together)
    b, h, first = pair // S.heads, pair % S.heads, (blocks - 1 - block) * S.own  # the longest blocks first
    i = first + tl.arange(0, S.own)
    row = pair.to(tl.int64) * queries + i
    own = load_tile(q, strides[0], (b, h, first), queries, S.own, S)
    start, tiles, edges = walk(first, (queries, keys, before, after), documents, S)
    if seed is not None:
        hashes = row_keys(seed, row)[:, None]

    peak, weight = tl.full((S.own,), LOWEST, tl.float32), tl.zeros((S.own,), tl.float32)
    total = tl.zeros((S.own, S.padded), tl.float32)
    weights, fade = tl.zeros((S.own, S.tile), tl.float32), tl.zeros((S.own,), tl.float32)
    for step in range(tiles):
        at = (b, h // S.group, start + step * S.tile)
        j = tl.multiple_of(at[2], 16) + tl.arange(0, S.tile)[None, :]
        scores = dot(own, tl.trans(load_tile(k, strides[1], at, keys, S.tile, S)), None, S.precision)
        if S.described:  # one tile late, so that the tensor cores do this during the exponentials
            previous = (b, at[1], tl.maximum(at[2] - S.tile, start))
            total = _add_values(total, fade, weights, v, strides[2], previous, keys, S)
        scores = scores_of(scores, scale, softcap, mask, mask_layout, (b, h, i[:, None], j, queries), S)[0]
        scores = within_edges(scores, at[2], edges)
        if S.raw:  # the peak is then scaled, and in base 2
            highest = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            fade, weights = tl.exp2(peak - highest), tl.exp2(scores * (scale * LOG2_E) - highest[:, None])
        else:
            highest = tl.maximum(peak, tl.max(scores, 1))
            fade, weights = tl.exp(peak - highest), tl.exp(scores - highest[:, None])
        peak, weight = highest, weight * fade + tl.sum(weights, 1)
        if seed is not None:
            weights = tl.where(is_kept(hashes, j, threshold), weights, 0.0)
        if not S.described:
            total = _add_values(total, fade, weights, v, strides[2], at, keys, S)
    if S.described:
        last = (b, h // S.group, start + (tiles - 1) * S.tile)
        total = _add_values(total, fade, weights, v, strides[2], last, keys, S)

    peak, weight = tl.where(weight == 0, 0.0, peak), tl.where(weight == 0, 1.0, weight)
    share = kept_scale / weight
    if documents is not None:
        share = tl.where(edges[1] < 0, float("nan"), share)
    store_rows(out, strides[3], (b, h, first), queries, total * share[:, None], S)
    tl.store(record + row, peak / LOG2_E if S.raw else peak, mask=i < queries)
    tl.store(record + pairs.to(tl.int64) * queries + row, tl.log(weight), mask=i < queries)
