"""u, ∂u/∂xᵢ and ∂²u/∂xᵢ² of the whole network, by the recurrence in `reference.py`, in one launch.

Only the points and the results touch memory. Everything has float32 accuracy until the stores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fourier_derivatives.jets import (
    Layout,
    Tile,
    activate,
    first_layer,
    hidden_layer,
    load_row,
)
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.op import Function


def forward_tile(width: int, each: float) -> Tile:
    if width > 64:
        return Tile(16 if each <= 32 else 32, 32, 8)
    return Tile(16, 64, 4) if each <= 64 else Tile(64, 32, 4)


@triton.jit(do_not_specialize=["points"])
def fourier_derivatives_kernel(
    x: Pointer, b: Pointer, layers: tl.tuple, u: Pointer, du: Pointer, d2u: Pointer, points: Scalar,
    S: Constants, TILE: Constants,
) -> None:  # fmt: skip
    last, last_bias = layers[4], layers[5]
    axis, p = tl.program_id(0) % S.inputs, block_indices(tl.program_id(0) // S.inputs, TILE.points)
    jet = first_layer(x, b, layers, None, p[:, None], p[:, None] < points, axis, S, TILE)
    for i in range(S.depth - 1):
        jet = hidden_layer(jet, layers, None, i, S, TILE)
    jet, _ = activate(jet, S)

    for output in range(S.outputs):  # too few for a tensor core
        weight, place = load_row(last + output * S.width, S), p * S.outputs + output
        value = tl.sum(weight * jet[0], 1) + tl.load(last_bias + output)
        tl.store(u + place, value, mask=(p < points) & (axis == 0))
        tl.store(du + place * S.inputs + axis, tl.sum(weight * jet[1], 1), mask=p < points)
        tl.store(d2u + place * S.inputs + axis, tl.sum(weight * jet[2], 1), mask=p < points)


def plan(x: Tensor, *rest: Any) -> Function:
    layout = Layout(forward_tile, x, *rest)
    launch = layout.launch(fourier_derivatives_kernel, layout.tasks)
    shape = (*x.shape[:-1], layout.sizes.outputs)
    new_value = allocator(shape, x.dtype, x.device)
    new_derivative = allocator((*shape, layout.sizes.inputs), x.dtype, x.device)

    def run(*args: Any) -> tuple[Tensor, ...]:
        x, b, *layers = [arg.contiguous() for arg in args[:8]]
        results = new_value(), new_derivative(), new_derivative()
        launch(x, b, tuple(layers), *results)
        return results

    return run
