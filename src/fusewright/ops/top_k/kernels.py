"""The k largest entries of each row, in order, without sorting the row.

A long row is read once to find its peaks (see `selection`), a second launch collects the winners in
index order, and a third puts each in its place by counting the winners that beat it. A short row goes
straight to the counting. Values are copied, never rounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import selection
from fusewright.ops.common.selection import load_keys, load_listed, load_peaks, shortlist
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv
from fusewright.runtime.op import Function

SHORT_ROW = 128  # counting costs the square of the width; past this, two more launches are quicker
RANK_BLOCK = 64


@triton.jit(do_not_specialize=["k"])
def collect_kernel(
    x: Pointer, workspace: Pointer, winners: Pointer, k: Scalar, width: Scalar, strides: Strides,
    CHUNKS: Constants,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    row = (x + number * strides[0], strides[1], width)
    workspace += number * CHUNKS.per_row
    listed, low, high = shortlist(row, workspace, load_peaks(workspace, width, CHUNKS), k, True, CHUNKS)

    # Everything above the cutoff wins. Entries on it fill the places that are left, first come first.
    taken = 0
    for tier in tl.static_range(2):
        for start in range(0, listed, CHUNKS.per_tile):
            keys, index = load_listed(row, workspace, listed, start, True, CHUNKS)
            wins = (keys > high if tier == 0 else (keys >= low) & (keys <= high)).to(tl.int32)
            per_chunk = tl.sum(wins, 1)
            place = taken + (tl.cumsum(per_chunk) - per_chunk)[:, None] + tl.cumsum(wins, 1) - 1
            tl.store(winners + number * k + place, index, mask=(wins == 1) & (place < k))
            taken += tl.sum(per_chunk)


@triton.jit(do_not_specialize=["k", "count"])
def rank_kernel(
    x: Pointer, winners: Pointer, values: Pointer, indices: Pointer, k: Scalar, count: Scalar,
    width: Scalar, strides: Strides, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Order `count` candidates a row and keep k. Without `winners`, the whole row are candidates."""
    across = tl.cdiv(count, BLOCK)
    number = (tl.program_id(0) // across).to(tl.int64)
    row = (x + number * strides[0], strides[1], width)
    if winners is not None:
        winners += number * count
    slots = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    keys, index = _candidates(row, winners, slots, count)

    rank = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        other_keys, other_index = _candidates(row, winners, start + tl.arange(0, BLOCK), count)
        higher = other_keys[:, None] > keys[None, :]
        earlier = (other_keys[:, None] == keys[None, :]) & (other_index[:, None] < index[None, :])
        rank += tl.sum((higher | earlier).to(tl.int32), 0)

    kept = (slots < count) & (rank < k)
    value = tl.load(row[0] + index.to(tl.int64) * strides[1], mask=kept)
    tl.store(values + number * k + rank, value, mask=kept)
    tl.store(indices + number * k + rank, index, mask=kept)


@triton.jit
def _candidates(row: tl.tuple, winners: Pointer, slots: Block, count: Scalar) -> tl.tuple:
    index = slots
    if winners is not None:
        index = tl.load(winners + slots, mask=slots < count, other=0)
    return load_keys(row, index, slots < count, True), index


def plan(x: Tensor, k: int) -> Function:
    rows, device, k = RowView(x), x.device, int(k)
    short = rows.width <= SHORT_ROW or k == 0
    count = rows.width if short else k
    chunks = selection.config(rows.width)
    layout = {"k": k, "width": rows.width, "strides": rows.strides}
    survey = selection.survey(rows, device, nan_first=True)
    collect = Launch(collect_kernel, (rows.count,), device, **layout, **chunks.options())
    grid = (rows.count * cdiv(count, RANK_BLOCK) if k else 0,)
    rank = Launch(rank_kernel, grid, device, **layout, count=count, BLOCK=RANK_BLOCK, num_warps=2)
    new_workspace = chunks.workspace(rows.count, device)
    new_winners, new_values, new_indices = (
        allocator((*rows.leading, k), dtype, device) for dtype in (torch.int32, x.dtype, torch.int64)
    )

    def run(x: Tensor, _: int) -> tuple[Tensor, Tensor]:
        x, winners = rows(x), None
        if not short:
            workspace, winners = new_workspace(), new_winners()
            survey(x, workspace)
            collect(x, workspace, winners)
        values, indices = new_values(), new_indices()
        rank(x, winners, values, indices)
        return values, indices

    return run
