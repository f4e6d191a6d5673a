"""The k largest entries of each row, in order, without sorting the row.

A long row is read once for its chunk maxima (see `selection`). A second launch collects the indices of the
top k, and a third rank-sorts them: an entry's position is the number of entries that rank above it. A short
row goes straight to the rank sort. Values are copied, never rounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import selection
from fusewright.ops.common.selection import find_threshold, load_candidates, load_chunk_max, load_keys
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv
from fusewright.runtime.op import Function

MAX_SHORT_ROW = 128  # the rank sort is quadratic: for a longer row, two more launches are faster
RANK_BLOCK = 64


@triton.jit(do_not_specialize=["k"])
def collect_kernel(
    x: Pointer, workspace: Pointer, selected: Pointer, k: Scalar, n_cols: Scalar, strides: Strides,
    CHUNKS: Constants,
) -> None:  # fmt: skip
    row_id = tl.program_id(0).to(tl.int64)
    row = (x + row_id * strides[0], strides[1], n_cols)
    workspace += row_id * CHUNKS.per_row
    chunk_max = load_chunk_max(workspace, n_cols, CHUNKS)
    num_chunks, low, high = find_threshold(row, workspace, chunk_max, k, True, CHUNKS)

    # First take every entry above the threshold. Then ties with it fill the remaining slots, in index order.
    num_selected = 0
    for phase in tl.static_range(2):
        for start in range(0, num_chunks, CHUNKS.per_tile):
            keys, index = load_candidates(row, workspace, num_chunks, start, True, CHUNKS)
            take = (keys > high if phase == 0 else (keys >= low) & (keys <= high)).to(tl.int32)
            per_chunk = tl.sum(take, 1)
            slots = num_selected + (tl.cumsum(per_chunk) - per_chunk)[:, None] + tl.cumsum(take, 1) - 1
            tl.store(selected + row_id * k + slots, index, mask=(take == 1) & (slots < k))
            num_selected += tl.sum(per_chunk)


@triton.jit(do_not_specialize=["k", "count"])
def rank_kernel(
    x: Pointer, selected: Pointer, values: Pointer, indices: Pointer, k: Scalar, count: Scalar,
    n_cols: Scalar, strides: Strides, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sort `count` entries per row and keep k: those that `selected` lists, or without it the whole row."""
    programs_per_row = tl.cdiv(count, BLOCK)
    row_id = (tl.program_id(0) // programs_per_row).to(tl.int64)
    x += row_id * strides[0]
    row = (x, strides[1], n_cols)
    if selected is not None:
        selected += row_id * count
    slots = tl.program_id(0) % programs_per_row * BLOCK + tl.arange(0, BLOCK)
    keys, index = _load_selected(row, selected, slots, count)

    rank = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        other_keys, other_index = _load_selected(row, selected, start + tl.arange(0, BLOCK), count)
        higher = other_keys[:, None] > keys[None, :]
        earlier = (other_keys[:, None] == keys[None, :]) & (other_index[:, None] < index[None, :])
        rank += tl.sum((higher | earlier).to(tl.int32), 0)

    mask = (slots < count) & (rank < k)
    value = tl.load(x + index.to(tl.int64) * strides[1], mask=mask)
    tl.store(values + row_id * k + rank, value, mask=mask)
    tl.store(indices + row_id * k + rank, index, mask=mask)


@triton.jit
def _load_selected(row: tl.tuple, selected: Pointer, slots: Block, count: Scalar) -> tl.tuple:
    index = slots
    if selected is not None:
        index = tl.load(selected + slots, mask=slots < count, other=0)
    return load_keys(row, index, slots < count, True), index


def plan(x: Tensor, k: int) -> Function:
    rows, device, k = RowView(x), x.device, int(k)
    rank_only = rows.width <= MAX_SHORT_ROW or k == 0
    count = rows.width if rank_only else k
    chunks = selection.config(rows.width)
    common = {"k": k, "n_cols": rows.width, "strides": rows.strides}
    chunk_max = selection.chunk_max_launcher(rows, device, nan_largest=True)
    collect = Launch(collect_kernel, (rows.count,), device, **common, **chunks.options())
    grid = (rows.count * cdiv(count, RANK_BLOCK) if k else 0,)
    rank = Launch(rank_kernel, grid, device, **common, count=count, BLOCK=RANK_BLOCK, num_warps=2)
    new_workspace = chunks.workspace(rows.count, device)
    new_selected, new_values, new_indices = (
        allocator((*rows.leading, k), dtype, device) for dtype in (torch.int32, x.dtype, torch.int64)
    )

    def run(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        x, selected = rows(x), None
        if not rank_only:
            workspace, selected = new_workspace(), new_selected()
            chunk_max(x, workspace)
            collect(x, workspace, selected)
        values, indices = new_values(), new_indices()
        rank(x, selected, values, indices)
        return values, indices

    return run
