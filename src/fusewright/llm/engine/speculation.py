"""Speculative decoding: how many tokens to draft, and which of them the model accepts.

A draw depends only on the logits, the seed and the position. So the model draws at every drafted position as
it would have alone, and a draft is accepted if it equals that draw. The answer is then the same whatever the
drafts are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.reuse import common_length
from fusewright.llm.engine.runner import StepOutput, WorkItem

MAX_DRAFTS = 15
PRIOR_RATE, PRIOR_WEIGHT = 0.7, 2.0  # of acceptance, where there is no recent evidence
DECAY = 0.97  # of the evidence, with each token. So a drafter that has been dropped is tried again.


class Drafter(Protocol):
    cost: float  # of drafting one token, in plain steps of one row

    def new_state(self) -> Any:
        """What it keeps for one request."""

    def propose(self, state: Any, request: Request, count: int) -> list[int]:
        """Up to `count` tokens that may follow `request.tokens`."""


@dataclass
class _Record:
    """One drafter's recent work for one request."""

    drafter: Drafter
    state: Any
    accepted: float = 0.0
    checked: float = 0.0  # drafts after a rejected one do not count
    length: int = 0  # of the request, at the last update

    def rate(self, length: int) -> float:
        fade, self.length = DECAY ** (length - self.length), length
        self.accepted, self.checked = self.accepted * fade, self.checked * fade
        return (self.accepted + PRIOR_RATE * PRIOR_WEIGHT) / (self.checked + PRIOR_WEIGHT)


class Speculator:
    """`step_cost(n)` is a fixed estimate for a step of n tokens, so no choice depends on the clock."""

    def __init__(self, drafters: Sequence[Drafter], step_cost: Callable[[int], float]) -> None:
        self._drafters, self._step_cost = drafters, step_cost
        self._drafted_by: dict[Request, _Record] = {}  # in the step under way

    def draft(self, items: Sequence[WorkItem], page_size: int) -> list[WorkItem]:
        """Lengthen decode items whose tokens have all been delivered, within the pages that they have."""
        self._drafted_by = {}
        for request, start, _ in items:
            room = min(page_size - start % page_size, request.decode_end - start) - 1
            request.drafts = (
                [] if request.probe else self._propose(request, min(room, MAX_DRAFTS), len(items))
            )
        return [WorkItem(request, start, 1 + len(request.drafts)) for request, start, _ in items]

    def accept(self, items: Sequence[WorkItem], output: StepOutput) -> tuple[list[WorkItem], StepOutput]:
        """The step as if it had had an item for each position that counts."""
        kept, rows, first = list[WorkItem](), list[int](), 0
        for request, start, count in items:
            accepted = common_length(request.drafts, output.tokens[first : first + count])
            if (record := self._drafted_by.pop(request, None)) is not None:
                record.accepted += accepted
                record.checked += min(accepted + 1, count - 1)
            kept += [WorkItem(request, start + offset, 1) for offset in range(accepted + 1)]
            rows += range(first, first + accepted + 1)
            request.drafted_positions += range(start + 1, start + accepted + 1)
            request.drafts, request.num_computed, first = [], start + accepted + 1, first + count
        logprobs = {index: output.logprobs[row] for index, row in enumerate(rows) if row in output.logprobs}
        return kept, StepOutput([output.tokens[row] for row in rows], logprobs)

    def _propose(self, request: Request, limit: int, rows: int) -> list[int]:
        """From the first drafter that has anything worth verifying."""
        if request.draft_state is None:
            request.draft_state = [_Record(drafter, drafter.new_state()) for drafter in self._drafters]
        for record in request.draft_state:
            rate = record.rate(len(request.tokens))
            if count := self._best_count(rate, record.drafter.cost, limit, rows):
                proposed = record.drafter.propose(record.state, request, count)
                if drafts := list(takewhile(lambda t: t not in request.params.stop_token_ids, proposed)):
                    self._drafted_by[request] = record
                    return drafts
        return []

    def _best_count(self, rate: float, draft_cost: float, limit: int, rows: int) -> int:
        """The one with the highest throughput, if every row of the batch drafted alike."""

        def throughput(count: int) -> float:
            expected = (1 - rate ** (count + 1)) / (1 - rate)
            return expected / (self._step_cost(rows * (count + 1)) + rows * count * draft_cost)

        return max(range(limit + 1), key=throughput)
