"""out = cat(sin(scale·x @ b), cos(scale·x @ b))

The features are written once, and nothing else of their size is moved; PyTorch moves five times as
much. `common/angles.py` keeps the phases exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.angles import half_turns, sin_cos_of_products
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of

BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def fourier_features_kernel(
    x: Pointer, b: Pointer, out: Pointer, rows: Scalar, high: Scalar, low: Scalar, x_strides: Strides,
    b_strides: Strides, out_strides: Strides, INPUTS: tl.constexpr, FREQUENCIES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (FREQUENCIES + COLUMNS - 1) // COLUMNS
    m, f = (
        block_indices(tl.program_id(0) // ACROSS, ROWS)[:, None],
        block_indices(tl.program_id(0) % ACROSS, COLUMNS)[None, :],
    )
    live, exists = m < rows, f < FREQUENCIES
    x, b = x + m * x_strides[0], b + f * b_strides[1]
    sin, cos = sin_cos_of_products(x, x_strides[1], live, b, b_strides[0], exists, high, low, INPUTS)
    out += m * out_strides[0]
    tl.store(out + f * out_strides[1], sin, mask=live & exists)
    tl.store(out + (f + FREQUENCIES) * out_strides[1], cos, mask=live & exists)


def plan(x: Tensor, b: Tensor, scale: float, out: Tensor | None) -> Function:
    rows, frequencies, (high, low) = RowView(x), b.shape[1], half_turns(scale)
    given = None if out is None else RowView(out)
    in_place = given is not None and not given.copies
    block = 16 * BLOCK if target_of(x.device) == INTERPRETER else BLOCK
    columns = clamp(next_power_of_2(frequencies), 1, 128)
    launch = Launch(
        fourier_features_kernel,
        (cdiv(rows.count, block // columns) * cdiv(frequencies, columns),),
        x.device,
        rows=rows.count,
        high=high,
        low=low,
        x_strides=rows.strides,
        b_strides=b.stride(),
        out_strides=given.strides if given and in_place else (2 * frequencies, 1),
        INPUTS=rows.width,
        FREQUENCIES=frequencies,
        ROWS=block // columns,
        COLUMNS=columns,
    )
    new_out = allocator((*rows.leading, 2 * frequencies), x.dtype, x.device)

    def run(x: Tensor, b: Tensor, _: float, out: Tensor | None) -> Tensor:
        if out is not None and in_place:
            torch.autograd.graph.increment_version(out)
            launch(rows(x), b, out)
            return out
        result = new_out()
        launch(rows(x), b, result)
        return result if out is None else out.copy_(result)

    return run
