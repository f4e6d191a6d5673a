"""The scheduler and the page manager, against a runner that has no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.llm.engine import scheduler as scheduling
from fusewright.llm.engine.pages import PagePool
from fusewright.llm.engine.prefix_cache import PrefixCache
from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.runner import StepOutput
from fusewright.llm.engine.scheduler import Scheduler

END, POISON, PAGE, FULL = 0, 99, 4, 2**24


def next_token(context):
    """Depends on every token, so that one that is lost, repeated or misplaced shows."""
    return hash(tuple(context)) % 23


def alone(prompt, max_new_tokens):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_new_tokens and (len(tokens) == len(prompt) or tokens[-1] != END):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner:
    """A slot of its KV cache holds the whole prefix up to its position, and every read is checked."""

    page_size, state_pages, short_context = PAGE, 0, FULL

    def __init__(self, max_prefill_tokens=8, queue_depth=3, windows=(FULL,), max_pages=None):
        self.max_prefill_tokens, self.queue_depth = max_prefill_tokens, queue_depth
        self.windows, self.max_pages = windows, max_pages
        self.batches, self.pool = [], PagePool(self)

    def can_hold(self, num_live, num_new):
        return self.max_pages is None or num_live + num_new <= self.max_pages

    def allocate(self):
        return [None] * PAGE

    def submit(self, batch):
        self.batches.append(([item[1:] for item in batch.prefill], len(batch.decode)))
        assert sum(item.count for item in batch.prefill) <= self.max_prefill_tokens and self.can_hold(
            len(self.pool), 0
        )
        if any(POISON in item.tokens for item in batch.prefill):
            raise MemoryError("poison")
        for item in batch.prefill:
            self._attend(item, item.request.tokens[: item.end])
        for item in batch.decode:
            context = item.request.tokens[: item.end] if item.tokens else item.request.runner_state
            self._attend(item, context)
            item.request.runner_state = [*context, next_token(context)]
        output = StepOutput([item.request.runner_state[-1] for item in batch.decode])
        return lambda: output

    def _attend(self, item, context):
        assert len(context) == item.end <= item.request.max_computed
        for window, pages in zip(self.windows, item.request.pages.groups, strict=True):
            for position in range(max(item.start + 1 - window, 0), item.end):
                slots, prefix = pages[position // PAGE].data, (window, context[: position + 1])
                if position >= item.start:
                    assert (
                        not pages[position // PAGE].is_shared
                        or slots[position % PAGE] is None
                        or item.request.keeps_pages
                    )
                    slots[position % PAGE] = prefix
                assert slots[position % PAGE] == prefix

    @property
    def prefilled(self):
        return sum(count for prefill, _ in self.batches for _, count in prefill)


def request(prompt, max_new_tokens, stop=(), cache=None):
    made = Request(prompt, max_new_tokens, SamplingParams(stop_token_ids=frozenset(stop)))
    made.prefix_cache = cache if max_new_tokens else None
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


def test_prefill_packs_short_prompts_and_cuts_only_long_ones():
    runner = FakeRunner(max_prefill_tokens=4)
    drain(Scheduler(runner, runner.pool, 4), *[request([1] * length, 1) for length in (3, 1, 3, 8)])
    assert runner.batches == [([(0, 2), (0, 2)], 0), ([(0, 4)], 0), ([(4, 3)], 0), ([], 4)]


def test_steps_are_queued_ahead_but_never_past_the_length():
    scheduler = Scheduler(runner := FakeRunner(), runner.pool, 1)
    scheduler.add(only := request([1], 4))
    assert [scheduler.step() for _ in range(3)] == [[], [], [only]] and len(only.output_tokens) == 1
    drain(scheduler)
    assert len(runner.batches) == 4 and only.finish_reason == "length"


def test_a_long_prompt_is_interleaved_with_decoding(monkeypatch):
    monkeypatch.setattr(scheduling, "INTERLEAVED_PREFILL_TOKENS", 2)
    scheduler = Scheduler(runner := FakeRunner(), runner.pool, 2, interleave=True)
    scheduler.add(request([1], 9))
    scheduler.step()
    drain(scheduler, request([2] * 6, 1))
    assert runner.batches[1:7] == [([(0, 2)], 0), ([], 1), ([(2, 2)], 0), ([], 1), ([(4, 1)], 0), ([], 2)]


def test_a_waiting_request_takes_the_slot_of_an_aborted_one():
    scheduler = Scheduler(runner := FakeRunner(queue_depth=1), runner.pool, 1)
    first, second, third = requests = [request([token], 9) for token in (1, 2, 3)]
    for each in requests:
        scheduler.add(each)
    scheduler.step()
    for each in (first, second, first):
        scheduler.abort(each)
    drain(scheduler)
    assert [(r.finish_reason, len(r.output_tokens)) for r in requests] == [
        ("abort", 1),
        ("abort", 0),
        ("length", 9),
    ]
    assert third.output_tokens == alone([3], 9)


def test_a_shared_prefix_is_computed_once_even_by_prompts_that_run_apart():
    prompts = [[7] * 9 + [token] * 3 for token in range(1, 6)]
    cache = PrefixCache.for_batch((runner := FakeRunner(max_prefill_tokens=64)).pool, prompts, b"")
    done = drain(Scheduler(runner, runner.pool, 2), *[request(prompt, 2, cache=cache) for prompt in prompts])
    assert [r.num_cached for r in done] == [0, 8, 8, 8, 8] and runner.prefilled == 11 + 4 * 3
    assert len(runner.pool) == 2  # only what is shared is kept


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    runner = FakeRunner(max_pages=5)
    cache, scheduler = PrefixCache(runner.pool, 99), Scheduler(runner, runner.pool, 1)
    done = drain(scheduler, *[request([token] * 9, 1, cache=cache) for token in (1, 2, 1, 3, 1, 2)])
    assert [r.num_cached for r in done] == [0, 0, 8, 0, 8, 0]


def test_a_window_lets_a_long_sequence_live_in_two_pages():
    runner = FakeRunner(windows=(5,), max_pages=2)
    [done] = drain(Scheduler(runner, runner.pool, 1), request([1] * 30, 30))
    assert len(done.output_tokens) == 30 and runner.prefilled == 29


def test_the_newest_request_is_preempted_and_recomputed():
    runner = FakeRunner(max_pages=4)
    done = drain(Scheduler(runner, runner.pool, 2), request([1, 2], 12), request([3, 4], 12))
    assert [len(r.output_tokens) for r in done] == [12, 12] and runner.prefilled == 1 + 1 + 8


PROMPTS = st.builds(
    lambda stem, length, tail: ([stem] * length) + tail,
    st.integers(1, 2),
    st.integers(0, 14),
    st.lists(st.sampled_from([1, 2, 3] * 5 + [POISON]), min_size=1, max_size=5),
)
EVENTS = st.lists(
    st.tuples(PROMPTS, st.integers(0, 14), st.booleans())
    | st.just("step")
    | st.just("step")
    | st.integers(0, 9),
    max_size=40,
)


@settings(max_examples=600)
@given(
    EVENTS,
    st.tuples(st.integers(1, 12), st.integers(1, 3), st.sampled_from([(FULL,), (6,), (FULL, 2, 9)])),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([None, 2, 99]),
    st.sampled_from([0, 3, 99]),
)
def test_each_request_gets_what_it_would_alone_and_no_page_leaks(
    events, limits, max_batch, interleave, cached, spare
):
    runner, requests, chats = FakeRunner(*limits), [], {}
    runner.max_pages = runner.pool.peak_pages(33) + spare
    scheduler = Scheduler(runner, runner.pool, max_batch, interleave=interleave)
    cache = cached and PrefixCache(runner.pool, cached)
    for event in events:
        if event == "step":
            scheduler.step()
            assert len(scheduler.running) <= max_batch
        elif isinstance(event, tuple):
            prompt, max_new_tokens, is_chat = event
            requests.append(
                (new := request(prompt, max_new_tokens, (END,), cache), alone(prompt, max_new_tokens))
            )
            new.keeps_pages = is_chat
            if is_chat:
                ended = [turn for turn in chats if turn.finish_reason]
                new.pages = chats[new] = chats.pop(ended[-1]) if ended else new.pages
            scheduler.add(new)
        elif requests:
            scheduler.abort(requests[event % len(requests)][0])
    drain(scheduler)

    for done, expected in requests:
        if done.finish_reason == "abort":
            assert done.output_tokens == expected[: len(done.output_tokens)]
        elif expected and POISON in done.tokens[: done.prompt_length - 1]:
            assert (done.finish_reason, str(done.error)) == ("error", "poison")
        elif done.error is None or done.tokens[done.prompt_length - 1] != POISON:  # which fails if recomputed
            assert (done.output_tokens, done.error) == (expected, None)
            assert done.finish_reason == ("stop" if expected[-1:] == [END] else "length")
    for table in chats.values():
        table.clear()
    assert len(runner.pool) <= (cached or 0)
    assert runner.pool.make_room(runner.max_pages) and len(runner.pool) == 0


def test_a_failed_prefill_batch_is_retried_one_request_at_a_time():
    scheduler = Scheduler(runner := FakeRunner(), runner.pool, 3)
    done = drain(scheduler, request([1, 2], 2), request([POISON, 2], 2), request([3, 4], 2))
    assert [r.finish_reason for r in done] == ["length", "error", "length"]
