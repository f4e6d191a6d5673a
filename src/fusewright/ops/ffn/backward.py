"""The feed-forward block's gradients, with the hidden layer computed again on the chip.

With z = x @ w1.T + b1, a = activation(z) and dz = (grad @ w2) · slope(z):

    dx = dz @ w1          dw1 = dz.T @ x          dw2 = grad.T @ a

dx sums over hidden units and the others over tokens, so each sum has its own kernel, and no sum needs
an atomic: the results are the same on every run. The tokens are split among as many blocks as fill the
GPU, and a last launch adds up their float32 sums and rounds once. a and dz are rounded for the products.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import activate_with_slope
from fusewright.ops.common.sums import adder
from fusewright.ops.ffn import tiles
from fusewright.ops.ffn.tiles import add_splits, join_splits, load_rows, load_units, store_rows
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.op import Function


@triton.jit(do_not_specialize=["rows"])
def ffn_input_gradient_kernel(
    grad: Pointer, x: Pointer, w1: Pointer, b1: Pointer, w2: Pointer, carried: Pointer, out: Pointer,
    sums: Pointer, rows: Scalar, S: Constants, TILE: Constants, KIND: Constants,
) -> None:  # fmt: skip
    block, split, ticket = join_splits(sums, S.padded_inputs, TILE)
    m = block_indices(block, TILE.rows)
    tokens = load_rows(x, m, rows, S.inputs, S.padded_inputs)
    upstream = load_rows(grad, m, rows, S.outputs, S.padded_outputs)
    total = tl.zeros((TILE.rows, S.padded_inputs), tl.float32)
    for start in tl.range(split * TILE.units, S.hidden, TILE.splits * TILE.units, num_stages=TILE.stages):
        first, bias, second = load_units(w1, b1, w2, start + tl.arange(0, TILE.units), S)
        before = dot(tokens, tl.trans(first), None, TILE.precision) + bias[None, :]
        inner = dot(upstream, second, None, TILE.precision) * activate_with_slope(before, KIND)[1]
        total = dot(inner.to(tokens.dtype), first, total, TILE.precision)
    last, total = add_splits(total, sums, ticket, TILE)
    if last:
        if carried is not None:
            total += load_rows(carried, m, rows, S.inputs, S.padded_inputs)
        store_rows(out, m, rows, S.inputs, total)


@triton.jit(do_not_specialize=["rows"])
def ffn_weight_gradients_kernel(
    grad: Pointer, x: Pointer, w1: Pointer, b1: Pointer, w2: Pointer, sums: Pointer, rows: Scalar,
    FIRST: tl.constexpr, SECOND: tl.constexpr, S: Constants, TILE: Constants, KIND: Constants,
) -> None:  # fmt: skip
    """One split's sums for the FIRST layer, the SECOND or both, laid out as dw1, dw2, db1."""
    blocks: tl.constexpr = (S.hidden + TILE.units - 1) // TILE.units
    block, split, splits = tl.program_id(0) % blocks, tl.program_id(0) // blocks, tl.num_programs(0) // blocks
    h = block * TILE.units + tl.arange(0, TILE.units)
    first, bias, second = load_units(w1, b1, w2, h, S)
    second = tl.trans(second)

    # Everything here has hidden units as its rows, so that no result has to be transposed for a product.
    for_w1 = tl.zeros((TILE.units, S.padded_inputs), tl.float32)
    for_w2 = tl.zeros((TILE.units, S.padded_outputs), tl.float32)
    for_b1 = tl.zeros((TILE.units,), tl.float32)
    for tile in range(split, tl.cdiv(rows, TILE.rows), splits):
        m = block_indices(tile, TILE.rows)
        tokens = load_rows(x, m, rows, S.inputs, S.padded_inputs)
        upstream = load_rows(grad, m, rows, S.outputs, S.padded_outputs)
        before = dot(first, tl.trans(tokens), None, TILE.precision) + bias[:, None]
        if FIRST:
            inner = dot(second, tl.trans(upstream), None, TILE.precision)
        after, slope = activate_with_slope(before, KIND)
        if SECOND:
            for_w2 = dot(after.to(tokens.dtype), upstream, for_w2, TILE.precision)
        if FIRST:
            inner *= slope
            for_b1 += tl.sum(inner, 1)
            for_w1 = dot(inner.to(tokens.dtype), tokens, for_w1, TILE.precision)

    h = h.to(tl.int64)
    sums += split.to(tl.int64) * (S.hidden * (S.inputs + S.outputs + 1))
    if FIRST:
        store_rows(sums, h, S.hidden, S.inputs, for_w1)
        tl.store(sums + S.hidden * (S.inputs + S.outputs) + h, for_b1, mask=h < S.hidden)
    if SECOND:
        e = block_indices(0, S.padded_outputs)[None, :]
        inside = (h < S.hidden)[:, None] & (e < S.outputs)
        tl.store(sums + S.hidden * S.inputs + e * S.hidden + h[:, None], for_w2, mask=inside)


def plan_input(grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, _: Any, activation: str) -> Function:
    layout = tiles.Layout(tiles.input_tile, x, w1, b1, w2, activation)
    launch = layout.launcher(ffn_input_gradient_kernel, layout.row_blocks * layout.tile.splits)
    new_out, new_sums = allocator(x.shape, x.dtype, x.device), layout.new_sums(layout.sizes.padded_inputs)

    def run(grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, carried: Any, _: str) -> Tensor:
        out = new_out()
        launch(
            grad.contiguous(),
            x.contiguous(),
            w1,
            b1,
            w2,
            None if carried is None else carried.contiguous(),
            out,
            new_sums(),
        )
        return out

    return run


def plan_weights(grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, activation: str) -> Function:
    device, layout = x.device, tiles.Layout(tiles.weights_tile, x, w1, b1, w2, activation)
    blocks = cdiv(len(w1), layout.tile.units)
    resident = layout.target.num_sms * 8 // layout.tile.warps  # these blocks use every register they can
    splits = clamp(resident // max(blocks, 1), 1, max(layout.row_blocks, 1))
    # The sums of both layers fit in registers only up to width 128.
    parts = [(True, True)] if layout.width <= 128 else [(True, False), (False, True)]
    launches = [
        layout.launcher(ffn_weight_gradients_kernel, blocks * splits, FIRST=a, SECOND=b) for a, b in parts
    ]
    new_sums, add_up = adder(
        splits, [(shape, x.dtype) for shape in (w1.shape, w2.shape, w1.shape[:1])], device
    )

    def run(grad: Tensor, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, _: str) -> tuple[Tensor, ...]:
        grad, x, sums = grad.contiguous(), x.contiguous(), new_sums()
        for launch in launches:
            launch(grad, x, w1, b1, w2, sums)
        grad_w1, grad_w2, grad_b1 = add_up(sums)
        return grad_w1, grad_b1, grad_w2

    return run
