"""Attention for one new token per row: QK norm, RoPE, the KV cache write and split-KV attention.

A program serves all query heads of one KV head, so the cache is read once. Its tiles are dealt round-robin
to `num_splits` programs, as many as fill the GPU. The grid is fixed, and programs with no tile prefetch some
of the MLP's weights into L2. The first tile is loaded before the PDL wait. The new token joins from
registers, so no program reads what another has just written to the cache.

A second, tiny launch merges the splits. Leaving that to the last program to finish measured no faster on an
H100 at 256 positions, and 7% slower for the whole step at 8,300.

A row's cache is found through a table of addresses, which lets it grow or change hands under a captured
graph. q and k are rounded once, after RoPE, and the softmax weights to the cache's dtype for their matmul.
Scores are in base 2, and partial results stay float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.llm.models.spec import AttentionSpec
from fusewright.ops.common.prefetch import prefetch_weight
from fusewright.ops.rope.kernels import rotate_half_indices
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    dot,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import clamp, mma_size, next_power_of_2
from fusewright.runtime.target import Target

MERGE_BLOCK = tl.constexpr(16)  # channels per program of the merge
EMPTY_MAX = tl.constexpr(-1e30)  # the running maximum before any key; -inf would give inf - inf


class Config(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_d: int  # `head_dim`, padded
    group: int  # query heads per KV head
    block_g: int  # `group`, padded
    block_n: int  # positions in a tile
    max_splits: int
    num_warps: int
    use_pdl: bool


def config(spec: AttentionSpec, rows: int, dtype: torch.dtype, target: Target) -> Config:
    block_d, group = mma_size(spec.head_dim), spec.num_heads // spec.num_kv_heads
    # A single row does best when a split is one large tile, all of it loaded before the wait. In a batch
    # such CTAs crowd out the projections around them.
    num_warps = 8 if rows == 1 and target.shared_memory > 2**17 else 4
    return Config(
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_dim,
        block_d,
        group,
        block_g=mma_size(group),
        block_n=16 if dtype.itemsize == 4 else num_warps * 16 * 128 // max(block_d, 128),
        max_splits=next_power_of_2(split_count(min(rows, 2), spec.num_kv_heads, target)),
        num_warps=num_warps,
        use_pdl=target.supports_pdl,
    )


def split_count(rows: int, num_kv_heads: int, target: Target) -> int:
    return clamp(target.num_sms // (rows * num_kv_heads), 1, 128)


@triton.jit(do_not_specialize=["window"])
def decode_attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, q_norm: Pointer, k_norm: Pointer, cos_sin: Pointer,
    positions: Pointer, kv_caches: Pointer, partial_out: Pointer, partial_lse: Pointer,
    w_gate: Pointer, w_up: Pointer, window: Scalar, scale: Scalar, eps: Scalar,
    C: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    pdl_launch_dependents(C.use_pdl)
    split, num_splits, kv_head, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row).to(tl.int32)
    address, capacity = tl.load(kv_caches + 2 * row), tl.load(kv_caches + 2 * row + 1)
    first, active_splits = _split_range(position, window, num_splits, C)
    if split >= active_splits:
        prefetch_weight(w_gate, kv_head * num_splits + split, C.num_kv_heads * num_splits, PREFETCH)
        prefetch_weight(w_up, kv_head * num_splits + split, C.num_kv_heads * num_splits, PREFETCH)
        return
    if position < 0:  # a vacant row
        pdl_wait(C.use_pdl)
        return

    cache = tl.multiple_of(address.to(tl.pointer_type(k.dtype.element_ty)), 16)
    keys = cache + kv_head * capacity * C.head_dim
    values = keys + capacity * (C.num_kv_heads * C.head_dim)
    start = first + split * C.block_n
    first_k, first_v = _load_kv(keys, values, start + tl.arange(0, C.block_n), position, C)
    g, d = tl.arange(0, C.block_g)[:, None], tl.arange(0, C.block_d)[None, :]
    q_weight, k_weight = _load_norm_weight(q_norm, d, C), _load_norm_weight(k_norm, d, C)

    pdl_wait(C.use_pdl)
    kv_offset, mask_d = (row * C.num_kv_heads + kv_head) * C.head_dim, d < C.head_dim
    heads = row * C.num_heads + kv_head * C.group + g
    cos = tl.load(cos_sin + 2 * row * C.head_dim + d, mask=mask_d, other=0.0)
    sin = tl.load(cos_sin + (2 * row + 1) * C.head_dim + d, mask=mask_d, other=0.0)
    q_pair = _load_pair(q + heads * C.head_dim, d, mask_d & (g < C.group), C)
    k_pair = _load_pair(k + kv_offset, d, mask_d, C)
    new_v = tl.load(v + kv_offset + d, mask=mask_d, other=0.0)
    queries = _norm_rope(q_pair, q_weight, cos, sin, d, eps, q_norm is not None, C)
    new_k = _norm_rope(k_pair, k_weight, cos, sin, d, eps, k_norm is not None, C)

    # The first split caches the new token, and starts its softmax from it. The others start empty.
    is_first = split == 0
    tl.store(keys + position.to(tl.int64) * C.head_dim + d, new_k, mask=mask_d & is_first)
    tl.store(values + position.to(tl.int64) * C.head_dim + d, new_v, mask=mask_d & is_first)
    score = tl.sum(queries.to(tl.float32) * new_k.to(tl.float32), 1) * scale
    row_sum = tl.zeros_like(score) + is_first.to(tl.float32)
    state = (tl.where(is_first, score, EMPTY_MAX), row_sum, row_sum[:, None] * new_v.to(tl.float32))
    visible = (start + tl.arange(0, C.block_n) < position)[None, :]
    state = online_softmax_update(state, queries, first_k, first_v, visible, scale)
    for tile in range(start + num_splits * C.block_n, position, num_splits * C.block_n):
        n = tile + tl.arange(0, C.block_n)
        k_tile, v_tile = _load_kv(keys, values, n, position, C)
        state = online_softmax_update(state, queries, k_tile, v_tile, (n < position)[None, :], scale)

    row_max, row_sum, acc = state
    slot = heads * num_splits + split
    tl.store(partial_out + slot * C.head_dim + d, acc / row_sum[:, None], mask=mask_d & (g < C.group))
    tl.store(partial_lse + slot, (row_max + tl.log2(row_sum))[:, None], mask=g < C.group)


@triton.jit(do_not_specialize=["window", "num_splits"])
def merge_splits_kernel(
    positions: Pointer, partial_out: Pointer, partial_lse: Pointer, out: Pointer, window: Scalar,
    num_splits: Scalar, C: Constants,
) -> None:  # fmt: skip
    """Average the splits' outputs, each weighted by the exponential of its logsumexp."""
    pdl_launch_dependents(C.use_pdl)
    row = tl.program_id(2)
    head = row * C.num_heads + tl.program_id(1)
    d = tl.program_id(0) * MERGE_BLOCK + tl.arange(0, MERGE_BLOCK)[None, :]
    _, active_splits = _split_range(tl.load(positions + row).to(tl.int32), window, num_splits, C)
    split = tl.arange(0, C.max_splits)[:, None]
    slot, active = head * num_splits + split, split < active_splits
    pdl_wait(C.use_pdl)
    lse = tl.load(partial_lse + slot, mask=active, other=float("-inf"))
    parts = tl.load(partial_out + slot * C.head_dim + d, mask=active & (d < C.head_dim), other=0.0)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(weights * parts, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + head * C.head_dim + d, merged, mask=d < C.head_dim)


