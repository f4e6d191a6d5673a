"""Speculative decoding: how many tokens to draft, and which of them the model accepts.

A draw depends only on the logits, the seed and the position. So the model draws at every drafted position as
it would have alone, and a draft is accepted if it equals that draw. The answer is then the same whatever the
drafts are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, takewhile
from operator import mul
from typing import Any, NamedTuple, Protocol

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.reuse import common_length
from fusewright.llm.engine.runner import MAX_DRAFTS, StepOutput, Verifier, WorkItem

MIN_CHANCE = 0.03  # a draft that is less likely to be accepted is not considered
MAX_REQUESTS = 16  # in a larger batch, looking for drafts would keep the host from queueing steps
PATIENCE = 8  # tokens; see `Speculator.wants_tokens`


class DraftJob(NamedTuple):
    """All of the request's tokens have been delivered, and its pages have room for the drafts."""

    state: Any
    request: Request
    count: int  # type: ignore[assignment]  # hides tuple.count


class Drafter(Protocol):
    cost: float  # of drafting one token, in plain steps of as many rows

    def new_state(self) -> Any:
        """What it keeps for one request."""

    def acceptance(self, state: Any, request: Request) -> Iterable[float]:
        """The chance that each draft after `request.tokens` is accepted, if those before it are."""

    def propose(self, jobs: Sequence[DraftJob]) -> list[list[int]]:
        """Up to `count` tokens for each."""

    def warmup(self, max_batch: int) -> None: ...


class _Offer(NamedTuple):
    drafter: Drafter
    state: Any
    request: Request
    chances: list[float]  # that each draft and all before it are accepted


class Speculator:
    """Its costs are fixed estimates, so no choice depends on the clock."""

    def __init__(self, drafters: Sequence[Drafter], verifier: Verifier) -> None:
        self.drafters, self._verifier, self._page_size = drafters, verifier, verifier.allocator.page_size

    def warmup(self, max_batch: int) -> None:
        self._verifier.warmup(max_batch, verify=True)
        for drafter in self.drafters:
            drafter.warmup(min(max_batch, MAX_REQUESTS))

    def wants_tokens(self, requests: Sequence[Request]) -> bool:
        """Whether to wait for the steps in flight, since drafts can only follow a token that is known.

        A lone request also waits at its start and after an accepted draft, where a copy often begins.
        """
        if len(requests) == 1 and requests[0].probe is None:
            latest = (requests[0].drafted_positions or [requests[0].prompt_length])[-1]
            if len(requests[0].tokens) - latest < PATIENCE:
                return True
        return bool(self._plan(requests))

    def draft(self, items: Sequence[WorkItem]) -> Sequence[WorkItem]:
        """Lengthen decode items whose tokens have all been delivered."""
        if not (plan := self._plan([item.request for item in items])):
            return items
        for drafter, jobs in plan.items():
            for (_, request, _), drafts in zip(jobs, drafter.propose(jobs), strict=True):
                request.drafts = _before_any(request.params.stop_token_ids, drafts)
        return [WorkItem(request, start, 1 + len(request.drafts)) for request, start, _ in items]

    def _plan(self, requests: Sequence[Request]) -> dict[Drafter, list[DraftJob]]:
        if len(requests) > MAX_REQUESTS:
            return {}
        offers = [offer for request in requests if (offer := self._best_offer(request))]
        plan = defaultdict[Drafter, list[DraftJob]](list)
        for index, count in self._allot(offers, len(requests))[1].items():
            drafter, state, request, _ = offers[index]
            plan[drafter].append(DraftJob(state, request, count))
        return plan

    def _best_offer(self, request: Request) -> _Offer | None:
        """Drafts stay within the page of the latest token."""
        if request.probe is not None:
            return None
        if request.draft_state is None:
            request.draft_state = [drafter.new_state() for drafter in self.drafters]
        start, offers = request.num_computed, []
        limit = min(self._page_size - start % self._page_size, request.decode_end - start, MAX_DRAFTS + 1) - 1
        for drafter, state in zip(self.drafters, request.draft_state, strict=True):
            chances = accumulate(islice(drafter.acceptance(state, request), limit), mul)
            if likely := list(takewhile(MIN_CHANCE.__le__, chances)):
                offers.append(_Offer(drafter, state, request, likely))
        if len(offers) > 1:
            return max(offers, key=lambda offer: self._allot([offer], 1)[0])
        return offers[0] if offers else None

    def _allot(self, offers: Sequence[_Offer], rows: int) -> tuple[float, Counter[int]]:
        """The highest expected throughput, and how many drafts of each offer give it.

        The likeliest drafts are taken first. Those of one drafter and depth are made in one batch.
        """
        step_cost, sharing = self._verifier.step_cost, Counter(offer.drafter for offer in offers)
        prices = {drafter: drafter.cost * step_cost(n, 0) / n for drafter, n in sharing.items()}
        drafts = sorted((-chance, i) for i, offer in enumerate(offers) for chance in offer.chances)
        tokens, drafting_cost, best, best_count = float(rows), 0.0, rows / step_cost(rows, 0), 0
        for count, (chance, index) in enumerate(drafts[: self._verifier.max_verified - rows], 1):
            tokens, drafting_cost = tokens - chance, drafting_cost + prices[offers[index].drafter]
            if (throughput := tokens / (step_cost(rows, count) + drafting_cost)) > best:
                best, best_count = throughput, count
        return best, Counter(index for _, index in drafts[:best_count])


def _before_any(ends: frozenset[int], tokens: list[int]) -> list[int]:
    return list(takewhile(lambda token: token not in ends, tokens))


def accept(items: Sequence[WorkItem], output: StepOutput) -> tuple[list[WorkItem], StepOutput]:
    """A verifying step, as if it had had an item for each position that counts."""
    kept, rows, first = list[WorkItem](), list[int](), 0
    for request, start, count in items:
        accepted = common_length(request.drafts, output.tokens[first : first + count])
        kept += [WorkItem(request, start + offset, 1) for offset in range(accepted + 1)]
        rows += range(first, first + accepted + 1)
        request.drafted_positions += range(start + 1, start + accepted + 1)
        request.drafts, request.num_computed, first = [], start + accepted + 1, first + count
    logprobs = {index: output.logprobs[row] for index, row in enumerate(rows) if row in output.logprobs}
    return kept, StepOutput([output.tokens[row] for row in rows], logprobs)
