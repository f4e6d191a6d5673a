"""Loads of weight tiles in the split form of `fp16x3`.

The forward pass splits them on the fly, so that it stays one launch. The backward pass uses each matrix twice
per tile of points, and its code must fit the instruction cache, so `split_weights_kernel` splits them all
beforehand. `presplit` is that kernel's output, `(terms, scales)`, or None to split on the fly.
"""

import triton
import triton.language as tl

from fusewright.ops.common.fp16x3 import absmax, split_fp16
from fusewright.runtime.language import Block, Constants, Pointer, Scalar


@triton.jit
def first_weight_offsets(tile: Scalar, SHAPE: Constants, CFG: Constants) -> tl.tuple:
    """Offsets and mask. Tiles 2k and 2k + 1 multiply the sines and the cosines of frequency tile k."""
    offs_h = tl.arange(0, SHAPE.padded_hidden)[:, None]
    offs_f = tl.arange(0, CFG.block_f)[None, :] + tile // 2 * CFG.block_f
    offsets = (offs_h * 2 + tile % 2) * SHAPE.num_freqs + offs_f
    return offsets, (offs_h < SHAPE.hidden_size) & (offs_f < SHAPE.num_freqs)


@triton.jit
def hidden_weight_offsets(layer: Scalar, SHAPE: Constants) -> tl.tuple:
    offs_h = tl.arange(0, SHAPE.padded_hidden)
    offsets = (offs_h[:, None] + layer * SHAPE.hidden_size) * SHAPE.hidden_size + offs_h[None, :]
    return offsets, (offs_h[:, None] < SHAPE.hidden_size) & (offs_h[None, :] < SHAPE.hidden_size)


@triton.jit
def load_first_weight(
    weight: Pointer, presplit: tl.tuple, tile: Scalar, SHAPE: Constants, CFG: Constants
) -> tl.tuple:
    if presplit is None:
        offsets, mask = first_weight_offsets(tile, SHAPE, CFG)
        return _load_and_split(weight + offsets, mask)
    else:
        return _load_presplit(presplit, tile + (SHAPE.depth - 1), CFG.block_f, SHAPE, CFG)


@triton.jit
def load_hidden_weight(
    weight: Pointer, presplit: tl.tuple, layer: Scalar, SHAPE: Constants, CFG: Constants
) -> tl.tuple:
    if presplit is None:
        offsets, mask = hidden_weight_offsets(layer, SHAPE)
        return _load_and_split(weight + offsets, mask)
    else:
        return _load_presplit(presplit, layer, SHAPE.padded_hidden, SHAPE, CFG)


@triton.jit
def split_weights_kernel(
    first_weight: Pointer, hidden_weight: Pointer, presplit: tl.tuple, SHAPE: Constants, CFG: Constants
) -> None:
    """One program per slot of `presplit`: the hidden layers, followed by the tiles of the first layer."""
    slot = tl.program_id(0)
    if slot < SHAPE.depth - 1:
        _store_presplit(presplit, slot, load_hidden_weight(hidden_weight, None, slot, SHAPE, CFG), SHAPE, CFG)
    else:
        tile = slot - (SHAPE.depth - 1)
        _store_presplit(presplit, slot, load_first_weight(first_weight, None, tile, SHAPE, CFG), SHAPE, CFG)


@triton.jit
def _load_and_split(ptrs: Pointer, mask: Block) -> tl.tuple:
    weight = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    return split_fp16(weight, absmax(weight))


@triton.jit
def _slot_ptrs(
    terms: Pointer, slot: Scalar, N_COLS: tl.constexpr, SHAPE: Constants, CFG: Constants
) -> tl.tuple:
    TERM_NUMEL: tl.constexpr = SHAPE.padded_hidden * max(SHAPE.padded_hidden, CFG.block_f)
    hi_ptrs = (
        terms
        + slot * (2 * TERM_NUMEL)
        + tl.arange(0, SHAPE.padded_hidden)[:, None] * N_COLS
        + tl.arange(0, N_COLS)[None, :]
    )
    return hi_ptrs, hi_ptrs + TERM_NUMEL


@triton.jit
def _load_presplit(
    presplit: tl.tuple, slot: Scalar, N_COLS: tl.constexpr, SHAPE: Constants, CFG: Constants
) -> tl.tuple:
    terms, scales = presplit
    hi_ptrs, lo_ptrs = _slot_ptrs(terms, slot, N_COLS, SHAPE, CFG)
    return tl.load(hi_ptrs), tl.load(lo_ptrs), tl.load(scales + slot)


@triton.jit
def _store_presplit(
    presplit: tl.tuple, slot: Scalar, weight: tl.tuple, SHAPE: Constants, CFG: Constants
) -> None:
    terms, scales = presplit
    hi, lo, scale = weight
    hi_ptrs, lo_ptrs = _slot_ptrs(terms, slot, hi.shape[1], SHAPE, CFG)
    tl.store(hi_ptrs, hi)
    tl.store(lo_ptrs, lo)
    tl.store(scales + slot, scale)
