"""Top-k selection over a long row, without a sort.

Floats are mapped to order-preserving int32 keys. A first launch, spread over the GPU, takes the maximum of
each small chunk of the row. The k largest entries can only lie in the k chunks with the largest maxima, so
one program per row lists those candidate chunks and reads nothing else: for the top 50 of 151,936 that is
2% of the row. The threshold itself is found by binary search on the keys.

Device functions take a row as the tuple `(pointer, stride, n_cols)`.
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

PAD_KEY = tl.constexpr(-(2**31))  # below the key of any float
NEG_INF_KEY = tl.constexpr(-0x7F800001)


class Chunking(NamedTuple):
    size: int  # entries per chunk
    per_row: int  # chunks per row, rounded up to a power of two
    per_tile: int  # chunks that a program loads at once
    per_program: int  # chunks per program in the launch that takes their maxima
    num_warps: int

    def options(self) -> dict[str, Any]:
        return {"CHUNKS": self, "num_warps": self.num_warps}

    def programs_per_row(self, n_cols: int) -> int:
        """For the launch that takes the chunk maxima."""
        return cdiv(n_cols, self.size * self.per_program)

    def workspace(self, rows: int, device: torch.device) -> Callable[[], Tensor]:
        """An allocator for each row's chunk maxima, which its list of candidate chunks later overwrites."""
        return allocator((rows, self.per_row), torch.int32, device)


