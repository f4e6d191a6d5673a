"""out = rms_norm(x) @ w.T + bias + residual, for up to three packed matrices in one grid; or SwiGLU of two.

The packed weights are all that is read of a matrix. A block takes a row of x at a time (`one_row`), or in 16
bits a small batch at once (`few_rows`). For more rows the weights are written out for cuBLAS.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.quantized_linear import few_rows, one_row, unpacking
from fusewright.ops.quantized_linear.format import DENSE, Format, Layout
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, matrix_shape, without_autocast
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

MOST_ONE_BY_ONE = 8  # with more rows, writing the weights out is quicker
LEAST_TOGETHER = 3  # two rows are quicker one by one
MAX_WIDTH = 2**16  # that a block's registers hold


@triton.jit(do_not_specialize=["rows"])
def quantized_linear_kernel(
    x: Pointer, norm: Pointer, residual: Pointer, w0: Pointer, w1: Pointer, w2: Pointer,
    b0: Pointer, b1: Pointer, b2: Pointer, out0: Pointer, out1: Pointer, out2: Pointer,
    rows: Scalar, outputs: tl.tuple, eps: Scalar, WIDTH: tl.constexpr, TOGETHER: tl.constexpr,
    L0: Constants, L1: Constants, L2: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """One matrix and one result; three and three; or two, the gate and up, and one."""
    project: tl.constexpr = few_rows.project if TOGETHER else one_row.project
    if TOGETHER:
        m, n, size = rows, tl.program_id(0), few_rows.OUTPUTS
    else:
        m, n, size = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows, TILE.sets * TILE.rows
    if out1 is None:
        project(x, norm, w0, b0, w1, b1, residual, out0, m, n, outputs[0], eps, WIDTH, L0, L1, TILE)
    else:
        second = tl.cdiv(outputs[0], size)
        third = second + tl.cdiv(outputs[1], size)
        if n < second:
            project(x, norm, w0, b0, None, None, None, out0, m, n, outputs[0], eps, WIDTH, L0, L0, TILE)
        elif n < third:
            n -= second
            project(x, norm, w1, b1, None, None, None, out1, m, n, outputs[1], eps, WIDTH, L1, L1, TILE)
        else:
            n -= third
            project(x, norm, w2, b2, None, None, None, out2, m, n, outputs[2], eps, WIDTH, L2, L2, TILE)


def takes_together(rows: int, dtype: torch.dtype, formats: Sequence[Format | None]) -> bool:
    """Whether a launch has the `few_rows` form, which cannot normalise."""
    return LEAST_TOGETHER <= rows <= few_rows.MOST_ROWS and dtype.itemsize == 2 and all(formats)


def launcher(
    x: Tensor,
    outputs: Sequence[int],
    formats: Sequence[Format | None],
    *,
    eps: float = 0.0,
    use_pdl: bool = False,
) -> Launch:
    """For contiguous tensors. `outputs` has the width of each result, and a format of None is unquantised."""
    (rows, width), target = matrix_shape(x), target_of(x.device)
    layouts = [DENSE if format is None else Layout.of(format, width) for format in formats]
    tile: Any
    if together := takes_together(rows, x.dtype, formats):
        tile = few_rows.config(rows, width, sum(outputs), target)
        blocks = sum(cdiv(count, few_rows.OUTPUTS.value) for count in outputs)
    else:
        bits = max(layout.bits or 32 for layout in layouts)
        tile = one_row.config(width, sum(outputs), len(formats) // len(outputs), bits, target)
        blocks = rows * sum(cdiv(count, tile.sets * tile.rows) for count in outputs)
    return Launch(
        quantized_linear_kernel,
        (blocks,),
        x.device,
        rows=rows,
        outputs=tuple(outputs),
        eps=eps,
        WIDTH=width,
        TOGETHER=together,
        **dict(zip(("L0", "L1", "L2"), [*layouts, DENSE, DENSE], strict=False)),
        TILE=tile._replace(use_pdl=use_pdl),
        num_warps=tile.warps,
        num_stages=1,
        launch_pdl=use_pdl,
    )


def plan(x: Tensor, data: Tensor, _: Tensor | None, width: int, *format: Any) -> Function:
    rows, formats = matrix_shape(x)[0], [Format(*format)]
    if not (0 < width <= MAX_WIDTH and (rows <= MOST_ONE_BY_ONE or takes_together(rows, x.dtype, formats))):
        written_out = unpacking.plan(x, data, None, width, *format)
        linear = without_autocast(torch.nn.functional.linear)
        return lambda x, data, bias, *_: linear(x, written_out(x, data, None), bias)
    launch = launcher(x, [len(data)], formats)
    new_out = allocator((*x.shape[:-1], len(data)), x.dtype, x.device)

    def run(x: Tensor, data: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        bias, out = None if bias is None else bias.contiguous(), new_out()
        x = x.contiguous()
        x = x.clone() if x.data_ptr() % 16 else x  # it is read in words
        launch(x, None, None, data.contiguous(), None, None, bias, None, None, out, None, None)
        return out

    return run
