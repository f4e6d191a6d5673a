"""Attention one tile of the cache at a time, as the decode kernel does it.

The running state of a block of queries is (highest score, sum of weights, weighted sum of values), all
float32. Scores are in base 2. The weights are rounded to the cache's dtype for their product.
"""

import math

import triton
import triton.language as tl

from fusewright.runtime.language import Block, Pointer, Scalar, dot

NOTHING = tl.constexpr(-1e30)  # the highest score before any key; -inf would give inf - inf


def score_scale(head_dim: int) -> float:
    return math.log2(math.e) / math.sqrt(head_dim)


@triton.jit
def load_tile(
    keys: Pointer, values: Pointer, positions: Block, end: Scalar, D: tl.constexpr, PADDED: tl.constexpr
) -> tl.tuple:
    """Keys and values of one head. Those from `end` on were never written, so they are not read."""
    d = tl.arange(0, PADDED)[None, :]
    offsets, inside = positions[:, None].to(tl.int64) * D + d, (positions < end)[:, None] & (d < D)
    return tl.load(keys + offsets, mask=inside, other=0.0), tl.load(values + offsets, mask=inside, other=0.0)


@triton.jit
def absorb(state: tl.tuple, q: Block, k: Block, v: Block, visible: Block, scale: Scalar) -> tl.tuple:
    highest, weight, total = state
    scores = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_highest = tl.maximum(highest, tl.max(scores, 1))
    fade, weights = tl.exp2(highest - new_highest), tl.exp2(scores - new_highest[:, None])
    return new_highest, weight * fade + tl.sum(weights, 1), dot(weights.to(v.dtype), v, total * fade[:, None])
