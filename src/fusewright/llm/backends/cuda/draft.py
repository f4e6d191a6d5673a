"""Drafting with the MTP head: decode steps of a model of one layer, over a table of their own.

The host fills the table once, queues a graph for each draft, and waits only for the last.
"""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import mtp, row_table, sampler
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode import DecodeSteps
from fusewright.llm.backends.cuda.graph import LaunchGraph
from fusewright.llm.backends.cuda.row_table import RowTable
from fusewright.llm.engine.request import INVALID_TOKEN
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.engine.speculation import MAX_REQUESTS


class DraftTable:
    """Its rows are those of `RowTable`, a position back. Penalties do not count the drafts themselves."""

    def __init__(self, requests: RowTable) -> None:
        self.requests, self.runner = requests, requests.runner
        self.stride, self.masks = requests.stride, requests.masks
        self.ring = sampler.new_ring(MAX_REQUESTS, self.runner.device)
        # The tokens and then the table, so that one copy brings both.
        self._words = requests.table.new_zeros(MAX_REQUESTS * (1 + self.stride))
        is_pinned = self.runner.stream is not None
        self._staged = torch.zeros(len(self._words), dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self.tokens, self.table = self._words[:MAX_REQUESTS], self._words[MAX_REQUESTS:].view(-1, self.stride)

    def draft(self, items: Sequence[WorkItem], num_rows: int, graph: LaunchGraph) -> list[list[int]]:
        """See `MTPRunner`. `graph` is one step of `num_rows` rows."""
        ordered = sorted(items, key=lambda item: -item.count)  # so that those that are done are the last rows
        self._fill(ordered, num_rows)
        active = len(ordered)
        for step in range(ordered[0].count):
            if ordered[active - 1].count == step:
                active = sum(item.count > step for item in ordered)
                self.table[active:num_rows, row_table.POSITION.value] = -1
            graph.run()
        if self.runner.stream is not None:
            self.runner.stream.synchronize()
        drawn = self.ring.numpy()[: len(ordered), :, 0].tolist()
        drafts = {item.request: tokens[: item.count] for item, tokens in zip(ordered, drawn, strict=True)}
        return [list(takewhile(INVALID_TOKEN.__ne__, drafts[item.request])) for item in items]

    def clear(self) -> None:
        self.table[:, : row_table.PAGES.value] = 0
        self.table[:, row_table.POSITION.value] = -1

    def _fill(self, items: Sequence[WorkItem], num_rows: int) -> None:
        size = MAX_REQUESTS + num_rows * self.stride
        words = self._staged.numpy()[:size]
        rows = words[MAX_REQUESTS:].reshape(num_rows, -1)
        rows[len(items) :, : row_table.PAGES.value] = 0
        rows[len(items) :, row_table.POSITION.value] = -1
        for index, (request, start, count) in enumerate(items):
            has_new_page = (start + 1) % self.requests.page_size == 0
            values = self.requests.describe(request) if has_new_page else request.runner_state.values
            words[index], row = request.tokens[-1], rows[index]
            row[: len(values)] = values
            row[row_table.POSITION.value], row[row_table.DRAW_AHEAD.value] = start, 1
            row[row_table.NUM_LOGPROBS.value] = row[row_table.MASK.value] = -1
            row[row_table.COUNT.value] = count  # so that the sampler leaves the penalties' counts alone
        self._words[:size].copy_(self._staged[:size], non_blocking=True)


class DraftSteps(DecodeSteps):
    def __init__(self, rows: DraftTable, buffers: Buffers, has_long_row: bool) -> None:
        assert rows.runner.model.mtp is not None
        super().__init__(rows, buffers, has_long_row, rows.runner.model.mtp.model)

    def embed(self) -> Tensor:
        return mtp.HeadSteps(self.rows, self.buffers, self.projections).draft_inputs(super().embed())
