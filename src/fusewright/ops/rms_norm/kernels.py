"""residual_out = x + residual,   out = residual_out / sqrt(mean(residual_out²) + eps) * weight

A program holds whole rows, so each input is read once. Wider rows are read twice, first for their means.
Everything is float32 until the stores, but the norm is taken of `residual_out` after it is rounded.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.rms_norm import MAX_ONE_PASS_COLS
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import (
    Pointer,
    Scalar,
    Strides,
    block_indices,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch, early_launch_options, strides_of
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function

TWO_PASS_BLOCK_N = 4096  # columns per program, when a row is too wide for one


@triton.jit(do_not_specialize=["n_rows"])
def rms_norm_kernel(
    x: Pointer, weight: Pointer, out: Pointer, residual: Pointer, residual_out: Pointer, means: Pointer,
    n_rows: Scalar, strides: Strides, residual_strides: Strides, eps: Scalar, N_COLS: tl.constexpr,
    OFFSET: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    stride_m, stride_n = strides
    m = block_indices(tl.program_id(0), BLOCK_M)[:, None]
    n = block_indices(tl.program_id(1), BLOCK_N)[None, :]
    pdl_wait(EARLY)
    w = 1.0
    if weight is not None:
        w = norm_scale(tl.load(weight + n, mask=n < N_COLS), OFFSET)
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)  # only after the wait, as in the batched decode projections
    mask = (m < n_rows) & (n < N_COLS)
    x_tile = tl.load(x + m * stride_m + n * stride_n, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        stride_rm, stride_rn = residual_strides
        x_tile += tl.load(residual + m * stride_rm + n * stride_rn, mask=mask, other=0.0)
        x_tile = x_tile.to(residual_out.dtype.element_ty).to(tl.float32)
        tl.store(residual_out + m * N_COLS + n, x_tile, mask=mask)
    if means is None:
        mean_square = tl.sum(x_tile * x_tile, 1, keep_dims=True) / N_COLS
    else:
        mean_square = tl.load(means + 2 * m, mask=m < n_rows)
    tl.store(out + m * N_COLS + n, x_tile * tl.rsqrt(mean_square + eps) * w, mask=mask)


@triton.jit
def row_means_kernel(
    x: Pointer, grad: Pointer, weight: Pointer, means: Pointer, n_cols: Scalar, strides: Strides,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`means[row]` = (mean(x²), mean(x·grad·weight)). `grad` is contiguous; without it the second is 0."""
    stride_m, stride_n = strides
    m = tl.program_id(0).to(tl.int64)
    squares, products = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    for block in range(tl.cdiv(n_cols, BLOCK_N)):
        n = block_indices(block, BLOCK_N)
        x_tile = tl.load(x + m * stride_m + n * stride_n, mask=n < n_cols, other=0.0).to(tl.float32)
        squares += x_tile * x_tile
        if grad is not None:
            if weight is not None:
                x_tile *= tl.load(weight + n, mask=n < n_cols, other=0.0)
            products += x_tile * tl.load(grad + m * n_cols + n, mask=n < n_cols, other=0.0)
    tl.store(means + 2 * m, tl.sum(squares) / n_cols)
    tl.store(means + 2 * m + 1, tl.sum(products) / n_cols)


def plan_means(x: Tensor) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    rows = RowView(x)
    fixed = {"n_cols": rows.width, "strides": rows.strides, "BLOCK_N": TWO_PASS_BLOCK_N, "num_warps": 8}
    launch = Launch(row_means_kernel, (rows.count,), x.device, **fixed)
    new_means = allocator((rows.count, 2), torch.float32, x.device)

    def run(x: Tensor, grad: Tensor | None, weight: Tensor | None) -> Tensor:
        means = new_means()
        launch(x, grad, weight, means)
        return means

    return run


def launcher(
    x: Tensor, eps: float, residual: Tensor | None = None, *, offset: float = 0.0, one_pass: bool = True,
    use_pdl: bool = False,
) -> Launch:  # fmt: skip
    rows = RowView(x)
    block_n = next_power_of_2(rows.width) if one_pass else TWO_PASS_BLOCK_N
    block_m = max(1, 1024 // block_n)
    return Launch(
        rms_norm_kernel,
        (cdiv(rows.count, block_m), cdiv(rows.width, block_n)),
        x.device,
        n_rows=rows.count,
        strides=strides_of(x),
        residual_strides=strides_of(x if residual is None else residual),
        eps=float(eps),
        N_COLS=rows.width,
        OFFSET=offset,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        USE_PDL=use_pdl,
        num_warps=clamp(block_n // 512, 4, 16),
        **({"EARLY": False, "launch_pdl": True} if use_pdl else early_launch_options(x.device)),
    )


def plan(x: Tensor, weight: Tensor | None, eps: float) -> Function:
    rows, new_out = RowView(x), allocator(x.shape, x.dtype, x.device)
    row_means = plan_means(x) if rows.width > MAX_ONE_PASS_COLS else None
    launch = launcher(x, eps, one_pass=row_means is None)

    def run(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        x, out = rows(x), new_out()
        means = None if row_means is None else row_means(x, None, None)
        launch(x, None if weight is None else weight.contiguous(), out, None, None, means)
        return out

    return run


def plan_with_residual(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Function:
    rows, residual_rows, launch = RowView(x), RowView(residual), launcher(x, eps, residual)
    new_out = allocator(x.shape, torch.promote_types(x.dtype, residual.dtype), x.device)

    def run(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        out, residual_out = new_out(), new_out()
        weight = None if weight is None else weight.contiguous()
        launch(rows(x), weight, out, residual_rows(residual), residual_out, None)
        return out, residual_out

    return run
