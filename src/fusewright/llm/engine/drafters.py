"""The sources of drafts."""

import sys
from dataclasses import dataclass, replace

from fusewright.llm.engine.pages import PagePool, PageTable
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import ModelRunner
from fusewright.llm.engine.scheduler import Scheduler

MATCH_LENGTHS = (3, 4, 8, 16)  # in tokens


@dataclass
class _History:
    text: str = ""  # a character for each token, so that `str.rfind` does the search


class LookupDrafter:
    """Proposes what followed the latest and longest earlier occurrence of the last few tokens."""

    cost = 0.0

    def new_state(self) -> _History:
        return _History()

    def propose(self, state: _History, request: Request, count: int) -> list[int]:
        tokens, source = request.tokens, None
        state.text += "".join(chr(token % sys.maxunicode) for token in tokens[len(state.text) :])
        for length in MATCH_LENGTHS:
            if (start := state.text.rfind(state.text[-length:], 0, -1)) < 0:
                break
            source = start + length
        if source is None:
            return []
        following = tokens[source : source + count]  # if that reaches the end, the text is a loop
        return (following * count)[:count]


class ModelDrafter:
    """A smaller model. Each proposal is a request of its own, which keeps its KV cache as a chat does."""

    def __init__(self, runner: ModelRunner, cost: float, max_context: int, vocab_size: int) -> None:
        """`vocab_size` counts the tokens that both models have."""
        self.cost, self._max_context, self._vocab_size = cost, max_context, vocab_size
        self._runner, self._pool = runner, PagePool(runner.allocator)

    def new_state(self) -> PageTable:
        return PageTable()

    def propose(self, state: PageTable, request: Request, count: int) -> list[int]:
        """It draws with the request's seed, so that it agrees with the model wherever their odds do."""
        count = min(count, self._max_context - len(request.tokens))
        if count < 1 or max([*request.tokens, *request.params.logit_bias]) >= self._vocab_size:
            return []
        draft = Request(request.tokens, count, replace(request.params, logprobs=None))
        draft.pages, draft.keeps_pages, draft.message_ends = state, True, (len(request.tokens) - 1,)
        scheduler = Scheduler(self._runner, self._pool, max_batch=1)
        scheduler.add(draft)
        while scheduler.has_unfinished and not scheduler.is_stalled:
            scheduler.step()
        return [token for token in draft.output_tokens if token < self._vocab_size]
