"""Finding the largest entries of a long row without sorting it.

Floats become int32 keys with the same order. One launch, spread over the GPU, finds the peak of every
small chunk of the row. The k largest entries can only lie in the chunks with the k highest peaks, so
one block per row lists those chunks and from then on reads nothing else: for the top 50 of 151,936
that is 2% of the row. The cutoff itself is found by bisection on the keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2

ABSENT = tl.constexpr(-(2**31))  # the key of padding: below that of any float


class Chunking(NamedTuple):
    size: int  # entries per chunk
    per_row: int  # chunks, rounded up to a power of two
    per_tile: int  # chunks that a block reads at once
    per_survey: int  # chunks per block in the launch that finds the peaks
    warps: int

    def options(self) -> dict[str, Any]:
        return {"CHUNKS": self, "num_warps": self.warps}

    def survey_blocks(self, width: int) -> int:
        return cdiv(width, self.size * self.per_survey)

    def workspace(self, rows: int, device: torch.device) -> Callable[[], Tensor]:
        """Allocates room for each row's peaks, which its list of chunks later replaces."""
        return allocator((rows, self.per_row), torch.int32, device)


def config(width: int) -> Chunking:
    padded = max(next_power_of_2(width), 32)
    size = max(8, padded // 4096)
    tile, warps = min(padded, 4096), clamp(padded // 512, 1, 16)
    return Chunking(size, padded // size, tile // size, max(min(tile, 2048) // size, 1), warps)


@triton.jit
def to_keys(x: Block, NAN_FIRST: tl.constexpr) -> Block:
    """Keys in the order of `x`. The two zeros tie; NaN is above everything, or else equal to -inf."""
    x = x.to(tl.float32)
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return tl.where(x != x, 0x7FFFFFFF if NAN_FIRST else -0x7F800001, keys)


@triton.jit
def to_floats(keys: Block) -> Block:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def load_keys(row: tl.tuple, index: Block, wanted: Block, NAN_FIRST: tl.constexpr) -> Block:
    """Keys of a row, which is given as (address, stride, width)."""
    address, step, width = row
    inside = wanted & (index < width)
    return tl.where(
        inside, to_keys(tl.load(address + index.to(tl.int64) * step, mask=inside), NAN_FIRST), ABSENT
    )


@triton.jit
def entries(chunks: Block, CHUNKS: Constants) -> Block:
    """The index of every entry of these chunks, one chunk a row."""
    return chunks[:, None] * CHUNKS.size + tl.arange(0, CHUNKS.size)[None, :]


@triton.jit
def survey_kernel(
    x: Pointer,
    workspace: Pointer,
    width: Scalar,
    strides: Strides,
    NAN_FIRST: tl.constexpr,
    CHUNKS: Constants,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    chunks = block_indices(tl.program_id(1), CHUNKS.per_survey)
    keys = load_keys((x + row * strides[0], strides[1], width), entries(chunks, CHUNKS), True, NAN_FIRST)
    tl.store(workspace + row * CHUNKS.per_row + chunks, tl.max(keys, 1))


def survey(rows: RowView, device: torch.device, *, nan_first: bool) -> Launch:
    """The launch `(x, workspace)` that finds the peaks."""
    chunks = config(rows.width)
    grid = (rows.count, chunks.survey_blocks(rows.width))
    return Launch(
        survey_kernel,
        grid,
        device,
        width=rows.width,
        strides=rows.strides,
        NAN_FIRST=nan_first,
        CHUNKS=chunks,
    )


@triton.jit
def load_peaks(workspace: Pointer, width: Scalar, CHUNKS: Constants) -> Block:
    chunks = tl.arange(0, CHUNKS.per_row)
    return tl.load(workspace + chunks, mask=chunks * CHUNKS.size < width, other=ABSENT)


@triton.jit
def load_listed(
    row: tl.tuple,
    workspace: Pointer,
    listed: Scalar,
    start: Scalar,
    NAN_FIRST: tl.constexpr,
    CHUNKS: Constants,
) -> tl.tuple:
    """Keys and indices of one tile of listed chunks, in the row's order."""
    slots = start + tl.arange(0, CHUNKS.per_tile)
    index = entries(tl.load(workspace + slots, mask=slots < listed, other=0), CHUNKS)
    return load_keys(row, index, (slots < listed)[:, None], NAN_FIRST), index


@triton.jit
def shortlist(
    row: tl.tuple, workspace: Pointer, peaks: Block, k: Scalar, NAN_FIRST: tl.constexpr, CHUNKS: Constants
) -> tl.tuple:
    """List the chunks that can hold one of the k largest entries, and return (their number, low, high).

    The keys from `low` up are the k largest, and any that tie with the last of those. Such ties, and no
    other value, lie from `low` to `high`.
    """
    GAP: tl.constexpr = 1 << (23 - row[0].dtype.element_ty.fp_mantissa_width)  # between unequal keys
    top = tl.max(peaks).to(tl.int64)
    bottom = tl.full((), ABSENT + 1, tl.int64)
    few = k <= row[2] // CHUNKS.size  # then the lowest peak is a start that saves several steps
    lowest = tl.min(tl.where(peaks == ABSENT, 0x7FFFFFFF, peaks)).to(tl.int64)
    low, high = tl.where(few, lowest, bottom), tl.where(few, top, bottom)
    while high - low >= GAP:
        middle = (low + high + 1) >> 1
        low, high = _narrow(low, middle, high, tl.sum((peaks >= middle.to(tl.int32)).to(tl.int32)), k)

    keep = (peaks >= low.to(tl.int32)).to(tl.int32)
    listed = tl.sum(keep)
    slots = tl.cumsum(keep) - 1
    tl.debug_barrier()  # every thread has read its peaks
    tl.store(workspace + slots, tl.arange(0, CHUNKS.per_row), mask=keep == 1)
    tl.debug_barrier()

    high = tl.where(k < row[2], top, low)
    held, _ = load_listed(row, workspace, listed, 0, NAN_FIRST, CHUNKS)  # usually all there is
    while high - low >= GAP:
        middle = (low + high + 1) >> 1
        counts = (held >= middle.to(tl.int32)).to(tl.int32)
        for start in range(CHUNKS.per_tile, listed, CHUNKS.per_tile):
            keys, _ = load_listed(row, workspace, listed, start, NAN_FIRST, CHUNKS)
            counts += (keys >= middle.to(tl.int32)).to(tl.int32)
        low, high = _narrow(low, middle, high, tl.sum(counts), k)
    return listed, low.to(tl.int32), high.to(tl.int32)


@triton.jit
def _narrow(low: Scalar, middle: Scalar, high: Scalar, count: Scalar, k: Scalar) -> tl.tuple:
    """One step of bisection, given that `count` keys reach `middle`. Exactly k of them ends it."""
    return tl.where(count >= k, middle, low), tl.where(
        count > k, high, tl.where(count == k, middle, middle - 1)
    )
