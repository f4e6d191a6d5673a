"""With r = 1 / sqrt(mean(x²) + eps) and g = grad·weight:

    dx = r·(g − x·r²·mean(g·x)) + carried          dweight = Σ_rows grad·x·r

One pass, which works r out again. Each block walks through its share of the rows and sums the weight's
gradient in float32, and a second launch adds those sums up: the same bits on every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.sums import adder
from fusewright.ops.rms_norm.kernels import PIECE, plan_means
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch, strides_of
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import Target, target_of

WHOLE_ROW = 8192  # less than forward, since a block holds four times as much of each


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    resident: int  # blocks to launch for each multiprocessor


def choose_tile(width: int, itemsize: int, target: Target) -> Tile:
    """By a sweep on an H100. Each stage after the first loads three inputs' tiles ahead, if there is room."""
    columns = next_power_of_2(width) if width <= WHOLE_ROW else PIECE
    rows, warps = max(1, 2048 // columns), clamp(columns // 512, 4, 16)
    stages = 3 if 7 * rows * columns * itemsize < target.shared_memory else 1
    return Tile(rows, columns, warps, stages, min(16 // warps, 3))


@triton.jit
def through_norm(weighted: Block, x: Block, mean_square: Block, mean_product: Block, eps: Scalar) -> tl.tuple:
    """The gradient of x, and x normalised."""
    scale = tl.rsqrt(mean_square + eps)
    normed = x * scale
    return scale * (weighted - normed * (scale * mean_product)), normed


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward_kernel(
    grad: Pointer, x: Pointer, weight: Pointer, carried: Pointer, means: Pointer, grad_x: Pointer,
    sums: Pointer, rows: Scalar, strides: Strides, eps: Scalar, WIDTH: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    n = block_indices(tl.program_id(1), TILE.columns)[None, :]
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + n, mask=n < WIDTH, other=0.0)
    for_weight = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    tiles = tl.cdiv(rows, TILE.rows)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=TILE.stages):
        m = block_indices(tile, TILE.rows)[:, None]
        place, inside = m * WIDTH + n, (m < rows) & (n < WIDTH)
        values = tl.load(x + m * strides[0] + n * strides[1], mask=inside, other=0.0).to(tl.float32)
        upstream = tl.load(grad + place, mask=inside, other=0.0).to(tl.float32)
        later = 0.0
        if carried is not None:
            later = tl.load(carried + place, mask=inside)
        weighted = upstream * gain
        if means is None:
            mean_square = tl.sum(values * values, 1, keep_dims=True) / WIDTH
            mean_product = tl.sum(weighted * values, 1, keep_dims=True) / WIDTH
        else:
            mean_square = tl.load(means + 2 * m, mask=m < rows)
            mean_product = tl.load(means + 2 * m + 1, mask=m < rows)
        result, normed = through_norm(
            weighted, values, tl.where(m < rows, mean_square, 1.0), mean_product, eps
        )
        tl.store(grad_x + place, result + later, mask=inside)
        for_weight += upstream * normed
    if sums is not None:
        place = tl.program_id(0).to(tl.int64) * WIDTH + n
        tl.store(sums + place, tl.sum(for_weight, 0, keep_dims=True), mask=n < WIDTH)


def plan(grad: Tensor, x: Tensor, weight: Tensor | None, _: object, eps: float, for_weight: bool) -> Function:
    device, rows, target = x.device, RowView(x), target_of(x.device)
    tile = choose_tile(rows.width, x.itemsize, target)
    pieces = cdiv(rows.width, tile.columns)
    blocks = clamp(cdiv(rows.count, tile.rows), 1, cdiv(tile.resident * target.num_sms, pieces))
    fixed = {
        "rows": rows.count,
        "strides": strides_of(x),
        "eps": float(eps),
        "WIDTH": rows.width,
        "TILE": tile,
    }
    launch = Launch(rms_norm_backward_kernel, (blocks, pieces), device, num_warps=tile.warps, **fixed)
    find_means, new_grad_x = plan_means(x) if pieces > 1 else None, allocator(x.shape, x.dtype, device)
    new_sums, add_up = adder(blocks, [((rows.width,), (x if weight is None else weight).dtype)], device)
    nothing = allocator((0,), x.dtype, device)

    def run(
        grad: Tensor, x: Tensor, weight: Tensor | None, carried: Tensor | None, *_: object
    ) -> tuple[Tensor, Tensor]:
        grad, x, grad_x, sums = grad.contiguous(), rows(x), new_grad_x(), new_sums() if for_weight else None
        weight = None if weight is None else weight.contiguous()
        means = None if find_means is None else find_means(x, grad, weight)
        launch(grad, x, weight, None if carried is None else carried.contiguous(), means, grad_x, sums)
        return grad_x, nothing() if sums is None else add_up(sums)[0]

    return run
