"""With rstd = 1 / sqrt(mean(x²) + eps) and wdy = grad·weight:

    dx = rstd·(wdy − x·rstd²·mean(wdy·x)) + grad_residual          dweight = Σ_rows grad·x·rstd

One pass, which recomputes rstd. Each program loops over its share of the rows and accumulates a partial
dweight in float32. A second launch reduces the partials, so the result is bitwise deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.sums import split_reducer
from fusewright.ops.rms_norm.kernels import TWO_PASS_BLOCK_N, plan_means
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of

MAX_ONE_PASS_COLS = 8192  # less than in the forward pass, since a program holds four times as much per row


class Tile(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


def choose_tile(n_cols: int, itemsize: int, target: Target) -> Tile:
    """From a sweep on an H100. Each stage after the first buffers three input tiles in shared memory."""
    block_n = next_power_of_2(n_cols) if n_cols <= MAX_ONE_PASS_COLS else TWO_PASS_BLOCK_N
    block_m, num_warps = max(1, 2048 // block_n), clamp(block_n // 512, 4, 16)
    num_stages = 3 if 7 * block_m * block_n * itemsize < target.shared_memory else 1
    return Tile(block_m, block_n, num_warps, num_stages, min(16 // num_warps, 3))


@triton.jit
def rms_norm_backward(wdy: Block, x: Block, mean_square: Block, mean_product: Block, eps: Scalar) -> tl.tuple:
    """dx, and the normalised x. `mean_product` is mean(wdy·x)."""
    rstd = tl.rsqrt(mean_square + eps)
    xhat = x * rstd
    return rstd * (wdy - xhat * (rstd * mean_product)), xhat


@triton.jit(do_not_specialize=["n_rows"])
def rms_norm_backward_kernel(
    grad: Pointer, x: Pointer, weight: Pointer, grad_residual: Pointer, means: Pointer, grad_x: Pointer,
    dw_partials: Pointer, n_rows: Scalar, strides: Strides, eps: Scalar, N_COLS: tl.constexpr,
    TILE: Constants,
) -> None:  # fmt: skip
    stride_m, stride_n = strides
    n = block_indices(tl.program_id(1), TILE.block_n)[None, :]
    w = 1.0
    if weight is not None:
        w = tl.load(weight + n, mask=n < N_COLS, other=0.0)
    dw_acc = tl.zeros((TILE.block_m, TILE.block_n), tl.float32)
    num_tiles = tl.cdiv(n_rows, TILE.block_m)
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), num_stages=TILE.num_stages):
        m = block_indices(tile, TILE.block_m)[:, None]
        offsets, mask = m * N_COLS + n, (m < n_rows) & (n < N_COLS)
        x_tile = tl.load(x + m * stride_m + n * stride_n, mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(grad + offsets, mask=mask, other=0.0).to(tl.float32)
        dresidual = 0.0
        if grad_residual is not None:
            dresidual = tl.load(grad_residual + offsets, mask=mask)
        wdy = dy * w
        if means is None:
            mean_square = tl.sum(x_tile * x_tile, 1, keep_dims=True) / N_COLS
            mean_product = tl.sum(wdy * x_tile, 1, keep_dims=True) / N_COLS
        else:
            mean_square = tl.load(means + 2 * m, mask=m < n_rows)
            mean_product = tl.load(means + 2 * m + 1, mask=m < n_rows)
        dx, xhat = rms_norm_backward(wdy, x_tile, tl.where(m < n_rows, mean_square, 1.0), mean_product, eps)
        tl.store(grad_x + offsets, dx + dresidual, mask=mask)
        dw_acc += dy * xhat
    if dw_partials is not None:
        offsets = tl.program_id(0).to(tl.int64) * N_COLS + n
        tl.store(dw_partials + offsets, tl.sum(dw_acc, 0, keep_dims=True), mask=n < N_COLS)


def plan(
    grad: Tensor, x: Tensor, weight: Tensor | None, grad_residual: Tensor | None, eps: float,
    needs_grad_weight: bool,
) -> Function:  # fmt: skip
    device, rows, target = x.device, RowView(x), target_of(x.device)
    tile = choose_tile(rows.width, x.itemsize, target)
    grid_n = cdiv(rows.width, tile.block_n)
    grid_m = clamp(cdiv(rows.count, tile.block_m), 1, cdiv(tile.programs_per_sm * target.num_sms, grid_n))
    launch = Launch(
        rms_norm_backward_kernel,
        (grid_m, grid_n),
        device,
        n_rows=rows.count,
        strides=strides_of(x),
        eps=float(eps),
        N_COLS=rows.width,
        TILE=tile,
        num_warps=tile.num_warps,
    )
    row_means, new_grad_x = plan_means(x) if grid_n > 1 else None, allocator(x.shape, x.dtype, device)
    new_partials, reduce = split_reducer(
        grid_m, [((rows.width,), (x if weight is None else weight).dtype)], device
    )
    new_empty = allocator((0,), x.dtype, device)

    def run(
        grad: Tensor, x: Tensor, weight: Tensor | None, grad_residual: Tensor | None, *_: object
    ) -> tuple[Tensor, Tensor]:
        grad, x, grad_x = grad.contiguous(), rows(x), new_grad_x()
        dw_partials = new_partials() if needs_grad_weight else None
        weight = None if weight is None else weight.contiguous()
        means = None if row_means is None else row_means(x, grad, weight)
        grad_residual = None if grad_residual is None else grad_residual.contiguous()
        launch(grad, x, weight, grad_residual, means, grad_x, dw_partials)
        return grad_x, new_empty() if dw_partials is None else reduce(dw_partials)[0]

    return run
