"""The gradients of `fourier_derivatives`, with the jets computed again.

A block runs its points forward, keeping each layer's jet in a scratch area that it reuses and the L2
cache holds, and then goes back through the layers. So memory does not grow with the points. Each block
sums gradients in a row of its own, which a last launch adds up: the same bits on every run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.sums import adder
from fusewright.ops.fourier_derivatives.halves import largest, product, split, transposed
from fusewright.ops.fourier_derivatives.jets import (
    TWO_PI,
    Layout,
    Tile,
    activate,
    feature_jets,
    first_layer,
    hidden_layer,
    load_row,
    load_wide,
    multiply,
    split_jet,
)
from fusewright.ops.fourier_derivatives.weights import (
    first_layer_tile,
    first_matrix,
    hidden_layer_tile,
    hidden_matrix,
    split_weights_kernel,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, grads_or_empty
from fusewright.runtime.op import Function


def backward_tile(width: int, each: float) -> Tile:
    if width > 64:
        return Tile(16 if each <= 16 else 32, 32, 8)
    return Tile(16, 64, 4)  # 32 points would spill registers and outgrow the instruction cache


# Every loop turns hoisting off: the addresses that would be kept cost more registers than there are.
@triton.jit(do_not_specialize=["points"])
def fourier_derivatives_backward_kernel(
    upstream: tl.tuple, x: Pointer, b: Pointer, layers: tl.tuple, ready: tl.tuple, scratch: Pointer,
    sums: Pointer, x_sums: Pointer, points: Scalar, S: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """`x_sums[axis]` must be zeros, and gets a share of x's gradient. If it is None, b gets none either."""
    first, _, hidden, _, last, _ = layers
    JET: tl.constexpr = 3 * S.padded * TILE.points
    scratch += tl.program_id(0).to(tl.int64) * (S.depth - 1) * JET
    row = _cleared_row(sums, S)
    for_first, for_first_bias, for_hidden, for_hidden_bias, for_last, for_last_bias, for_b = row

    tasks = tl.cdiv(points, TILE.points) * S.inputs
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        axis, p = tl.cast(task, tl.int32) % S.inputs, block_indices(task // S.inputs, TILE.points)[:, None]
        live = p < points
        jet = first_layer(x, b, layers, ready, p, live, axis, S, TILE)
        for i in tl.range(S.depth - 1, disable_licm=True):
            _keep(scratch + i * JET, jet, S, TILE)
            jet = hidden_layer(jet, layers, ready, i, S, TILE)
        tl.debug_barrier()  # the threads that read a jet back may not be those that kept it

        after, slopes = activate(jet, S)
        grad = _through_last(upstream, after, last, for_last, for_last_bias, p, live, axis, S)
        grad = _through_activation(grad, jet, slopes)
        for done in tl.range(S.depth - 1, disable_licm=True):
            i = S.depth - 2 - done
            jet = _kept(scratch + i * JET, S, TILE)
            place, inside = hidden_layer_tile(i, S)
            after, slopes = activate(jet, S)
            _add_units(for_hidden_bias + i * S.width, grad[0], S)
            terms = _split_gradient(grad)
            _add(for_hidden + place, _outer(terms, after), inside)
            matrix = hidden_matrix(hidden, ready, i, S, TILE)
            grad = _through_activation(multiply(terms, matrix, None), jet, slopes)

        _add_units(for_first_bias, grad[0], S)
        terms = _split_gradient(grad)
        for k in tl.range(tl.cdiv(S.frequencies, TILE.frequencies), disable_licm=True):
            f = tl.arange(0, TILE.frequencies)[None, :] + k * TILE.frequencies
            sines, cosines, rate = feature_jets(x, b, p, live, f, axis, S)
            columns, exists = first_layer_tile(2 * k, S, TILE)
            _add(for_first + columns, _outer(terms, sines), exists)
            _add(for_first + columns + S.frequencies, _outer(terms, cosines), exists)
            if x_sums is not None:
                for_sin = multiply(terms, first_matrix(first, ready, 2 * k, S, TILE), None)
                for_cos = multiply(terms, first_matrix(first, ready, 2 * k + 1, S, TILE), None)
                for_phase, for_rate = _through_features(for_sin, for_cos, sines[0], cosines[0], rate)
                for d in range(S.inputs):
                    entry, known = f + d * S.frequencies, f < S.frequencies
                    for_x = tl.sum(for_phase * load_wide(b + entry, known), 1, keep_dims=True)
                    _add(x_sums + (p + axis * points.to(tl.int64)) * S.inputs + d, for_x, live)
                    share = for_phase * load_wide(x + p * S.inputs + d, live) + tl.where(
                        axis == d, for_rate, 0.0
                    )
                    _add(for_b + entry, tl.sum(share, 0, keep_dims=True), known)
        tl.debug_barrier()


@triton.jit
def _cleared_row(sums: Pointer, S: Constants) -> tl.tuple:
    """Zero this block's row of `sums`, and return where in it each weight and bias begins, and then b."""
    UNITS: tl.constexpr = (S.depth - 1) * S.width
    FIRST: tl.constexpr = S.width * 2 * S.frequencies
    HIDDEN: tl.constexpr = FIRST + S.width
    LAST: tl.constexpr = HIDDEN + UNITS * (S.width + 1)
    B: tl.constexpr = LAST + S.outputs * (S.width + 1)
    ROW: tl.constexpr = (B + S.inputs * S.frequencies + 15) // 16 * 16
    row = sums + tl.program_id(0).to(tl.int64) * ROW
    for start in range(0, ROW, 1024):
        i = tl.arange(0, 1024) + start
        tl.store(row + i, 0.0, mask=i < ROW)
    return row, row + FIRST, row + HIDDEN, row + (LAST - UNITS), row + LAST, row + (B - S.outputs), row + B


@triton.jit
def _through_last(
    upstream: tl.tuple, jet: tl.tuple, weight: Pointer, for_weight: Pointer, for_bias: Pointer, p: Block,
    live: Block, axis: Scalar, S: Constants,
) -> tl.tuple:  # fmt: skip
    """Sum the output layer's gradients, and return that of its input. The value's counts for one axis."""
    for_value, for_first, for_second = tl.zeros_like(jet[0]), tl.zeros_like(jet[0]), tl.zeros_like(jet[0])
    for output in range(S.outputs):
        place, row = p * S.outputs + output, load_row(weight + output * S.width, S)
        u = load_wide(upstream[0] + place, live & (axis == 0))
        du = load_wide(upstream[1] + place * S.inputs + axis, live)
        d2u = load_wide(upstream[2] + place * S.inputs + axis, live)
        _add_units(for_weight + output * S.width, u * jet[0] + du * jet[1] + d2u * jet[2], S)
        _add(for_bias + output, tl.sum(u), None)
        for_value, for_first, for_second = (
            for_value + row * u,
            for_first + row * du,
            for_second + row * d2u,
        )
    return for_value, for_first, for_second


@triton.jit
def _through_activation(grad: tl.tuple, jet: tl.tuple, slopes: tl.tuple) -> tl.tuple:
    _, first, second = jet
    slope, curve, third = slopes
    return (
        slope * grad[0] + curve * (first * grad[1] + second * grad[2]) + third * first * first * grad[2],
        slope * grad[1] + 2 * curve * first * grad[2],
        slope * grad[2],
    )


@triton.jit
def _through_features(for_sin: tl.tuple, for_cos: tl.tuple, sin: Block, cos: Block, rate: Block) -> tl.tuple:
    """The gradients of the phases and of their rates, each counted in turns."""
    along_sin = for_sin[0] - rate * (for_cos[1] + rate * for_sin[2])
    along_cos = for_cos[0] + rate * (for_sin[1] - rate * for_cos[2])
    for_rate = cos * (for_sin[1] - 2 * rate * for_cos[2]) - sin * (for_cos[1] + 2 * rate * for_sin[2])
    return (cos * along_sin - sin * along_cos) * TWO_PI, for_rate * TWO_PI


@triton.jit
def _split_gradient(grad: tl.tuple) -> tl.tuple:
    ends, middle = tl.split(largest(tl.join(tl.join(grad[0], grad[2]), tl.join(grad[1], grad[1]))))
    value, second = tl.split(ends)
    return split(grad[0], value), split(grad[1], tl.split(middle)[0]), split(grad[2], second)


@triton.jit
def _outer(terms: tl.tuple, inputs: tl.tuple) -> Block:
    """A weight's gradient, from the split gradient of its results and the jet of its inputs."""
    inputs = split_jet(inputs)
    total = product(transposed(terms[0]), inputs[0])
    for part in tl.static_range(1, 3):
        total += product(transposed(terms[part]), inputs[part])
    return total


@triton.jit
def _add(place: Pointer, values: Block, inside: Block) -> None:
    """An atomic, because that need not wait for a load. One thread makes all the additions to a place."""
    tl.atomic_add(place, values, mask=inside, sem="relaxed")


@triton.jit
def _add_units(first: Pointer, values: Block, S: Constants) -> None:
    unit = tl.arange(0, S.padded)
    _add(first + unit, tl.sum(values, 0), unit < S.width)


@triton.jit
def _keep(scratch: Pointer, jet: tl.tuple, S: Constants, TILE: Constants) -> None:
    """In the order in which a tensor core's threads hold a result, so that they need not exchange it."""
    SIZE: tl.constexpr = TILE.points * S.padded
    for part in tl.static_range(3):
        by_thread = jet[part].reshape(TILE.points // 16, 2, 8, S.padded // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
        tl.store(scratch + part * SIZE + tl.arange(0, SIZE), by_thread.reshape(SIZE))


@triton.jit
def _kept(scratch: Pointer, S: Constants, TILE: Constants) -> tl.tuple:
    SIZE: tl.constexpr = TILE.points * S.padded
    jet: tl.tuple = ()
    for part in tl.static_range(3):
        by_thread = tl.load(scratch + part * SIZE + tl.arange(0, SIZE))
        by_point = by_thread.reshape(TILE.points // 16, S.padded // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
        jet += (by_point.reshape(TILE.points, S.padded),)
    return jet


def plan(*args: Any) -> Function:
    x, b, *weights, activation, for_features = args[3:]
    layout = Layout(backward_tile, x, b, *weights, activation)
    device, sizes, tile = x.device, layout.sizes, layout.tile
    blocks = clamp(layout.tasks, 1, layout.target.num_sms * 8 // tile.warps)  # as many as fit at once
    launch = layout.launch(fourier_derivatives_backward_kernel, blocks)
    new_scratch = allocator(
        (blocks, max(sizes.depth - 1, 1), 3, sizes.padded, tile.points), torch.float32, device
    )
    slots = sizes.depth - 1 + 2 * cdiv(sizes.frequencies, tile.frequencies)
    split_weights = Launch(split_weights_kernel, (slots,), device, S=sizes, TILE=tile)
    new_halves = allocator(
        (slots, 2, sizes.padded, max(sizes.padded, tile.frequencies)), torch.float16, device
    )
    new_scales = allocator((slots,), torch.float32, device)
    new_sums, add_up = adder(blocks, [(arg.shape, arg.dtype) for arg in (*weights, b)], device, padded=True)

    def run(*args: Any) -> tuple[Tensor, ...]:
        *upstream, x, b = [arg.contiguous() for arg in args[:5]]
        layers = tuple([arg.contiguous() for arg in args[5:11]])
        ready = (new_halves(), new_scales())
        sums = new_sums()
        x_sums = x.new_zeros((sizes.inputs, *x.shape), dtype=torch.float32) if for_features else None
        split_weights(layers[0], layers[2], ready)
        launch(tuple(upstream), x, b, layers, ready, new_scratch(), sums, x_sums)
        *for_layers, for_b = add_up(sums)
        found = (None, None) if x_sums is None else (x_sums.sum(0).to(x.dtype), for_b)
        return *grads_or_empty(found, (x, b)), *for_layers

    return run
