"""The scheduler, against a runner that has no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.scheduler import Scheduler

END = 0


def next_token(context):
    """Depends on every token, so that one that is lost, repeated or misplaced shows."""
    return hash(tuple(context)) % 11


def alone(prompt, max_new_tokens):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_new_tokens and (len(tokens) == len(prompt) or tokens[-1] != END):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner:
    """Its KV cache is a list of tokens. As on a device, a row continues from the token that it sampled."""

    def __init__(self, max_batch=2, max_prefill_tokens=4, queue_depth=3):
        self.max_batch, self.max_prefill_tokens, self.queue_depth = max_batch, max_prefill_tokens, queue_depth
        self.batches, self.sampled, self.unread = [], {}, 0

    def submit(self, batch):
        self.batches.append(batch)
        assert sum(item.count for item in batch.prefill) <= self.max_prefill_tokens
        assert len(batch.decode) <= self.max_batch
        for item in batch.prefill:
            self._append(item, item.tokens)
        if not batch.decode:
            return list
        for item in batch.decode:
            self._append(item, [self.sampled[item.request]] if item.request in self.sampled else item.tokens)
        self.sampled = {item.request: next_token(item.request.kv_cache) for item in batch.decode}
        tokens, self.unread = list(self.sampled.values()), self.unread + 1
        assert self.unread <= self.queue_depth

        def wait():
            self.unread -= 1
            return tokens

        return wait

    def _append(self, item, tokens):
        cache = item.request.kv_cache = item.request.kv_cache or []
        assert (len(cache), len(tokens)) == (item.start, item.count) and item.end < item.request.max_length
        cache += tokens


def request(prompt, max_new_tokens, stop=(END,)):
    return Request(prompt, max_new_tokens, SamplingParams(stop_token_ids=frozenset(stop)))


def drain(scheduler):
    for _ in range(1000):
        if not scheduler.has_unfinished:
            return
        scheduler.step()
    pytest.fail("it does not finish")


def test_prefill_packs_short_prompts_and_cuts_long_ones():
    scheduler = Scheduler(runner := FakeRunner(max_batch=3))
    for length in (3, 1, 8):
        scheduler.add(request([1] * length, 1))
    drain(scheduler)
    assert [[(item.start, item.count) for item in batch.prefill] for batch in runner.batches] == [
        [(0, 2), (0, 2)],
        [(2, 4)],
        [(6, 1)],
        [],
    ]


def test_steps_are_queued_ahead_but_never_past_the_length():
    scheduler = Scheduler(runner := FakeRunner())
    scheduler.add(only := request([1], 4, stop=()))
    assert scheduler.step() == [only] and len(runner.batches) == 3 and len(only.output_tokens) == 1
    drain(scheduler)
    assert len(runner.batches) == 4 and only.finish_reason == "length"


def test_a_waiting_request_takes_the_slot_of_an_aborted_one():
    scheduler = Scheduler(FakeRunner(max_batch=1))
    first, second, third = (request([token], 9, stop=()) for token in (1, 2, 3))
    for each in (first, second, third):
        scheduler.add(each)
    scheduler.step()
    for each in (first, second, first):
        scheduler.abort(each)
    drain(scheduler)
    assert [(r.finish_reason, len(r.output_tokens)) for r in (first, second, third)] == [
        ("abort", 1),
        ("abort", 0),
        ("length", 9),
    ]


ADD = st.tuples(st.lists(st.integers(1, 10), min_size=1, max_size=12), st.integers(0, 12))


@settings(max_examples=300)
@given(st.tuples(*[st.integers(1, 4)] * 3), st.lists(ADD | st.just("step") | st.integers(0, 9), max_size=30))
def test_each_request_gets_what_it_would_get_alone(limits, events):
    scheduler, requests = Scheduler(FakeRunner(*limits)), []
    for event in events:
        if event == "step":
            scheduler.step()
        elif isinstance(event, tuple):
            requests.append((request(*event), alone(*event)))
            scheduler.add(requests[-1][0])
        elif requests:
            scheduler.abort(requests[event % len(requests)][0])
    drain(scheduler)
    for done, expected in requests:
        length = len(done.output_tokens) if done.finish_reason == "abort" else None
        assert done.output_tokens == expected[:length] and done.kv_cache is None
        assert done.finish_reason in ("abort", "stop" if expected[-1:] == [END] else "length")
