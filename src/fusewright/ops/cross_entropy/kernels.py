"""loss = log Σ exp(z) − (1 − ε)·z[label] − ε·mean(z),   dz = softmax(z) − (1 − ε)·[label] − ε / classes

The forward pass reads the logits once, and the backward pass reads them and writes their gradient:
three transfers, where PyTorch makes over twenty. Ignored rows are not read. Float32 until the stores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import tanh_with_slope
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


class Loss(NamedTuple):
    classes: int
    room: int  # columns that may be touched; a buffer of our own has some to spare, for wide accesses
    ignore_index: int
    smoothing: float
    softcap: float  # 0 for none

    @staticmethod
    def of(classes: int, room: int, ignore_index: int, smoothing: float, softcap: float | None) -> "Loss":
        return Loss(classes, room, int(ignore_index), float(smoothing), float(softcap or 0))


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    @staticmethod
    def of(classes: int, widest: int, warps: int) -> "Tile":
        columns = min(next_power_of_2(classes), widest)
        return Tile(max(1, 1024 // columns), columns, clamp(columns // 256, 4, warps))


FORWARD, BACKWARD = (2048, 8), (2048, 4)  # the most columns and warps of a block, by a sweep on an H100
FEW_ROWS = (8192, 16)  # forward, when each has a multiprocessor to itself


@triton.jit
def load_labels(target: Pointer, m: Block, rows: Scalar, L: Constants) -> tl.tuple:
    """The labels, whether each counts, and whether it is a class."""
    labels = tl.load(target + m, mask=m < rows, other=0).to(tl.int64)
    counted = (m < rows) & (labels != L.ignore_index)
    return labels.to(tl.int32), counted, counted & (labels >= 0) & (labels < L.classes)


@triton.jit
def scan_rows(
    first: Pointer, step: Scalar, labels: tl.tuple, wanted: Block, L: Constants, TILE: Constants
) -> tl.tuple:
    """Of the `wanted` rows that begin at `first`: the loss, the peak, log Σ exp(z − peak), and the argmax.

    Each lane keeps a peak and a sum of its own, so that threads need not meet until the end.
    """
    label, counted, known = labels
    chosen = capped(tl.load(first + label.to(tl.int64) * step, mask=known, other=0.0), L)[0]
    peaks = tl.full((TILE.rows, TILE.columns), LOWEST, tl.float32)
    totals, plain, best = tl.zeros_like(peaks), tl.zeros_like(peaks), tl.zeros(peaks.shape, tl.int32)
    lanes = tl.arange(0, TILE.columns)[None, :]
    ahead = tl.load(first + lanes.to(tl.int64) * step, mask=wanted & (lanes < L.room), other=0.0)
    for start in range(0, L.room, TILE.columns):
        n, z = lanes + start, capped(ahead, L)[0]
        # A step early, or the narrow loads of a misaligned row would wait for each other.
        later = n.to(tl.int64) + TILE.columns
        ahead = tl.load(first + later * step, mask=wanted & (later < L.room), other=0.0)
        plain += tl.where(n < L.classes, z, 0.0)
        z = tl.where(n < L.classes, z, -float("inf"))
        higher, ratio = z > peaks, tl.exp(-tl.abs(z - peaks))
        totals = tl.where(higher, totals * ratio + 1, totals + ratio)
        peaks, best = tl.where(higher, z, peaks), tl.where(higher, n, best)
    peak = tl.max(peaks, 1, keep_dims=True)
    log_total = tl.log(tl.sum(totals * tl.exp(peaks - peak), 1, keep_dims=True))
    below = peak - chosen
    if L.smoothing > 0:
        below = (
            below * (1 - L.smoothing) + (peak - tl.sum(plain, 1, keep_dims=True) / L.classes) * L.smoothing
        )
    losses = tl.where(known, below + log_total, tl.where(counted, float("nan"), 0.0))
    return losses, peak, log_total, tl.min(tl.where(peaks == peak, best, L.classes), 1, keep_dims=True)


@triton.jit
def slopes(
    logits: Block, n: Block, labels: tl.tuple, peak: Block, log_total: Block, weight: Block, L: Constants
) -> Block:
    """`weight` times the gradient of each row's loss, at columns `n`."""
    label, counted, known = labels
    z, slope = capped(logits, L)
    found = (
        tl.exp(z - peak - log_total) - tl.where(n == label, 1 - L.smoothing, 0.0) - L.smoothing / L.classes
    )
    return tl.where(counted, found * slope * tl.where(known, weight, float("nan")), 0.0)


@triton.jit
def capped(logits: Block, L: Constants) -> tl.tuple:
    """In float32, with the cap's derivative."""
    if L.softcap > 0:
        value, slope = tanh_with_slope(logits.to(tl.float32) * (1 / L.softcap))
        return value * L.softcap, slope
    else:
        return logits.to(tl.float32), 1.0


