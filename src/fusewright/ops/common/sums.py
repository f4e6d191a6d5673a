"""Deterministic reduction of float32 partial sums across programs: the order of additions is fixed.

Many partial sums are reduced by a second launch (`split_reducer`). A few can be reduced in the same launch
by the last program to arrive, which an atomic counter identifies (`init_counter`, `arrive_is_last`).
"""

import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, matrix_shape, next_power_of_2
from fusewright.runtime.target import INTERPRETER, target_of

ShapeAndDtype = tuple[Sequence[int], torch.dtype]

MAX_SINGLE_PASS_ROWS = 1024  # above this, `plan_column_sum` reduces in two launches

# An arrival counter is an int64 that counts finished programs in its low byte. Zeroing it would cost a
# launch, so it starts as uninitialised memory, and these 56 arbitrary upper bits mark it as initialised.
_COUNTER_TAG = tl.constexpr(0x7A3D_91C6_E45B_0F00)


@triton.jit
def init_counter(counter: Pointer) -> None:
    """Every program that shares `counter` (at most 255) must call this before `arrive_is_last`."""
    current = tl.load(counter, volatile=True)
    initial = tl.full((), _COUNTER_TAG, tl.int64)
    tl.atomic_cas(counter, tl.where(current >> 8 == initial >> 8, 0, current), initial, sem="relaxed")


@triton.jit
def arrive_is_last(counter: Pointer, num_programs: Scalar) -> Scalar:
    """True in the last program to arrive, to which the stores of all the others are then visible."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") & 255 == num_programs - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit(do_not_specialize=["num_splits"])
def sum_splits_kernel(
    partials: Pointer,
    outs: tl.tuple,
    num_splits: Scalar,
    OFFSETS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sum the rows of `partials`. Columns `OFFSETS[k]` to `OFFSETS[k + 1]` go to `outs[k]`.

    Grid axis 1 splits the rows further. There is then a single output, with one row per split.
    """
    N: tl.constexpr = OFFSETS[len(outs)]
    cols = block_indices(tl.program_id(0), BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(tl.program_id(1).to(tl.int64) * BLOCK_M, num_splits, tl.num_programs(1) * BLOCK_M):
        rows = (tl.arange(0, BLOCK_M).to(tl.int64) + start)[:, None]
        mask = (rows < num_splits) & (cols < N)[None, :]
        acc += tl.load(partials + rows * ROW_STRIDE + cols[None, :], mask=mask, other=0.0)
    result = tl.sum(acc, 0)
    for k in tl.static_range(len(outs)):
        ptrs = outs[k] + tl.program_id(1) * N + (cols - OFFSETS[k])
        tl.store(ptrs, result, mask=(cols >= OFFSETS[k]) & (cols < OFFSETS[k + 1]))


def split_reducer(
    num_splits: int, outputs: Sequence[ShapeAndDtype], device: torch.device, *, padded: bool = False
) -> tuple[Callable[[], Tensor], Callable[[Tensor], tuple[Tensor, ...]]]:
    """Return an allocator of `num_splits` rows of partial sums, and a function that reduces them.

    A row holds all the `outputs`, flattened and concatenated. `padded` aligns each row to 16 elements.
    """
    offsets = [0]
    for shape, _ in outputs:
        offsets.append(offsets[-1] + math.prod(shape))
    n_cols = offsets[-1]
    row_stride = cdiv(n_cols, 16) * 16 if padded else n_cols
    block_n = clamp(next_power_of_2(n_cols // 512), 8, 256)  # small enough for the grid to fill the GPU
    if target_of(device) == INTERPRETER:  # its cost is per program
        block_n = 2048
    launch = Launch(
        sum_splits_kernel,
        (cdiv(n_cols, block_n),),
        device,
        num_splits=num_splits,
        OFFSETS=tuple(offsets),
        ROW_STRIDE=row_stride,
        BLOCK_M=4096 // block_n,
        BLOCK_N=block_n,
    )
    new_outs = [allocator(shape, dtype, device) for shape, dtype in outputs]

    def reduce(partials: Tensor) -> tuple[Tensor, ...]:
        outs = tuple([new() for new in new_outs])
        launch(partials, outs)
        return outs

    return allocator((num_splits, row_stride), torch.float32, device), reduce


def plan_column_sum(x: Tensor) -> Callable[[Tensor], Tensor]:
    """Sum `x` over all its rows. PyTorch's sum takes three to six times as long when the rows are short."""
    (n_rows, n_cols), device = matrix_shape(x), x.device
    num_splits = n_rows if n_rows <= MAX_SINGLE_PASS_ROWS else min(n_rows // 128, MAX_SINGLE_PASS_ROWS)
    new_partials, reduce = split_reducer(num_splits, [((n_cols,), x.dtype)], device)
    if num_splits == n_rows:
        return lambda x: reduce(x.contiguous())[0]
    block_n = clamp(next_power_of_2(n_cols), 8, 256)
    first_pass = Launch(
        sum_splits_kernel,
        (cdiv(n_cols, block_n), num_splits),
        device,
        num_splits=n_rows,
        OFFSETS=(0, n_cols),
        ROW_STRIDE=n_cols,
        BLOCK_M=4096 // block_n,
        BLOCK_N=block_n,
    )

    def run(x: Tensor) -> Tensor:
        first_pass(x.contiguous(), (partials := new_partials(),))
        return reduce(partials)[0]

    return run
