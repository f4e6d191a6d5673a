"""The gradients of activation(x @ w.T + bias).

The kernel multiplies by the slope, and in the same pass sums each run of rows for the bias. A small layer
finishes in one more launch. For any other, the two products that follow are PyTorch's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import Activation, activate_with_slope
from fusewright.ops.common.linear_backward import differentiator
from fusewright.ops.linear_gelu.reference import SUMMED_ROWS
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, matrix_shape
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["rows"])
def activation_backward_kernel(
    grad: Pointer, before: Pointer, out: Pointer, sums: Pointer, rows: Scalar, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, KIND: Constants,
) -> None:  # fmt: skip
    across = tl.cdiv(WIDTH, COLUMNS)
    run = (tl.program_id(0) // across).to(tl.int64)
    m, n = block_indices(run, ROWS), block_indices(tl.program_id(0) % across, COLUMNS)
    place, inside = m[:, None] * WIDTH + n[None, :], (m < rows)[:, None] & (n < WIDTH)[None, :]
    upstream, y = (
        tl.load(grad + place, mask=inside, other=0.0),
        tl.load(before + place, mask=inside, other=0.0),
    )
    result = upstream * activate_with_slope(y.to(tl.float32), KIND)[1]
    tl.store(out + place, result, mask=inside)
    tl.store(sums + run * WIDTH + n, tl.sum(result, 0), mask=n < WIDTH)


def plan_activation(grad: Tensor, _: Tensor, activation: str) -> Function:
    (rows, width), device, columns = matrix_shape(grad), grad.device, 64
    runs = cdiv(rows, SUMMED_ROWS)
    launch = Launch(
        activation_backward_kernel,
        (runs * cdiv(width, columns),),
        device,
        rows=rows,
        WIDTH=width,
        ROWS=SUMMED_ROWS,
        COLUMNS=columns,
        KIND=Activation.of(activation, grad.dtype, target_of(device)),
        num_warps=8,
    )
    new_out = allocator(grad.shape, grad.dtype, device)
    new_sums = allocator((runs, width), torch.float32, device)

    def run(grad: Tensor, before: Tensor, _: str) -> tuple[Tensor, Tensor]:
        out, sums = new_out(), new_sums()
        launch(grad.contiguous(), before.contiguous(), out, sums)
        return out, sums

    return run


def plan_small(
    grad: Tensor, before: Tensor, x: Tensor, weight: Tensor, activation: str, *needs: bool
) -> Function:
    through_activation = plan_activation(grad, before, activation)
    differentiate = differentiator(x, weight, needs, SUMMED_ROWS)

    def run(grad: Tensor, before: Tensor, x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, ...]:
        return differentiate(*through_activation(grad, before, activation), x, weight)

    return run