@triton.jit(do_not_specialize=["rows"])
def cross_entropy_kernel(
    logits: Pointer, target: Pointer, losses: Pointer, record: Pointer, rows: Scalar, strides: Strides,
    L: Constants, TILE: Constants,
) -> None:  # fmt: skip
    m = block_indices(tl.program_id(0), TILE.rows)[:, None]
    labels = load_labels(target, m, rows, L)
    loss, peak, log_total, _ = scan_rows(logits + m * strides[0], strides[1], labels, labels[1], L, TILE)
    tl.store(losses + m, loss, mask=m < rows)
    tl.store(record + 2 * m, peak, mask=m < rows)
    tl.store(record + 2 * m + 1, log_total, mask=m < rows)


@triton.jit(do_not_specialize=["rows"])
def cross_entropy_backward_kernel(
    logits: Pointer, target: Pointer, record: Pointer, divisor: Pointer, grad: Pointer, out: Pointer,
    rows: Scalar, strides: Strides, PER_ROW: tl.constexpr, L: Constants, TILE: Constants,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (L.classes + TILE.columns - 1) // TILE.columns
    m = block_indices(tl.program_id(0) // ACROSS, TILE.rows)[:, None]
    n = tl.arange(0, TILE.columns)[None, :] + tl.program_id(0) % ACROSS * TILE.columns
    labels, inside = load_labels(target, m, rows, L), (m < rows) & (n < L.classes)
    values = tl.load(logits + m * strides[0] + n.to(tl.int64) * strides[1], mask=inside)
    peak, log_total = tl.load(record + 2 * m, mask=m < rows), tl.load(record + 2 * m + 1, mask=m < rows)
    weight = tl.load(grad + m * PER_ROW, mask=m < rows) / tl.load(divisor)
    tl.store(out + m * L.classes + n, slopes(values, n, labels, peak, log_total, weight, L), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def reduce_losses_kernel(
    losses: Pointer, target: Pointer, loss: Pointer, divisor: Pointer, rows: Scalar, MEAN: tl.constexpr,
    L: Constants, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    totals, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int64)
    for block in range(tl.cdiv(rows, BLOCK)):
        m = block_indices(block, BLOCK)
        totals += tl.load(losses + m, mask=m < rows, other=0.0)
        counts += load_labels(target, m, rows, L)[1].to(tl.int64)
    count = tl.maximum(tl.sum(counts) * MEAN, 1).to(tl.float32)
    tl.store(loss, tl.div_rn(tl.sum(totals), count))
    tl.store(divisor, count)


def reducer(target: Tensor, reduction: str, loss: Loss) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """From each row's loss and contiguous labels, to the loss and what it was divided by."""
    if reduction == "none":
        return lambda losses, _: (losses, losses.new_ones(()))
    fixed = {
        "rows": target.numel(),
        "MEAN": int(reduction == "mean"),
        "L": loss,
        "BLOCK": 4096,
        "num_warps": 16,
    }
    launch = Launch(reduce_losses_kernel, (1,), target.device, **fixed)
    new_number = allocator((), torch.float32, target.device)

    def run(losses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        results = new_number(), new_number()
        launch(losses, target, *results)
        return results

    return run


def plan(logits: Tensor, target: Tensor, ignore_index: int, reduction: str, *options: Any) -> Function:
    device, rows = logits.device, RowView(logits)
    loss = Loss.of(rows.width, rows.width, ignore_index, *options)
    tile = Tile.of(rows.width, *(FEW_ROWS if rows.count <= target_of(device).num_sms else FORWARD))
    fixed = {"rows": rows.count, "strides": rows.strides, "L": loss, "TILE": tile, "num_warps": tile.warps}
    launch = Launch(cross_entropy_kernel, (cdiv(rows.count, tile.rows),), device, **fixed)
    reduce = reducer(target, reduction, loss)
    new_losses, new_record = (allocator((*target.shape, *more), torch.float32, device) for more in ((), (2,)))

    def run(logits: Tensor, target: Tensor, *_: object) -> tuple[Tensor, ...]:
        target, losses, record = target.contiguous(), new_losses(), new_record()
        launch(rows(logits), target, losses, record)
        result, divisor = reduce(losses, target)
        return result, record, divisor

    return run


def plan_backward(logits: Tensor, _: Tensor, ignore_index: int, reduction: str, *rest: Any) -> Function:
    rows, new_out = RowView(logits), allocator(logits.shape, logits.dtype, logits.device)
    loss, tile = Loss.of(rows.width, rows.width, ignore_index, *rest[:2]), Tile.of(rows.width, *BACKWARD)
    fixed = {"rows": rows.count, "strides": rows.strides, "L": loss, "TILE": tile, "num_warps": tile.warps}
    blocks = cdiv(rows.count, tile.rows) * cdiv(rows.width, tile.columns)
    launch = Launch(
        cross_entropy_backward_kernel, (blocks,), logits.device, PER_ROW=int(reduction == "none"), **fixed
    )

    def run(logits: Tensor, target: Tensor, *rest: Any) -> Tensor:
        (record, divisor, grad), out = rest[-3:], new_out()
        launch(rows(logits), target.contiguous(), record, divisor, grad.contiguous(), out)
        return out

    return run
