"""out = residual + dropout(activation(x @ w1.T + b1) @ w2.T + b2), in one launch.

A block keeps its rows of x and of the output on the chip and walks through the hidden units, a tile at
a time. So x is read once and the output written once; at 128 → 512, PyTorch moves ten times as much.
When the tokens are too few to fill the GPU, several blocks share their hidden units, and the last to end
adds up. Sums are float32. The hidden layer is rounded to the input's dtype once, after the activation.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import activate
from fusewright.ops.dropout_add.kernels import drop
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.ops.ffn import tiles
from fusewright.ops.ffn.tiles import add_splits, join_splits, load_rows, load_units, store_rows
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.op import Function


@triton.jit(do_not_specialize=["rows", "threshold"])
def ffn_kernel(
    x: Pointer, w1: Pointer, b1: Pointer, w2: Pointer, b2: Pointer, residual: Pointer, seed: Pointer,
    out: Pointer, sums: Pointer, rows: Scalar, threshold: Scalar, scale: Scalar,
    SKIP: tl.constexpr, B2_STEP: tl.constexpr, S: Constants, TILE: Constants, KIND: Constants,
) -> None:  # fmt: skip
    block, split, ticket = join_splits(sums, S.padded_outputs, TILE)
    m, e = block_indices(block, TILE.rows), tl.arange(0, S.padded_outputs)
    tokens = load_rows(x, m, rows, S.inputs, S.padded_inputs)
    total = tl.zeros((TILE.rows, S.padded_outputs), tl.float32)
    if b2 is not None:
        total += tl.load(b2 + e * B2_STEP, mask=e < S.outputs)[None, :]
    if seed is None:  # now, while x is on its way: 6% quicker than afterwards
        total = _add_residual(total, tokens, residual, m, rows, SKIP, S)
    total = tl.where(split == 0, total, 0.0)

    if TILE.turned:
        total = tl.trans(total)
    for start in tl.range(split * TILE.units, S.hidden, TILE.splits * TILE.units, num_stages=TILE.stages):
        first, bias, second = load_units(w1, b1, w2, start + tl.arange(0, TILE.units), S)
        if TILE.turned:
            before = dot(first, tl.trans(tokens), None, TILE.precision) + bias[:, None]
            total = dot(second, activate(before, KIND).to(tokens.dtype), total, TILE.precision)
        else:
            before = dot(tokens, tl.trans(first), None, TILE.precision) + bias[None, :]
            total = dot(activate(before, KIND).to(tokens.dtype), tl.trans(second), total, TILE.precision)
    if TILE.turned:
        total = tl.trans(total)

    last, total = add_splits(total, sums, ticket, TILE)
    if last:
        if seed is not None:
            total = drop(total, seed, m, e, threshold, scale)
            total = _add_residual(total, tokens, residual, m, rows, SKIP, S)
        store_rows(out, m, rows, S.outputs, total)


@triton.jit
def _add_residual(
    total: Block, tokens: Block, residual: Pointer, m: Block, rows: Scalar, SKIP: tl.constexpr, S: Constants
) -> Block:
    if SKIP:
        total += tokens
    elif residual is not None:
        total += load_rows(residual, m, rows, S.outputs, S.padded_outputs)
    return total


def plan(
    x: Tensor,
    w1: Tensor,
    b1: Any,
    w2: Tensor,
    b2: Any,
    residual: Any,
    _: Any,
    skip: bool,
    activation: str,
    p: float,
) -> Function:
    threshold, scale = threshold_and_scale(p)
    layout = tiles.Layout(tiles.forward_tile, x, w1, b1, w2, activation)
    step = 0 if b2 is None else b2.stride(0)
    blocks = layout.row_blocks * layout.tile.splits
    launch = layout.launcher(ffn_kernel, blocks, threshold=threshold, scale=scale, SKIP=skip, B2_STEP=step)
    new_sums = layout.new_sums(layout.sizes.padded_outputs)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    new_out = allocator((*x.shape[:-1], len(w2)), dtype, x.device)
    strided = not x.is_contiguous() or (residual is not None and not residual.is_contiguous())

    def run(
        x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, residual: Any, seed: Any, *_: object
    ) -> Tensor:
        if strided:
            x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        out = new_out()
        launch(x, w1, b1, w2, b2, residual, seed, out, new_sums())
        return out

    return run
