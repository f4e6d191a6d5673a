"""The table of a verifying step, which has a row for each token where `RowTable` has one for each request.

A token's row is a copy of its request's, at its own position. So the embedding, the projections and the
sampler see a plain batch. The step's first kernel makes these rows, and `accept` advances the requests.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fusewright.llm.backends.cuda.row_table import (
    ADJUSTMENTS,
    COUNT,
    KEPT,
    MASK,
    OFFSET,
    PAGES,
    POSITION,
    REQUEST,
    START,
    STEP,
    TOKEN,
    RowTable,
)
from fusewright.llm.engine import runner
from fusewright.llm.engine.runner import PendingOutput, StepOutput, WorkItem
from fusewright.runtime.language import Pointer, Scalar, pdl_launch_dependents, pdl_wait
from fusewright.runtime.launch import Launch

MAX_ROWS = tl.constexpr(64)
MAX_TOKENS = tl.constexpr(runner.MAX_DRAFTS + 1)  # of one request
_VACANT = (0, -1, 0, 0)  # as a row of `TokenTable._layout`
_BLOCK = tl.constexpr(128)


class TokenTable:
    def __init__(self, requests: RowTable) -> None:
        self.requests, self.runner = requests, requests.runner
        self.stride, self.masks = requests.stride, requests.masks
        self.masked_rows = range(0)  # each row has its own row of `masks`
        self.table = requests.table.new_zeros(MAX_ROWS.value, self.stride)
        self.tokens = requests.tokens.new_zeros(MAX_ROWS.value)
        # Each row's request, offset, count and token. The device reads it where it is, which saves a copy.
        is_pinned = self.runner.stream is not None
        self._layout = torch.zeros(MAX_ROWS.value, 4, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self.pending: PendingOutput = StepOutput  # of the step that last read it; the runner sets it

    def update(self, items: Sequence[WorkItem], num_rows: int) -> None:
        """Item i must be row i of the requests' table."""
        self.pending()
        rows = [
            (index, offset, item.count, token)
            for index, item in enumerate(items)
            for offset, token in enumerate(item.tokens)
        ]
        self.masked_rows = range(len(rows))
        self._layout.numpy()[:num_rows] = rows + [_VACANT] * (num_rows - len(rows))

    def expand(self, num_rows: int) -> None:
        requests = self.requests
        launch = Launch(
            expand_kernel,
            (num_rows,),
            self.table.device,
            row_stride=self.stride,
            PAGE_SIZE=requests.page_size,
            NUM_GROUPS=requests.num_groups,
        )
        launch(self._layout, requests.table, self.table, self.tokens)

    def accept(self, num_rows: int, use_pdl: bool) -> None:
        options = {"USE_PDL": use_pdl, "launch_pdl": use_pdl, "num_warps": 1}
        launch = Launch(accept_kernel, (num_rows,), self.table.device, row_stride=self.stride, **options)
        launch(self.table, self.tokens, self.requests.table, self.requests.tokens)


@triton.jit(do_not_specialize=["row_stride"])
def expand_kernel(
    layout: Pointer, requests: Pointer, table: Pointer, tokens: Pointer, row_stride: Scalar,
    PAGE_SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    layout += 4 * index
    request, offset, count, token = (
        tl.load(layout),
        tl.load(layout + 1),
        tl.load(layout + 2),
        tl.load(layout + 3),
    )
    source, row = requests + request * row_stride, table + index * row_stride
    start = tl.where(count > 0, tl.load(source + POSITION), -1)
    mask_row = tl.where((count > 0) & (tl.load(source + MASK) >= 0), index, -1)
    size = (tl.maximum(start, 0) // PAGE_SIZE + 1).to(tl.int32) * NUM_GROUPS + PAGES
    for first in range(0, size, _BLOCK):
        field = first + tl.arange(0, _BLOCK)
        values = tl.load(source + field, mask=field < size)
        values = tl.where(field == POSITION, start + tl.maximum(offset, 0), values)
        values = tl.where(field == MASK, mask_row, values)
        values = tl.where(field == START, start, values)
        values = tl.where(field == OFFSET, offset, values)
        values = tl.where(field == COUNT, count, values)
        values = tl.where(field == TOKEN, token, values)
        values = tl.where(field == REQUEST, request, values)
        tl.store(row + field, values, mask=field < size)
    tl.store(tokens + index, token)


@triton.jit(do_not_specialize=["row_stride"])
def accept_kernel(
    table: Pointer, drawn: Pointer, requests: Pointer, next_tokens: Pointer, row_stride: Scalar,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Keep a request's draws up to the first that its next draft differs from, and advance it by as many."""
    pdl_launch_dependents(USE_PDL)
    index, n = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_TOKENS)
    row = table + index * row_stride
    start, count = tl.load(row + START), tl.load(row + COUNT)
    request, counts = tl.load(row + REQUEST), tl.load(row + ADJUSTMENTS)
    is_first = tl.load(row + OFFSET) == 0
    drafts = tl.load(row + (n + 1) * row_stride + TOKEN, mask=is_first & (n + 1 < count), other=-1)
    pdl_wait(USE_PDL)
    if is_first:
        tokens = tl.load(drawn + index + n, mask=n < count, other=0)
        last = tl.min(tl.where(tokens != drafts, n, MAX_TOKENS))
        tl.store(next_tokens + request, tl.sum(tl.where(n == last, tokens, 0)))
        tl.store(requests + request * row_stride + POSITION, start + last + 1)
        tl.store(requests + request * row_stride + STEP, tl.load(row + STEP))
        tl.store(row + KEPT, last + 1)
        if counts != 0:
            tl.atomic_add(counts.to(tl.pointer_type(tl.int32)) + tokens, 2, mask=n <= last, sem="relaxed")


@triton.jit
def find_tile(
    table: Pointer, row_stride: Scalar, num_rows: Scalar, index: Scalar, SIZE: tl.constexpr
) -> Scalar:
    """The first row of the step's tile number `index`, or `MAX_ROWS` if there are fewer.

    Each request's rows are cut into tiles of SIZE.
    """
    rows = tl.arange(0, MAX_ROWS)
    offsets = tl.load(table + rows * row_stride + OFFSET, mask=rows < num_rows, other=-1)
    begins = (offsets >= 0) & (offsets % SIZE == 0)
    return tl.sum((tl.cumsum(begins.to(tl.int32), 0) <= index).to(tl.int32))
