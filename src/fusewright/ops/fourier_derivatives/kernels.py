"""u, ∂u/∂xᵢ and ∂²u/∂xᵢ² of the whole network in one launch, by the recurrence in `reference.py`.

No activation goes through global memory. Everything has float32 accuracy until the stores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fourier_derivatives.jets import (
    Config,
    Tiling,
    activate,
    first_layer,
    hidden_layer,
    load_hidden_vector,
)
from fusewright.ops.fourier_derivatives.reference import Layers
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.op import Function


def forward_config(hidden_size: int, rows_per_sm: float) -> Config:
    if hidden_size > 64:
        return Config(16 if rows_per_sm <= 32 else 32, 32, 8)
    return Config(16, 64, 4) if rows_per_sm <= 64 else Config(64, 32, 4)


@triton.jit(do_not_specialize=["num_points"])
def fourier_derivatives_kernel(
    x: Pointer, b: Pointer, layers: tl.tuple, u: Pointer, du: Pointer, d2u: Pointer, num_points: Scalar,
    SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, last_bias = layers
    axis = tl.program_id(0) % SHAPE.in_features
    offs_m = block_indices(tl.program_id(0) // SHAPE.in_features, CFG.block_m)
    jet = first_layer(
        x, b, first_weight, first_bias, None, offs_m[:, None], offs_m[:, None] < num_points, axis, SHAPE, CFG
    )
    for layer in range(SHAPE.depth - 1):
        jet = hidden_layer(jet, hidden_weight, hidden_bias, None, layer, SHAPE, CFG)
    jet, _ = activate(jet, SHAPE)
    act, d1, d2 = jet

    for n in range(SHAPE.out_features):  # too few for an MMA
        weight = load_hidden_vector(last_weight + n * SHAPE.hidden_size, SHAPE)
        offsets = offs_m * SHAPE.out_features + n
        value = tl.sum(weight * act, 1) + tl.load(last_bias + n)
        tl.store(u + offsets, value, mask=(offs_m < num_points) & (axis == 0))
        tl.store(du + offsets * SHAPE.in_features + axis, tl.sum(weight * d1, 1), mask=offs_m < num_points)
        tl.store(d2u + offsets * SHAPE.in_features + axis, tl.sum(weight * d2, 1), mask=offs_m < num_points)


def plan(x: Tensor, b: Tensor, *layers_and_activation: Any) -> Function:
    *layers, activation = layers_and_activation
    tiling = Tiling(forward_config, x, b, Layers(*layers), activation)
    launch = tiling.launch(fourier_derivatives_kernel, tiling.num_work_items)
    u_shape = (*x.shape[:-1], tiling.shape.out_features)
    new_u = allocator(u_shape, x.dtype, x.device)
    new_derivative = allocator((*u_shape, tiling.shape.in_features), x.dtype, x.device)

    def run(x: Tensor, b: Tensor, *layers_and_activation: Any) -> tuple[Tensor, ...]:
        layers = tuple([tensor.contiguous() for tensor in layers_and_activation[:-1]])
        u, du, d2u = new_u(), new_derivative(), new_derivative()
        launch(x.contiguous(), b.contiguous(), layers, u, du, d2u)
        return u, du, d2u

    return run