@triton.jit
def online_softmax_update(
    state: tl.tuple, q: Block, k: Block, v: Block, visible: Block, scale: Scalar
) -> tl.tuple:
    """Fold one tile into `(row_max, row_sum, acc)`."""
    row_max, row_sum, acc = state
    scores = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    alpha, p = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
    return new_max, row_sum * alpha + tl.sum(p, 1), dot(p.to(v.dtype), v, acc * alpha[:, None])


@triton.jit
def _split_range(position: Scalar, window: Scalar, num_splits: Scalar, C: Constants) -> tl.tuple:
    """The first position in the window, and the number of splits that have work."""
    first = tl.maximum(position + 1 - window, 0)
    return first, tl.minimum(tl.maximum(tl.cdiv(position - first, C.block_n), 1), num_splits)


@triton.jit
def _load_kv(keys: Pointer, values: Pointer, n: Block, end: Scalar, C: Constants) -> tl.tuple:
    """Positions from `end` on were never written, so they are not read."""
    d = tl.arange(0, C.block_d)[None, :]
    offsets, mask = n[:, None].to(tl.int64) * C.head_dim + d, (n < end)[:, None] & (d < C.head_dim)
    return tl.load(keys + offsets, mask=mask, other=0.0), tl.load(values + offsets, mask=mask, other=0.0)


@triton.jit
def _load_pair(head: Pointer, d: Block, mask: Block, C: Constants) -> tl.tuple:
    """Each channel of a head, and the channel that RoPE pairs it with."""
    other, _ = rotate_half_indices(d, C.head_dim)
    return tl.load(head + d, mask=mask, other=0.0), tl.load(head + other, mask=mask, other=0.0)


@triton.jit
def _load_norm_weight(weight: Pointer, d: Block, C: Constants) -> tl.tuple:
    return (1.0, 1.0) if weight is None else _load_pair(weight, d, d < C.head_dim, C)


@triton.jit
def _norm_rope(
    pair: tl.tuple, weights: tl.tuple, cos: Block, sin: Block, d: Block, eps: Scalar, NORM: tl.constexpr,
    C: Constants,
) -> Block:  # fmt: skip
    x, partner = pair[0].to(tl.float32), pair[1].to(tl.float32)
    _, sign = rotate_half_indices(d, C.head_dim)
    rotated = x * weights[0] * cos + sign * partner * weights[1] * sin
    if NORM:
        rotated *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / C.head_dim + eps)
    return rotated.to(pair[0].dtype)
