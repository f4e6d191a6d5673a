"""loss = log Σ exp(z) − (1 − ε)·z[label] − ε·mean(z),   dz = softmax(z) − (1 − ε)·[label] − ε / num_classes

The forward pass reads the logits once, and the backward pass reads them and writes their gradient: three
passes over memory, where PyTorch makes over twenty. Ignored rows are not read. Float32 until the stores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.activations import tanh_with_grad
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

FLOAT32_MIN = tl.constexpr(torch.finfo(torch.float32).min)


class LossConfig(NamedTuple):
    num_classes: int
    n_cols: int  # that may be accessed: more than num_classes if a buffer is padded for vectorised access
    ignore_index: int
    smoothing: float
    softcap: float  # 0 for none

    @staticmethod
    def of(
        num_classes: int, n_cols: int, ignore_index: int, smoothing: float, softcap: float | None
    ) -> "LossConfig":
        return LossConfig(num_classes, n_cols, int(ignore_index), float(smoothing), float(softcap or 0))


class Tile(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int


class TileLimits(NamedTuple):
    max_block_n: int
    max_warps: int

    def tile(self, num_classes: int) -> Tile:
        block_n = min(next_power_of_2(num_classes), self.max_block_n)
        return Tile(max(1, 1024 // block_n), block_n, clamp(block_n // 256, 4, self.max_warps))


FORWARD, BACKWARD = TileLimits(2048, 8), TileLimits(2048, 4)  # from a sweep on an H100
FORWARD_FEW_ROWS = TileLimits(8192, 16)  # when each row has an SM to itself


@triton.jit
def load_labels(target: Pointer, m: Block, n_rows: Scalar, LOSS: Constants) -> tl.tuple:
    """(label, active, valid). An active row is not ignored; a valid one also has its label in range."""
    label = tl.load(target + m, mask=m < n_rows, other=0).to(tl.int64)
    active = (m < n_rows) & (label != LOSS.ignore_index)
    return label.to(tl.int32), active, active & (label >= 0) & (label < LOSS.num_classes)


@triton.jit
def row_losses(
    row_ptrs: Pointer, stride: Scalar, label: Block, active: Block, valid: Block, row_mask: Block,
    LOSS: Constants, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    """For the rows in `row_mask`: the loss, row_max, log_sum = log Σ exp(z − row_max), and the argmax.

    Each lane runs its own online softmax, so there is no cross-thread reduction until the end.
    """
    z_label = apply_softcap(tl.load(row_ptrs + label.to(tl.int64) * stride, mask=valid, other=0.0), LOSS)[0]
    lane_max = tl.full((TILE.block_m, TILE.block_n), FLOAT32_MIN, tl.float32)
    lane_sum, z_sum = tl.zeros_like(lane_max), tl.zeros_like(lane_max)
    lane_argmax = tl.zeros(lane_max.shape, tl.int32)
    lanes = tl.arange(0, TILE.block_n)[None, :]
    prefetched = tl.load(
        row_ptrs + lanes.to(tl.int64) * stride, mask=row_mask & (lanes < LOSS.n_cols), other=0.0
    )
    for start in range(0, LOSS.n_cols, TILE.block_n):
        n, z = lanes + start, apply_softcap(prefetched, LOSS)[0]
        # Load one iteration ahead, or the narrow loads of a misaligned row would be serialised.
        next_n = n.to(tl.int64) + TILE.block_n
        prefetched = tl.load(row_ptrs + next_n * stride, mask=row_mask & (next_n < LOSS.n_cols), other=0.0)
        z_sum += tl.where(n < LOSS.num_classes, z, 0.0)
        z = tl.where(n < LOSS.num_classes, z, -float("inf"))
        is_new_max, alpha = z > lane_max, tl.exp(-tl.abs(z - lane_max))
        lane_sum = tl.where(is_new_max, lane_sum * alpha + 1, lane_sum + alpha)
        lane_max, lane_argmax = tl.where(is_new_max, z, lane_max), tl.where(is_new_max, n, lane_argmax)
    row_max = tl.max(lane_max, 1, keep_dims=True)
    log_sum = tl.log(tl.sum(lane_sum * tl.exp(lane_max - row_max), 1, keep_dims=True))
    margin = row_max - z_label
    if LOSS.smoothing > 0:
        margin *= 1 - LOSS.smoothing
        margin += (row_max - tl.sum(z_sum, 1, keep_dims=True) / LOSS.num_classes) * LOSS.smoothing
    loss = tl.where(valid, margin + log_sum, tl.where(active, float("nan"), 0.0))
    argmax = tl.min(tl.where(lane_max == row_max, lane_argmax, LOSS.num_classes), 1, keep_dims=True)
    return loss, row_max, log_sum, argmax


@triton.jit
def logit_grads(
    logits: Block, n: Block, label: Block, active: Block, valid: Block, row_max: Block, log_sum: Block,
    grad_loss: Block, LOSS: Constants,
) -> Block:  # fmt: skip
    """`grad_loss` times the gradient of each row's loss, at columns `n`."""
    z, dsoftcap = apply_softcap(logits, LOSS)
    p = tl.exp(z - row_max - log_sum)
    dz = p - tl.where(n == label, 1 - LOSS.smoothing, 0.0) - LOSS.smoothing / LOSS.num_classes
    return tl.where(active, dz * dsoftcap * tl.where(valid, grad_loss, float("nan")), 0.0)


