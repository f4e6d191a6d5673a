"""total = x + residual,   out = total / sqrt(mean(total²) + eps) * weight

A block holds whole rows, so each input is read once. Rows too wide for that are read twice, the first
time for their means. Everything is float32 until the stores, but the norm is of `total` as stored.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.rms_norm import WHOLE_ROW
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import (
    Pointer,
    Scalar,
    Strides,
    block_indices,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch, early_launch_options, strides_of
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function

PIECE = 4096  # columns that a block takes of a row that is too wide for it


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x: Pointer, weight: Pointer, out: Pointer, residual: Pointer, total: Pointer, means: Pointer,
    rows: Scalar, strides: Strides, residual_strides: Strides, eps: Scalar, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, USE_PDL: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    m, n = block_indices(tl.program_id(0), ROWS)[:, None], block_indices(tl.program_id(1), COLUMNS)[None, :]
    pdl_wait(EARLY)
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + n, mask=n < WIDTH)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)  # only now, as for the projections of a batch
    inside = (m < rows) & (n < WIDTH)
    values = tl.load(x + m * strides[0] + n * strides[1], mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(
            residual + m * residual_strides[0] + n * residual_strides[1], mask=inside, other=0.0
        )
        values = values.to(total.dtype.element_ty).to(tl.float32)
        tl.store(total + m * WIDTH + n, values, mask=inside)
    if means is None:
        mean_square = tl.sum(values * values, 1, keep_dims=True) / WIDTH
    else:
        mean_square = tl.load(means + 2 * m, mask=m < rows)
    tl.store(out + m * WIDTH + n, values * tl.rsqrt(mean_square + eps) * gain, mask=inside)


@triton.jit
def row_means_kernel(
    x: Pointer, grad: Pointer, weight: Pointer, means: Pointer, width: Scalar, strides: Strides,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`means[row]` gets that of x², and if there is a `grad`, which is contiguous, of x·grad·weight."""
    m = tl.program_id(0).to(tl.int64)
    squares, products = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for piece in range(tl.cdiv(width, COLUMNS)):
        n = block_indices(piece, COLUMNS)
        values = tl.load(x + m * strides[0] + n * strides[1], mask=n < width, other=0.0).to(tl.float32)
        squares += values * values
        if grad is not None:
            if weight is not None:
                values *= tl.load(weight + n, mask=n < width, other=0.0)
            products += values * tl.load(grad + m * width + n, mask=n < width, other=0.0)
    tl.store(means + 2 * m, tl.sum(squares) / width)
    tl.store(means + 2 * m + 1, tl.sum(products) / width)


def plan_means(x: Tensor) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    rows = RowView(x)
    fixed = {"width": rows.width, "strides": rows.strides, "COLUMNS": PIECE, "num_warps": 8}
    launch = Launch(row_means_kernel, (rows.count,), x.device, **fixed)
    new_means = allocator((rows.count, 2), torch.float32, x.device)

    def run(x: Tensor, grad: Tensor | None, weight: Tensor | None) -> Tensor:
        means = new_means()
        launch(x, grad, weight, means)
        return means

    return run


def launcher(
    x: Tensor, eps: float, residual: Tensor | None = None, *, whole: bool = True, use_pdl: bool = False
) -> Launch:
    rows = RowView(x)
    columns = next_power_of_2(rows.width) if whole else PIECE
    together = max(1, 1024 // columns)
    return Launch(
        rms_norm_kernel,
        (cdiv(rows.count, together), cdiv(rows.width, columns)),
        x.device,
        rows=rows.count,
        strides=strides_of(x),
        residual_strides=strides_of(x if residual is None else residual),
        eps=float(eps),
        WIDTH=rows.width,
        ROWS=together,
        COLUMNS=columns,
        USE_PDL=use_pdl,
        num_warps=clamp(columns // 512, 4, 16),
        **({"EARLY": False, "launch_pdl": True} if use_pdl else early_launch_options(x.device)),
    )


def plan(x: Tensor, _: Tensor | None, eps: float) -> Function:
    rows, new_out = RowView(x), allocator(x.shape, x.dtype, x.device)
    find_means = plan_means(x) if rows.width > WHOLE_ROW else None
    launch = launcher(x, eps, whole=find_means is None)

    def run(x: Tensor, weight: Tensor | None, _: float) -> Tensor:
        x, out = rows(x), new_out()
        means = None if find_means is None else find_means(x, None, None)
        launch(x, None if weight is None else weight.contiguous(), out, None, None, means)
        return out

    return run


def plan_with_residual(x: Tensor, residual: Tensor, _: Tensor | None, eps: float) -> Function:
    rows, residual_rows, launch = RowView(x), RowView(residual), launcher(x, eps, residual)
    new_out = allocator(x.shape, torch.promote_types(x.dtype, residual.dtype), x.device)

    def run(x: Tensor, residual: Tensor, weight: Tensor | None, _: float) -> tuple[Tensor, Tensor]:
        out, total = new_out(), new_out()
        launch(
            rows(x),
            None if weight is None else weight.contiguous(),
            out,
            residual_rows(residual),
            total,
            None,
        )
        return out, total

    return run
