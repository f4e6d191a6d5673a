"""Drafts from a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat

from fusewright.llm.engine.pages import PagePool, PageTable
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.reuse import common_length
from fusewright.llm.engine.runner import ModelRunner
from fusewright.llm.engine.scheduler import Scheduler
from fusewright.llm.engine.speculation import DraftJob

PRIOR_RATE, PRIOR_WEIGHT = 0.75, 4.0  # of acceptance, where there is no recent evidence
DECAY = 0.98  # of the evidence, with each token. So a drafter that has been dropped is tried again.


@dataclass
class AcceptanceStats:
    """How many of a model's recent drafts for one request were accepted."""

    accepted: float = 0.0
    checked: float = 0.0  # drafts after a rejected one do not count
    length: int = 0  # of the request, at the last update
    drafts: Sequence[int] = ()  # that were proposed then

    def acceptance(self, request: Request) -> Iterable[float]:
        if new := request.tokens[self.length :]:
            accepted, decay = common_length(self.drafts, new), DECAY ** len(new)
            self.accepted = self.accepted * decay + accepted
            self.checked = self.checked * decay + min(accepted + 1, len(self.drafts), len(new))
            self.length, self.drafts = len(request.tokens), ()
        return repeat((self.accepted + PRIOR_RATE * PRIOR_WEIGHT) / (self.checked + PRIOR_WEIGHT))


@dataclass
class _DraftState:
    pages: PageTable = field(default_factory=PageTable)
    stats: AcceptanceStats = field(default_factory=AcceptanceStats)


class ModelDrafter:
    """A smaller model. Each proposal is a request of its own, which keeps its KV cache as a chat does."""

    def __init__(self, runner: ModelRunner, cost: float, max_context: int, vocab_size: int) -> None:
        """`vocab_size` counts the tokens that both models have."""
        self.cost, self._max_context, self._vocab_size = cost, max_context, vocab_size
        self._runner, self._pool = runner, PagePool(runner.allocator)
        self._wait_for_weights = runner.begin_call()

    def new_state(self) -> _DraftState:
        return _DraftState()

    def acceptance(self, state: _DraftState, request: Request) -> Iterable[float]:
        return state.stats.acceptance(request)

    def propose(self, jobs: Sequence[DraftJob]) -> list[list[int]]:
        """It draws with the request's seed, so that it agrees with the model wherever their odds do.

        A runner that queues its steps takes one more than is awaited, while the model verifies. That step
        caches the last draft, which would else need a prefill when all are accepted.
        """
        scheduler, drafts = Scheduler(self._runner, self._pool, len(jobs)), list(map(self._request, jobs))
        with self._runner.activate():
            self._wait_for_weights()
            for draft in drafts:
                scheduler.add(draft)
            while scheduler.has_unfinished and not scheduler.is_stalled:
                for draft in scheduler.step():
                    if len(draft.tokens) == draft.max_computed:
                        scheduler.abort(draft)
        for (state, _, _), draft in zip(jobs, drafts, strict=True):
            state.stats.drafts = [token for token in draft.output_tokens if token < self._vocab_size]
        return [state.stats.drafts for state, _, _ in jobs]

    def warmup(self, max_batch: int) -> None:
        with self._runner.activate():
            self._wait_for_weights()
            self._runner.warmup(max_batch)

    def _request(self, job: DraftJob) -> Request:
        state, request, count = job
        count = min(count, self._max_context - len(request.tokens) - 1)
        is_possible = count > 0 and max([*request.tokens, *request.params.logit_bias]) < self._vocab_size
        draft = Request(
            request.tokens, count + 1 if is_possible else 0, replace(request.params, logprobs=None)
        )
        draft.pages, draft.keeps_pages, draft.message_ends = state.pages, True, (len(request.tokens) - 1,)
        return draft