@triton.jit
def apply_softcap(logits: Block, LOSS: Constants) -> tl.tuple:
    """The soft-capped logits in float32, and the softcap's derivative."""
    if LOSS.softcap > 0:
        tanh, derivative = tanh_with_grad(logits.to(tl.float32) * (1 / LOSS.softcap))
        return tanh * LOSS.softcap, derivative
    else:
        return logits.to(tl.float32), 1.0


@triton.jit(do_not_specialize=["n_rows"])
def cross_entropy_kernel(
    logits: Pointer, target: Pointer, losses: Pointer, lse: Pointer, n_rows: Scalar, strides: Strides,
    LOSS: Constants, TILE: Constants,
) -> None:  # fmt: skip
    stride_m, stride_n = strides
    m = block_indices(tl.program_id(0), TILE.block_m)[:, None]
    label, active, valid = load_labels(target, m, n_rows, LOSS)
    loss, row_max, log_sum, _ = row_losses(
        logits + m * stride_m, stride_n, label, active, valid, active, LOSS, TILE
    )
    tl.store(losses + m, loss, mask=m < n_rows)
    tl.store(lse + 2 * m, row_max, mask=m < n_rows)
    tl.store(lse + 2 * m + 1, log_sum, mask=m < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def cross_entropy_backward_kernel(
    logits: Pointer, target: Pointer, lse: Pointer, divisor: Pointer, grad: Pointer, grad_logits: Pointer,
    n_rows: Scalar, strides: Strides, GRAD_STRIDE: tl.constexpr, LOSS: Constants, TILE: Constants,
) -> None:  # fmt: skip
    stride_m, stride_n = strides
    NUM_N_BLOCKS: tl.constexpr = (LOSS.num_classes + TILE.block_n - 1) // TILE.block_n
    m = block_indices(tl.program_id(0) // NUM_N_BLOCKS, TILE.block_m)[:, None]
    n = tl.arange(0, TILE.block_n)[None, :] + tl.program_id(0) % NUM_N_BLOCKS * TILE.block_n
    label, active, valid = load_labels(target, m, n_rows, LOSS)
    mask = (m < n_rows) & (n < LOSS.num_classes)
    tile = tl.load(logits + m * stride_m + n.to(tl.int64) * stride_n, mask=mask)
    row_max, log_sum = tl.load(lse + 2 * m, mask=m < n_rows), tl.load(lse + 2 * m + 1, mask=m < n_rows)
    grad_loss = tl.load(grad + m * GRAD_STRIDE, mask=m < n_rows) / tl.load(divisor)
    tl.store(
        grad_logits + m * LOSS.num_classes + n,
        logit_grads(tile, n, label, active, valid, row_max, log_sum, grad_loss, LOSS),
        mask=mask,
    )


@triton.jit(do_not_specialize=["n_rows"])
def reduce_losses_kernel(
    losses: Pointer, target: Pointer, loss: Pointer, divisor: Pointer, n_rows: Scalar, MEAN: tl.constexpr,
    LOSS: Constants, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    acc, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int64)
    for block in range(tl.cdiv(n_rows, BLOCK)):
        m = block_indices(block, BLOCK)
        acc += tl.load(losses + m, mask=m < n_rows, other=0.0)
        _label, active, _valid = load_labels(target, m, n_rows, LOSS)
        counts += active.to(tl.int64)
    count = tl.maximum(tl.sum(counts) * MEAN, 1).to(tl.float32)
    tl.store(loss, tl.div_rn(tl.sum(acc), count))
    tl.store(divisor, count)


def plan_reduction(
    target: Tensor, reduction: str, config: LossConfig
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A function from the per-row losses and contiguous labels to the reduced loss and its divisor."""
    if reduction == "none":
        return lambda losses, _: (losses, losses.new_ones(()))
    fixed = {"n_rows": target.numel(), "MEAN": int(reduction == "mean"), "LOSS": config, "BLOCK": 4096}
    launch = Launch(reduce_losses_kernel, (1,), target.device, num_warps=16, **fixed)
    new_scalar = allocator((), torch.float32, target.device)

    def run(losses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        loss, divisor = new_scalar(), new_scalar()
        launch(losses, target, loss, divisor)
        return loss, divisor

    return run


def plan(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, softcap: float | None
) -> Function:
    device, rows = logits.device, RowView(logits)
    config = LossConfig.of(rows.width, rows.width, ignore_index, smoothing, softcap)
    tile = (FORWARD_FEW_ROWS if rows.count <= target_of(device).num_sms else FORWARD).tile(rows.width)
    fixed = {"n_rows": rows.count, "strides": rows.strides, "LOSS": config, "TILE": tile}
    grid = (cdiv(rows.count, tile.block_m),)
    launch = Launch(cross_entropy_kernel, grid, device, num_warps=tile.num_warps, **fixed)
    reduce = plan_reduction(target, reduction, config)
    new_losses = allocator(target.shape, torch.float32, device)
    new_lse = allocator((*target.shape, 2), torch.float32, device)

    def run(logits: Tensor, target: Tensor, *_: object) -> tuple[Tensor, ...]:
        target, losses, lse = target.contiguous(), new_losses(), new_lse()
        launch(rows(logits), target, losses, lse)
        loss, divisor = reduce(losses, target)
        return loss, lse, divisor

    return run


def plan_backward(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float,
    softcap: float | None, *_: Tensor,
) -> Function:  # fmt: skip
    rows, new_grad_logits = RowView(logits), allocator(logits.shape, logits.dtype, logits.device)
    tile = BACKWARD.tile(rows.width)
    launch = Launch(
        cross_entropy_backward_kernel,
        (cdiv(rows.count, tile.block_m) * cdiv(rows.width, tile.block_n),),
        logits.device,
        n_rows=rows.count,
        strides=rows.strides,
        GRAD_STRIDE=int(reduction == "none"),
        LOSS=LossConfig.of(rows.width, rows.width, ignore_index, smoothing, softcap),
        TILE=tile,
        num_warps=tile.num_warps,
    )

    def run(
        logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, softcap: Any,
        lse: Tensor, divisor: Tensor, grad: Tensor,
    ) -> Tensor:  # fmt: skip
        grad_logits = new_grad_logits()
        launch(rows(logits), target.contiguous(), lse, divisor, grad.contiguous(), grad_logits)
        return grad_logits

    return run
