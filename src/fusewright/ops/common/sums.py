"""Adding up the float32 partial sums of several blocks, in a fixed order, so that every run agrees.

Many partial sums get a launch of their own, from `adder`. A few can be left to whichever of their
blocks ends last, which a ticket tells.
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

Part = tuple[Sequence[int], torch.dtype]  # the shape and dtype of one result

MOST_AT_ONCE = 1024  # rows for `plan_columns` to add up in one launch

# A ticket is an int64 that counts finished blocks. Zeroing it would cost a launch, so it starts as any
# uninitialised memory, and is known to be in use by these 56 arbitrary upper bits.
_IN_USE = tl.constexpr(0x7A3D_91C6_E45B_0F00)


@triton.jit
def take_ticket(ticket: Pointer) -> None:
    """Each of up to 255 blocks that share `ticket` calls this, some time before `ends_last`."""
    seen = tl.load(ticket, volatile=True)
    fresh = tl.full((), _IN_USE, tl.int64)
    tl.atomic_cas(ticket, tl.where(seen >> 8 == fresh >> 8, 0, seen), fresh, sem="relaxed")


@triton.jit
def ends_last(ticket: Pointer, blocks: Scalar) -> Scalar:
    """True in the last block to get here, which then sees what all of them have stored."""
    tl.debug_barrier()
    last = tl.atomic_add(ticket, 1, sem="acq_rel") & 255 == blocks - 1
    tl.store(ticket, 0, mask=last)
    return last


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(
    sums: Pointer,
    outs: tl.tuple,
    splits: Scalar,
    ENDS: tl.constexpr,
    ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `sums` holds every result in turn, and result k ends at `ENDS[k + 1]`.

    The grid's second axis shares out the rows, and then each share has its own row of the one result.
    """
    COUNT: tl.constexpr = ENDS[len(outs)]
    i = block_indices(tl.program_id(0), BLOCK)
    total = tl.zeros((DEPTH, BLOCK), tl.float32)
    for start in range(tl.program_id(1).to(tl.int64) * DEPTH, splits, tl.num_programs(1) * DEPTH):
        split = (tl.arange(0, DEPTH).to(tl.int64) + start)[:, None]
        inside = (split < splits) & (i < COUNT)[None, :]
        total += tl.load(sums + split * ROW + i[None, :], mask=inside, other=0.0)
    result = tl.sum(total, 0)
    for k in tl.static_range(len(outs)):
        place = outs[k] + tl.program_id(1) * COUNT + (i - ENDS[k])
        tl.store(place, result, mask=(i >= ENDS[k]) & (i < ENDS[k + 1]))


def adder(
    splits: int, parts: Sequence[Part], device: torch.device, *, padded: bool = False
) -> tuple[Callable[[], Tensor], Callable[[Tensor], tuple[Tensor, ...]]]:
    """A function that allocates `splits` rows of partial sums, and one that turns them into the results.

    `padded` rows are a multiple of 16 long, so that every one is aligned.
    """
    ends = [0]
    for shape, _ in parts:
        ends.append(ends[-1] + math.prod(shape))
    row = cdiv(ends[-1], 16) * 16 if padded else ends[-1]
    block = clamp(next_power_of_2(ends[-1] // 512), 8, 256)  # narrow, if that is needed to fill the GPU
    if target_of(device) == INTERPRETER:  # it pays by the block
        block = 2048
    launch = Launch(
        sum_splits_kernel,
        (cdiv(ends[-1], block),),
        device,
        splits=splits,
        ENDS=tuple(ends),
        ROW=row,
        DEPTH=4096 // block,
        BLOCK=block,
    )
    new_results = [allocator(shape, dtype, device) for shape, dtype in parts]

    def add_up(sums: Tensor) -> tuple[Tensor, ...]:
        results = tuple([new() for new in new_results])
        launch(sums, results)
        return results

    return allocator((splits, row), torch.float32, device), add_up


def plan_columns(x: Tensor) -> Callable[[Tensor], Tensor]:
    """The sum over all rows of `x`. PyTorch's takes three to six times as long when the rows are short."""
    (rows, width), device = matrix_shape(x), x.device
    shares = rows if rows <= MOST_AT_ONCE else min(rows // 128, MOST_AT_ONCE)
    new_sums, add_up = adder(shares, [((width,), x.dtype)], device)
    if shares == rows:
        return lambda x: add_up(x.contiguous())[0]
    block = clamp(next_power_of_2(width), 8, 256)
    sizes = {"splits": rows, "ENDS": (0, width), "ROW": width, "DEPTH": 4096 // block, "BLOCK": block}
    launch = Launch(sum_splits_kernel, (cdiv(width, block), shares), device, **sizes)

    def run(x: Tensor) -> Tensor:
        launch(x.contiguous(), (sums := new_sums(),))
        return add_up(sums)[0]

    return run
