"""Drafting with a model's own MTP head.

The head's KV cache is one more layer of the model's pages, so prefix caching, chats and preemption need not
know of it. Every step of the model writes the head's entry at each of its positions p, from the hidden state
there and token p + 1. The last entry of a reused prefix may so stem from another next token, which can cost
a draft but never changes an answer.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Protocol

from fusewright.llm.engine.drafters import AcceptanceStats
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.engine.speculation import DraftJob
from fusewright.llm.models.weights import Model

MAX_DEPTH = 8  # drafts in a row. The CUDA sampler's ring holds as many steps.


class MTPRunner(Protocol):
    model: Model

    def draft_mtp(self, items: Sequence[WorkItem]) -> list[list[int]]:
        """Run the head for each item's positions, the first of which comes before the request's latest token.

        It draws as the model will draw for the same token, so the two agree wherever their odds do.
        """


class MTPDrafter:
    def __init__(self, runner: MTPRunner) -> None:
        model, self._runner = runner.model, runner
        assert model.mtp is not None
        head = model.mtp.model
        shared = model.lm_head.weight.nbytes if head.lm_head is model.lm_head else 0
        self.cost = (head.active_bytes(1) + shared) / model.active_bytes(1)

    def new_state(self) -> AcceptanceStats:
        return AcceptanceStats()

    def acceptance(self, state: AcceptanceStats, request: Request) -> Iterable[float]:
        """Only a decode step leaves a hidden state, so the first one after a prefill has no drafts."""
        return islice(
            state.acceptance(request), MAX_DEPTH if request.num_computed > request.prefill_end else 0
        )

    def propose(self, jobs: Sequence[DraftJob]) -> list[list[int]]:
        items = [WorkItem(request, request.num_computed - 1, count) for _, request, count in jobs]
        for job, drafts in zip(jobs, proposed := self._runner.draft_mtp(items), strict=True):
            job.state.drafts = drafts
        return proposed

    def warmup(self, max_batch: int) -> None:
        """The runner's own covers its head."""
