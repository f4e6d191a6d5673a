"""out = x / sqrt(mean(x²) + eps) * weight

A block holds whole rows, so x is read once. Everything is float32 until the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Pointer, Scalar, Strides, let_next_start, span, wait_for_previous
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import Rows, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.shortcuts import allocator


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x: Pointer, weight: Pointer, out: Pointer, rows: Scalar, width: Scalar, strides: Strides, eps: Scalar,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(CHAINED)
    m, n = span(tl.program_id(0), ROWS)[:, None], span(0, COLUMNS)[None, :]
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + n, mask=n < width)
    wait_for_previous(CHAINED)
    inside = (m < rows) & (n < width)
    values = tl.load(x + m * strides[0] + n * strides[1], mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    tl.store(out + m * width + n, values * scale * gain, mask=inside)


def launcher(x: Tensor, eps: float, *, chained: bool = False) -> Launch:
    rows = Rows(x)
    columns = next_power_of_2(rows.width)
    together = max(1, 1024 // columns)
    return Launch(
        rms_norm_kernel,
        (cdiv(rows.count, together),),
        x.device,
        rows=rows.count,
        width=rows.width,
        strides=rows.strides,
        eps=float(eps),
        ROWS=together,
        COLUMNS=columns,
        CHAINED=chained,
        num_warps=clamp(columns // 512, 4, 16),
        launch_pdl=chained,
    )


def plan(x: Tensor, _: Tensor | None, eps: float) -> Function:
    rows, launch, new_out = Rows(x), launcher(x, eps), allocator(x.shape, x.dtype, x.device)

    def run(x: Tensor, weight: Tensor | None, _: float) -> Tensor:
        out = new_out()
        launch(rows(x), None if weight is None else weight.contiguous(), out)
        return out

    return run
