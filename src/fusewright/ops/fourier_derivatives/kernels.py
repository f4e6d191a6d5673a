"""u and its first and second derivatives, in one launch, by `reference.py`'s recurrence.

No activation goes through global memory. Everything has float32 accuracy until the stores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fourier_derivatives.jets import activate, first_layer, hidden_layer, load_hidden_vector
from fusewright.ops.fourier_derivatives.reference import Layers
from fusewright.ops.fourier_derivatives.tiling import Config, ProblemShape, Tiling, jet_axes
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.op import Function


def forward_config(shape: ProblemShape, jets_per_sm: float) -> Config:
    if shape.padded_hidden > 64:
        return Config(16 if jets_per_sm <= 32 or shape.num_pairs else 32, 32, 8)
    return Config(16, 64, 4) if jets_per_sm <= 64 else Config(32 if shape.num_pairs else 64, 32, 4)


@triton.jit(do_not_specialize=["num_points"])
def fourier_derivatives_kernel(
    x: Pointer, b: Pointer, layers: tl.tuple, u: Pointer, du: Pointer, d2u: Pointer, num_points: Scalar,
    SHAPE: Constants, CFG: Constants,
) -> None:  # fmt: skip
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, last_bias = layers
    K: tl.constexpr = SHAPE.in_features
    index = tl.program_id(0) % SHAPE.num_jets
    i, j = jet_axes(index, SHAPE)
    offs_m = block_indices(tl.program_id(0) // SHAPE.num_jets, CFG.block_m)
    mask_m = offs_m < num_points
    jet = first_layer(
        x, b, first_weight, first_bias, None, offs_m[:, None], mask_m[:, None], (i, j), SHAPE, CFG
    )
    for layer in range(SHAPE.depth - 1):
        jet = hidden_layer(jet, hidden_weight, hidden_bias, None, layer, SHAPE, CFG)
    jet, _ = activate(jet, SHAPE)

    for n in range(SHAPE.out_features):  # too few for an MMA
        weight = load_hidden_vector(last_weight + n * SHAPE.hidden_size, SHAPE)
        offsets = offs_m * SHAPE.out_features + n
        tl.store(u + offsets, tl.sum(weight * jet[0], 1) + tl.load(last_bias + n), mask=mask_m & (index == 0))
        row_i, row_j, mask_i = offsets * K + i, offsets * K + j, mask_m & (index < K)
        tl.store(du + row_i, tl.sum(weight * jet[1], 1), mask=mask_i)
        tl.store(d2u + (row_i * K + i if SHAPE.num_pairs else row_i), tl.sum(weight * jet[2], 1), mask=mask_i)
        if SHAPE.num_pairs:
            mixed, mask_ij = tl.sum(weight * jet[4], 1), mask_m & (index < SHAPE.num_pairs)
            tl.store(d2u + row_i * K + j, mixed, mask=mask_ij)
            tl.store(d2u + row_j * K + i, mixed, mask=mask_ij)


def plan(x: Tensor, b: Tensor, *layers_and_options: Any) -> Function:
    *layers, activation, hessian = layers_and_options
    tiling = Tiling(forward_config, x, b, Layers(*layers), activation, hessian)
    launch = tiling.launch(fourier_derivatives_kernel, tiling.num_work_items)
    u_shape = (*x.shape[:-1], tiling.shape.out_features)
    du_shape = (*u_shape, x.shape[-1])
    d2u_shape = (*du_shape, x.shape[-1]) if hessian else du_shape
    new_u, new_du, new_d2u = (allocator(shape, x.dtype, x.device) for shape in (u_shape, du_shape, d2u_shape))

    def run(x: Tensor, b: Tensor, *layers_and_options: Any) -> tuple[Tensor, ...]:
        layers = tuple([tensor.contiguous() for tensor in layers_and_options[:-2]])
        u, du, d2u = new_u(), new_du(), new_d2u()
        launch(x.contiguous(), b.contiguous(), layers, u, du, d2u)
        return u, du, d2u

    return run
