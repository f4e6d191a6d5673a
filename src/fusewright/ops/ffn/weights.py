"""Tiles of the FFN's weights, as operands. For many tokens, float32 weights are split once, in advance."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.ffn.operands import as_operand
from fusewright.ops.ffn.tiles import Tiling
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv


@triton.jit
def load_weights(
    w1: Pointer, b1: Pointer, w2: Pointer, offs_n: Block, SHAPE: Constants, CFG: Constants
) -> tl.tuple:
    """Return the operand `w1[offs_n]`, `b1[offs_n]` in float32, and the operand `w2.T[offs_n]`.

    With `CFG.presplit` the pointers are those that `weight_splitter` gives.
    """
    if CFG.presplit:
        bias, w1_scales, w2_scales = vector_pointers(b1, offs_n, SHAPE, CFG)
        w1_tile = _load_split(w1, w1_scales, offs_n, SHAPE.padded_in)
        return w1_tile, tl.load(bias), _load_split(w2, w2_scales, offs_n, SHAPE.padded_out)
    else:
        w1_tile, bias, w2_tile = _load_plain(w1, b1, w2, offs_n, SHAPE)
        return as_operand(w1_tile, CFG), bias, as_operand(w2_tile, CFG)


@triton.jit
def _load_plain(w1: Pointer, b1: Pointer, w2: Pointer, offs_n: Block, SHAPE: Constants) -> tl.tuple:
    """Out of bounds they are zero. Every activation maps 0 to 0, so the padding contributes nothing."""
    N: tl.constexpr = SHAPE.intermediate_size
    W1_EXTENT: tl.constexpr = N * SHAPE.w1_row_stride + SHAPE.in_features * SHAPE.w1_col_stride
    W2_EXTENT: tl.constexpr = SHAPE.out_features * SHAPE.w2_row_stride + N * SHAPE.w2_col_stride
    offs_in, offs_out = tl.arange(0, SHAPE.padded_in)[None, :], tl.arange(0, SHAPE.padded_out)[:, None]
    if max(W1_EXTENT, W2_EXTENT) >= 2**30:
        offs_n, offs_in, offs_out = offs_n.to(tl.int64), offs_in.to(tl.int64), offs_out.to(tl.int64)
    mask_n = tl.full(offs_n.shape, True, tl.int1) if N % offs_n.shape[0] == 0 else offs_n < N
    w1_tile = tl.load(
        w1 + offs_n[:, None] * SHAPE.w1_row_stride + offs_in * SHAPE.w1_col_stride,
        mask=mask_n[:, None] & (offs_in < SHAPE.in_features),
        other=0.0,
    )
    w2_tile = tl.load(
        w2 + offs_out * SHAPE.w2_row_stride + offs_n[None, :] * SHAPE.w2_col_stride,
        mask=mask_n[None, :] & (offs_out < SHAPE.out_features),
        other=0.0,
    )
    bias = tl.zeros(offs_n.shape, tl.float32)
    if b1 is not None:
        bias = tl.load(b1 + offs_n * SHAPE.b1_stride, mask=mask_n, other=0.0).to(tl.float32)
    return w1_tile, bias, tl.trans(w2_tile)


@triton.jit
def vector_pointers(vectors: Pointer, offs_n: Block, SHAPE: Constants, CFG: Constants) -> tl.tuple:
    """The rows of `vectors` are b1, and the scales of w1 and of w2.T. Each is padded to whole tiles."""
    PADDED_N: tl.constexpr = (SHAPE.intermediate_size + CFG.block_n - 1) // CFG.block_n * CFG.block_n
    return vectors + offs_n, vectors + PADDED_N + offs_n, vectors + 2 * PADDED_N + offs_n


@triton.jit
def _load_split(terms: Pointer, scales: Pointer, offs_n: Block, COLS: tl.constexpr) -> tl.tuple:
    terms += offs_n[:, None].to(tl.int64) * (2 * COLS) + tl.arange(0, COLS)[None, :]
    return tl.load(terms), tl.load(terms + COLS), tl.load(scales)


@triton.jit
def _store_split(terms: Pointer, scales: Pointer, offs_n: Block, rows: tl.tuple) -> None:
    hi, lo, scale = rows
    terms += offs_n[:, None].to(tl.int64) * (2 * hi.shape[1]) + tl.arange(0, hi.shape[1])[None, :]
    tl.store(terms, hi)
    tl.store(terms + hi.shape[1], lo)
    tl.store(scales, scale)


@triton.jit
def ffn_split_weights_kernel(
    w1: Pointer, b1: Pointer, w2: Pointer, w1_terms: Pointer, vectors: Pointer, w2_terms: Pointer,
    SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    offs_n = tl.program_id(0) * CFG.block_n + tl.arange(0, CFG.block_n)
    w1_tile, bias, w2_tile = _load_plain(w1, b1, w2, offs_n, SHAPE)
    biases, w1_scales, w2_scales = vector_pointers(vectors, offs_n, SHAPE, CFG)
    tl.store(biases, bias)
    _store_split(w1_terms, w1_scales, offs_n, as_operand(w1_tile, CFG))
    _store_split(w2_terms, w2_scales, offs_n, as_operand(w2_tile, CFG))


def weight_splitter(tiling: Tiling) -> Callable[[Tensor, Any, Tensor], tuple[Tensor, ...]]:
    """A function from `(w1, b1, w2)` to what `load_weights` takes in their place under `presplit`."""
    shape, config, device = tiling.shape, tiling.config, tiling.device
    num_n_tiles = cdiv(shape.intermediate_size, config.block_n)
    N = num_n_tiles * config.block_n
    launch = Launch(ffn_split_weights_kernel, (num_n_tiles,), device, SHAPE=shape, CFG=config, num_warps=8)
    new_w1_terms = allocator((N, 2, shape.padded_in), torch.float16, device)
    new_vectors = allocator((3, N), torch.float32, device)
    new_w2_terms = allocator((N, 2, shape.padded_out), torch.float16, device)

    def split(w1: Tensor, b1: Any, w2: Tensor) -> tuple[Tensor, ...]:
        results = new_w1_terms(), new_vectors(), new_w2_terms()
        launch(w1, b1, w2, *results)
        return results

    return split
