"""A runner that has no model, and checks every read of a KV cache or a recurrent state."""

import copy

import pytest

from fusewright.llm.engine.drafters import AcceptanceStats
from fusewright.llm.engine.pages import PagePool
from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.reuse import common_length
from fusewright.llm.engine.runner import StepOutput

END, POISON, VOCABULARY, PAGE, FULL = 0, 99, 23, 4, 2**24


def next_token(context, mask=None):
    """Depends on every token, so that one that is lost, repeated or misplaced shows."""
    bits = -1 if mask is None else int.from_bytes(mask, "little")
    allowed = [token for token in range(VOCABULARY) if bits >> token & 1] or [END]
    return allowed[hash(tuple(context)) % len(allowed)]


def alone(prompt, max_new_tokens, grammar=None):
    tokens = []
    while len(tokens) < max_new_tokens and END not in tokens and not (grammar and grammar.is_complete):
        tokens.append(next_token(prompt + tokens, grammar and grammar.mask()))
        if grammar:
            grammar.accept(tokens[-1])
    return tokens


class FakeGrammar:
    """Its masks depend on every token that it has accepted, and some allow any."""

    def __init__(self, length):
        self.length, self.tokens = length, []

    @property
    def is_complete(self):
        return len(self.tokens) == self.length

    def accept(self, token):
        self.tokens.append(token)

    def fork(self):
        return copy.deepcopy(self)

    def mask(self):
        bits = hash(tuple(self.tokens)) % 2**VOCABULARY
        return (bits | 2).to_bytes(4, "little") if bits % 5 else None


class FakeDrafter:
    """It knows the model, and is wrong at every position that `period` divides."""

    cost = 0.0

    def __init__(self, period):
        self.period, self.counts = period, []

    def new_state(self):
        return AcceptanceStats()

    def acceptance(self, state, request):
        return state.acceptance(request)

    def propose(self, jobs):
        for state, request, count in jobs:
            state.drafts = self._draft(request, count)
        return [job.state.drafts for job in jobs]

    def _draft(self, request, count):
        self.counts.append(count)
        tokens, grammar = list(request.tokens), request.grammar and request.grammar.fork()
        for _ in range(count):
            token = next_token(tokens, grammar and grammar.mask())
            tokens.append(token if len(tokens) % self.period else token % (VOCABULARY - 1) + 1)
            if grammar:
                grammar.accept(tokens[-1])
        return tokens[len(request.tokens) :]


class FakeRunner:
    """A slot of its KV cache, and a state, hold the whole prefix up to their position."""

    page_size, max_verified = PAGE, 64

    def __init__(
        self, max_prefill_tokens=8, queue_depth=3, windows=(FULL,), state_pages=0, short_context=FULL,
        max_pages=None,
    ):  # fmt: skip
        self.max_prefill_tokens, self.queue_depth = max_prefill_tokens, queue_depth
        self.windows, self.state_pages, self.short_context = windows, state_pages, short_context
        self.max_pages, self.batches, self.pool, self.allocator = max_pages, [], PagePool(self), self

    def step_cost(self, rows, drafts):
        return 1.0 if not drafts else 1.1

    def can_hold(self, num_live, num_new):
        return self.max_pages is None or num_live + num_new <= self.max_pages

    def allocate(self):
        return [None] * PAGE

    def allocate_state(self):
        return [None]

    def copy_state(self, source, target):
        assert source != [None] == target
        target[:] = source

    def submit(self, batch):
        self.batches.append(([item[1:] for item in batch.prefill], len(batch.decode)))
        assert sum(item.count for item in batch.prefill) <= self.max_prefill_tokens
        assert self.can_hold(len(self.pool), 0)
        if any(POISON in item.tokens for item in batch.prefill):
            raise MemoryError("poison")
        items = [*batch.prefill, *batch.decode]
        assert len({item.request for item in items}) == len(items)
        contexts = [
            r.tokens[: start + n] + r.drafts if start < len(r.tokens) else r.runner_state
            for r, start, n in items
        ]
        for item, context in zip(items, contexts, strict=True):
            self._attend(item, context)
        if self.state_pages:
            self._recur(items, contexts, is_prefill=bool(batch.prefill))
        assert (batch.build_masks is not None) == any(item.request.grammar for item in batch.decode)
        masks, tokens = batch.build_masks() if batch.build_masks else {}, []
        for (request, start, count), context in zip(batch.decode, contexts, strict=False):
            drawn = [next_token(context[: start + 1 + i], masks.get(len(tokens) + i)) for i in range(count)]
            end = start + 1 + common_length(request.drafts, drawn)
            if request.pages.states:
                request.pages.state_at(end)[0] = (request.is_long, context[:end])
            tokens += drawn
            request.runner_state = [*context[:end], drawn[end - start - 1]]
        return lambda: StepOutput(tokens)

    def _attend(self, item, context):
        request = item.request
        assert len(context) == item.end <= request.max_computed
        assert request.is_long == (max(item.end, len(request.tokens)) > self.short_context)
        for window, pages in zip(self.windows, request.pages.groups, strict=True):
            for position in range(max(item.start + 1 - window, 0), item.end):
                page, slot = pages[position // PAGE], position % PAGE
                prefix = (window, request.is_long, context[: position + 1])
                if position >= item.start:
                    assert not page.is_shared or page.data[slot] is None or request.keeps_pages
                    page.data[slot] = prefix
                assert page.data[slot] == prefix

    def _recur(self, items, contexts, is_prefill):
        """Every read comes before any write, as a kernel may have it."""
        for (request, start, _), context in zip(items, contexts, strict=True):
            assert len(request.pages.states) in (1, self.queue_depth)
            assert not start or request.pages.state_at(start) == [(request.is_long, context[:start])]
        for item, context in zip(items, contexts, strict=True):
            snapshots = item.snapshots if is_prefill else []
            assert len(snapshots) <= 4 and all(state == [None] for _, state in snapshots)
            for position, state in [*snapshots, (item.end, item.request.pages.state_at(item.end))]:
                state[0] = (item.request.is_long, context[:position])

    @property
    def prefilled(self):
        return sum(count for prefill, _ in self.batches for _, count in prefill)


def request(prompt, max_new_tokens, stop=(), cache=None, **attributes):
    made = Request(prompt, max_new_tokens, SamplingParams(stop_token_ids=frozenset(stop)))
    made.prefix_cache = cache if max_new_tokens else None
    vars(made).update(attributes)
    return made


def drain(scheduler, *requests):
    for each in requests:
        scheduler.add(each)
    for _ in range(2000):
        if not scheduler.has_unfinished:
            return requests
        scheduler.step()
        assert not scheduler.is_stalled and len(scheduler.in_flight) <= scheduler.runner.queue_depth
    pytest.fail("it does not finish")