def config(n_cols: int) -> Chunking:
    padded = max(next_power_of_2(n_cols), 32)
    size = max(8, padded // 4096)
    tile, num_warps = min(padded, 4096), clamp(padded // 512, 1, 16)
    return Chunking(size, padded // size, tile // size, max(min(tile, 2048) // size, 1), num_warps)


@triton.jit
def to_keys(x: Block, NAN_LARGEST: tl.constexpr) -> Block:
    """Order-preserving keys. -0 and +0 tie. NaN is larger than everything, or else equal to -inf."""
    x = x.to(tl.float32)
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return tl.where(x != x, 0x7FFFFFFF if NAN_LARGEST else NEG_INF_KEY, keys)


@triton.jit
def to_floats(keys: Block) -> Block:
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def load_keys(row: tl.tuple, index: Block, mask: Block, NAN_LARGEST: tl.constexpr) -> Block:
    """The keys at `index`, and PAD_KEY where masked or out of range."""
    x, stride, n_cols = row
    valid = mask & (index < n_cols)
    keys = to_keys(tl.load(x + index.to(tl.int64) * stride, mask=valid), NAN_LARGEST)
    return tl.where(valid, keys, PAD_KEY)


@triton.jit
def chunk_columns(chunks: Block, CHUNKS: Constants) -> Block:
    """The column indices that these chunks cover, as `[chunks, CHUNKS.size]`."""
    return chunks[:, None] * CHUNKS.size + tl.arange(0, CHUNKS.size)[None, :]


@triton.jit
def chunk_max_kernel(
    x: Pointer, workspace: Pointer, n_cols: Scalar, strides: Strides, NAN_LARGEST: tl.constexpr,
    CHUNKS: Constants,
) -> None:  # fmt: skip
    row_id = tl.program_id(0).to(tl.int64)
    chunks = block_indices(tl.program_id(1), CHUNKS.per_program)
    row = (x + row_id * strides[0], strides[1], n_cols)
    keys = load_keys(row, chunk_columns(chunks, CHUNKS), True, NAN_LARGEST)
    tl.store(workspace + row_id * CHUNKS.per_row + chunks, tl.max(keys, 1))


def chunk_max_launcher(rows: RowView, device: torch.device, *, nan_largest: bool) -> Launch:
    """The launch `(x, workspace)` that writes each chunk's largest key."""
    chunks = config(rows.width)
    return Launch(
        chunk_max_kernel,
        (rows.count, chunks.programs_per_row(rows.width)),
        device,
        n_cols=rows.width,
        strides=rows.strides,
        NAN_LARGEST=nan_largest,
        CHUNKS=chunks,
    )


@triton.jit
def load_chunk_max(workspace: Pointer, n_cols: Scalar, CHUNKS: Constants) -> Block:
    chunks = tl.arange(0, CHUNKS.per_row)
    return tl.load(workspace + chunks, mask=chunks * CHUNKS.size < n_cols, other=PAD_KEY)


@triton.jit
def load_candidates(
    row: tl.tuple, workspace: Pointer, num_chunks: Scalar, start: Scalar, NAN_LARGEST: tl.constexpr,
    CHUNKS: Constants,
) -> tl.tuple:  # fmt: skip
    """The keys and column indices of one tile of the `num_chunks` candidate chunks, in column order."""
    slots = start + tl.arange(0, CHUNKS.per_tile)
    index = chunk_columns(tl.load(workspace + slots, mask=slots < num_chunks, other=0), CHUNKS)
    return load_keys(row, index, (slots < num_chunks)[:, None], NAN_LARGEST), index


@triton.jit
def find_threshold(
    row: tl.tuple, workspace: Pointer, chunk_max: Block, k: Scalar, NAN_LARGEST: tl.constexpr,
    CHUNKS: Constants,
) -> tl.tuple:  # fmt: skip
    """Write the candidate chunks for the top k to `workspace`, and return `(num_chunks, low, high)`.

    The keys ≥ `low` are the k largest, plus any ties with the k-th. Those ties, and no other value, lie in
    `[low, high]`. A chunk whose maximum is given as PAD_KEY is left out.
    """
    x, _stride, n_cols = row
    ULP: tl.constexpr = 1 << (23 - x.dtype.element_ty.fp_mantissa_width)  # the least gap between two keys
    row_max = tl.max(chunk_max).to(tl.int64)
    min_key = tl.full((), PAD_KEY + 1, tl.int64)
    # With k chunks or more, starting from the least chunk maximum saves several steps.
    can_prune = k <= tl.sum((chunk_max != PAD_KEY).to(tl.int32))
    min_chunk_max = tl.min(tl.where(chunk_max == PAD_KEY, 0x7FFFFFFF, chunk_max)).to(tl.int64)
    low, high = tl.where(can_prune, min_chunk_max, min_key), tl.where(can_prune, row_max, min_key)
    while high - low >= ULP:
        mid = (low + high + 1) >> 1
        low, high = _bisect(low, mid, high, tl.sum((chunk_max >= mid.to(tl.int32)).to(tl.int32)), k)

    keep = (chunk_max >= low.to(tl.int32)).to(tl.int32)
    num_chunks = tl.sum(keep)
    slots = tl.cumsum(keep) - 1
    tl.debug_barrier()  # every thread has read its chunk maxima
    tl.store(workspace + slots, tl.arange(0, CHUNKS.per_row), mask=keep == 1)
    tl.debug_barrier()

    high = tl.where(k < n_cols, row_max, low)
    first_tile, _ = load_candidates(
        row, workspace, num_chunks, 0, NAN_LARGEST, CHUNKS
    )  # usually the only one
    while high - low >= ULP:
        mid = (low + high + 1) >> 1
        counts = (first_tile >= mid.to(tl.int32)).to(tl.int32)
        for start in range(CHUNKS.per_tile, num_chunks, CHUNKS.per_tile):
            keys, _ = load_candidates(row, workspace, num_chunks, start, NAN_LARGEST, CHUNKS)
            counts += (keys >= mid.to(tl.int32)).to(tl.int32)
        low, high = _bisect(low, mid, high, tl.sum(counts), k)
    return num_chunks, low.to(tl.int32), high.to(tl.int32)


@triton.jit
def _bisect(low: Scalar, mid: Scalar, high: Scalar, count: Scalar, k: Scalar) -> tl.tuple:
    """One step of the binary search, given that `count` keys are ≥ `mid`. Exactly k ends the search."""
    return tl.where(count >= k, mid, low), tl.where(count > k, high, tl.where(count == k, mid, mid - 1))
