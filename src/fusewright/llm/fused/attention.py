"""Attention for one new token per row: QK norm, RoPE, the cache write and split-KV attention.

A block serves all query heads of one KV head, so the cache is read once. The tiles of the cache are
dealt out to `splits` blocks, as many as fill the GPU; the grid is fixed, and blocks with no tile only
read some of the MLP's weights ahead. The first tile is fetched before waiting for the projections. The new
token joins from registers, so no block reads what another has just written to the cache.

A second, tiny launch merges the splits. Leaving that to the last block to finish measured no faster on
an H100 at 256 positions, and 7% slower for the whole step at 8,300.

A row's cache is found through a table of addresses, which lets it grow or change hands under a
captured graph. q and k are rounded once, after the rotation; partial results stay float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.llm.config import ModelConfig
from fusewright.llm.fused.softmax import NOTHING, absorb, load_tile
from fusewright.ops.common.prefetch import prefetch_weight
from fusewright.ops.rope.kernels import rotate_half_indices
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, pdl_launch_dependents, pdl_wait
from fusewright.runtime.layout import clamp, mma_size, next_power_of_2
from fusewright.runtime.target import Target

MERGE_WIDTH = tl.constexpr(16)  # channels per block of the merge


class Heads(NamedTuple):
    """The shape of attention, and how it is cut into blocks."""

    query: int
    kv: int
    size: int
    padded_size: int
    group: int  # query heads per KV head
    padded_group: int
    tile: int  # positions
    max_splits: int
    warps: int
    use_pdl: bool


def config(model: ModelConfig, rows: int, dtype: torch.dtype, target: Target) -> Heads:
    size, group = mma_size(model.head_dim), model.heads // model.kv_heads
    # Alone, a row does best when a split is one large tile, all of it fetched before the wait. In a
    # batch such blocks crowd out the projections around them.
    warps = 8 if rows == 1 and target.shared_memory > 2**17 else 4
    tile = 16 if dtype.itemsize == 4 else warps * 16 * 128 // max(size, 128)
    return Heads(
        query=model.heads,
        kv=model.kv_heads,
        size=model.head_dim,
        padded_size=size,
        group=group,
        padded_group=mma_size(group),
        tile=tile,
        max_splits=next_power_of_2(split_count(min(rows, 2), model.kv_heads, target)),
        warps=warps,
        use_pdl=target.supports_pdl,
    )


def split_count(rows: int, kv_heads: int, target: Target) -> int:
    return clamp(target.num_sms // (rows * kv_heads), 1, 128)


@triton.jit(do_not_specialize=["window"])
def decode_attention_kernel(
    q: Pointer, k: Pointer, v: Pointer, q_norm: Pointer, k_norm: Pointer, waves: Pointer,
    positions: Pointer, caches: Pointer, partials: Pointer, weights: Pointer, gate: Pointer, up: Pointer,
    window: Scalar, scale: Scalar, eps: Scalar, H: Constants, AHEAD: Constants,
) -> None:  # fmt: skip
    pdl_launch_dependents(H.use_pdl)
    split, splits, head, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row).to(tl.int32)
    address, capacity = tl.load(caches + 2 * row), tl.load(caches + 2 * row + 1)
    first, working = _share_out(position, window, splits, H)
    if split >= working:
        prefetch_weight(gate, head * splits + split, H.kv * splits, AHEAD)
        prefetch_weight(up, head * splits + split, H.kv * splits, AHEAD)
        return
    if position < 0:  # a vacant row
        pdl_wait(H.use_pdl)
        return

    keys = tl.multiple_of(address.to(tl.pointer_type(k.dtype.element_ty)), 16) + head * capacity * H.size
    values = keys + capacity * (H.kv * H.size)
    start = first + split * H.tile
    early_k, early_v = load_tile(keys, values, start + tl.arange(0, H.tile), position, H.size, H.padded_size)
    g, d = tl.arange(0, H.padded_group)[:, None], tl.arange(0, H.padded_size)[None, :]
    q_gains, k_gains = _gains(q_norm, d, H), _gains(k_norm, d, H)

    pdl_wait(H.use_pdl)
    own, inside = (row * H.kv + head) * H.size, d < H.size
    heads = row * H.query + head * H.group + g
    cos = tl.load(waves + 2 * row * H.size + d, mask=inside, other=0.0)
    sin = tl.load(waves + (2 * row + 1) * H.size + d, mask=inside, other=0.0)
    q_pair, k_pair = _pair(q + heads * H.size, d, inside & (g < H.group), H), _pair(k + own, d, inside, H)
    new_v = tl.load(v + own + d, mask=inside, other=0.0)
    queries = _rotate(q_pair, q_gains, cos, sin, d, eps, q_norm is not None, H)
    new_k = _rotate(k_pair, k_gains, cos, sin, d, eps, k_norm is not None, H)

    # The first split starts from the new token, and stores it. The others start from nothing.
    leads = split == 0
    tl.store(keys + position.to(tl.int64) * H.size + d, new_k, mask=inside & leads)
    tl.store(values + position.to(tl.int64) * H.size + d, new_v, mask=inside & leads)
    score = tl.sum(queries.to(tl.float32) * new_k.to(tl.float32), 1) * scale
    weight = tl.zeros_like(score) + leads.to(tl.float32)
    state = (tl.where(leads, score, NOTHING), weight, weight[:, None] * new_v.to(tl.float32))
    state = absorb(
        state, queries, early_k, early_v, (start + tl.arange(0, H.tile) < position)[None, :], scale
    )
    for tile in range(start + splits * H.tile, position, splits * H.tile):
        seen = tile + tl.arange(0, H.tile)
        old_k, old_v = load_tile(keys, values, seen, position, H.size, H.padded_size)
        state = absorb(state, queries, old_k, old_v, (seen < position)[None, :], scale)

    highest, weight, total = state
    slot = heads * splits + split
    tl.store(partials + slot * H.size + d, total / weight[:, None], mask=inside & (g < H.group))
    tl.store(weights + slot, (highest + tl.log2(weight))[:, None], mask=g < H.group)


@triton.jit(do_not_specialize=["window", "splits"])
def merge_splits_kernel(
    positions: Pointer, partials: Pointer, weights: Pointer, out: Pointer, window: Scalar, splits: Scalar,
    H: Constants,
) -> None:  # fmt: skip
    """Average the splits' results, each weighted by its share of the softmax, which is given as a log."""
    pdl_launch_dependents(H.use_pdl)
    row = tl.program_id(2)
    head, d = (
        row * H.query + tl.program_id(1),
        tl.program_id(0) * MERGE_WIDTH + tl.arange(0, MERGE_WIDTH)[None, :],
    )
    _, working = _share_out(tl.load(positions + row).to(tl.int32), window, splits, H)
    split = tl.arange(0, H.max_splits)[:, None]
    slot, worked = head * splits + split, split < working
    pdl_wait(H.use_pdl)
    logs = tl.load(weights + slot, mask=worked, other=float("-inf"))
    parts = tl.load(partials + slot * H.size + d, mask=worked & (d < H.size), other=0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(
        out + head * H.size + d, tl.sum(shares * parts, 0, keep_dims=True) / tl.sum(shares), mask=d < H.size
    )


@triton.jit
def _share_out(position: Scalar, window: Scalar, splits: Scalar, H: Constants) -> tl.tuple:
    """The first position in the window, and the number of splits that have work."""
    first = tl.maximum(position + 1 - window, 0)
    return first, tl.minimum(tl.maximum(tl.cdiv(position - first, H.tile), 1), splits)


@triton.jit
def _pair(head: Pointer, d: Block, inside: Block, H: Constants) -> tl.tuple:
    """Each channel of a head, and the channel that RoPE pairs it with."""
    other, _ = rotate_half_indices(d, H.size)
    return tl.load(head + d, mask=inside, other=0.0), tl.load(head + other, mask=inside, other=0.0)


@triton.jit
def _gains(norm: Pointer, d: Block, H: Constants) -> tl.tuple:
    return (1.0, 1.0) if norm is None else _pair(norm, d, d < H.size, H)


@triton.jit
def _rotate(
    pair: tl.tuple, gains: tl.tuple, cos: Block, sin: Block, d: Block, eps: Scalar,
    NORMALISE: tl.constexpr, H: Constants,
) -> Block:  # fmt: skip
    own, partner = pair[0].to(tl.float32), pair[1].to(tl.float32)
    _, sign = rotate_half_indices(d, H.size)
    rotated = own * gains[0] * cos + sign * partner * gains[1] * sin
    if NORMALISE:
        rotated *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / H.size + eps)
    return rotated.to(pair[0].dtype)
