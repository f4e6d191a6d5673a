"""The scheduler and the page manager, against a runner that has no model."""

import pytest
from fake_runner import END, FULL, POISON, FakeDrafter, FakeGrammar, FakeRunner, alone, drain, request
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.llm.engine import scheduler as scheduling
from fusewright.llm.engine.pages import PageTable
from fusewright.llm.engine.prefix_cache import PrefixCache
from fusewright.llm.engine.scheduler import Scheduler
from fusewright.llm.engine.snapshots import MAX_CHAT_SNAPSHOTS
from fusewright.llm.engine.speculation import Speculator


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


def test_a_request_is_recomputed_at_the_token_that_makes_it_long():
    runner = FakeRunner(max_prefill_tokens=64, short_context=10)
    cache, scheduler = PrefixCache(runner.pool, 99), Scheduler(runner, runner.pool, 1)
    [grown] = drain(scheduler, request([1] * 9, 6, cache=cache))
    assert runner.batches == [([(0, 8)], 0), *[([], 1)] * 2, ([(0, 10)], 0), *[([], 1)] * 4]
    later = [request(prompt, 1, cache=cache) for prompt in ([1] * 10, grown.tokens, [2] * 10, [2] * 11)]
    assert [r.num_cached for r in drain(scheduler, *later)] == [8, 12, 0, 0]


def test_long_prompts_of_a_batch_share_their_prefix_with_each_other_only():
    prompts = [[7] * 8 + [token] * length for token, length in enumerate((1, 5, 2, 6))]
    cache = PrefixCache.for_batch((runner := FakeRunner(short_context=10)).pool, prompts, b"")
    done = drain(Scheduler(runner, runner.pool, 4), *[request(prompt, 1, cache=cache) for prompt in prompts])
    assert [r.num_cached for r in done] == [0, 0, 8, 8]


def test_a_mask_is_built_after_the_next_step_is_queued_and_before_it_samples():
    scheduler, grammar, queued = Scheduler(runner := FakeRunner(), runner.pool, 2), FakeGrammar(3), []
    accept = grammar.accept
    grammar.accept = lambda token: (queued.append(len(runner.batches)), accept(token))
    done, free = drain(scheduler, request([1], 9, grammar=grammar), request([2], 7))
    assert queued == [2, 3, 4] and done.finish_reason == "stop"
    assert (done.output_tokens, free.output_tokens) == (alone([1], 9, FakeGrammar(3)), alone([2], 7))


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("mask", lambda: 1 / 0, "division"),
        ("accept", lambda _: 1 / 0, "division"),
        ("mask", lambda: bytes(4), "no token"),
    ],
)
def test_a_grammar_that_fails_ends_only_its_own_request(method, replacement, message):
    scheduler, grammar = Scheduler(runner := FakeRunner(), runner.pool, 2), FakeGrammar(9)
    setattr(grammar, method, replacement)
    failed, other = drain(
        scheduler, request([1], 9, grammar=grammar), request([2], 5, grammar=FakeGrammar(9))
    )
    assert failed.finish_reason == "error" and message in str(failed.error)
    assert other.output_tokens == alone([2], 5, FakeGrammar(9)) and len(runner.pool) == 0


LONGEST = 44
PROMPTS = st.builds(
    lambda stem, length, tail: ([stem] * length) + tail,
    st.integers(1, 2),
    st.integers(0, 14),
    st.lists(st.sampled_from([1, 2, 3] * 5 + [POISON]), min_size=1, max_size=5),
)
ARRIVALS = st.tuples(
    PROMPTS,
    st.integers(0, 14),  # new tokens
    st.booleans(),  # whether it is a chat's turn
    st.sampled_from([None, "answer", "prompt"]),  # how much of an earlier request it begins with
    st.sampled_from([None, None, 3, 99]),  # the length of its grammar
)
EVENTS = st.lists(ARRIVALS | st.just(1) | st.just(7) | st.integers(-9, 0), max_size=30)  # steps, or an abort
RUNNERS = st.tuples(
    st.integers(1, 12),
    st.integers(1, 3),
    st.sampled_from([(FULL,), (6,), (FULL, 2, 9)]),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([FULL, 8, 13]),
)


@settings(max_examples=1500)
@given(
    EVENTS,
    RUNNERS,
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([None, 2, 99]),
    st.sampled_from([0, 3, 99]),
    st.sampled_from([None, None, None, 1, 3, 99]),
)
def test_each_request_gets_what_it_would_alone_and_nothing_leaks(
    events, limits, max_batch, interleave, cached, spare, wrong_every
):
    runner, requests, chats = FakeRunner(*limits), [], {}
    runner.max_pages = runner.pool.peak_pages(LONGEST) + spare
    speculator = wrong_every and Speculator([FakeDrafter(wrong_every)], runner)
    scheduler = Scheduler(runner, runner.pool, max_batch, interleave=interleave, speculator=speculator)
    cache = cached and PrefixCache(runner.pool, cached)
    for event in events:
        if isinstance(event, tuple):
            prompt, max_new_tokens, is_chat, begins_with, length = event
            ended = [r for r in (chats if is_chat else dict(requests)) if r.finish_reason]
            if ended and begins_with:
                earlier = ended[-1].tokens[: None if begins_with == "answer" else ended[-1].prompt_length - 1]
                prompt = (earlier + prompt[-5:])[: LONGEST - max_new_tokens]
            new = request(prompt, max_new_tokens, (END,), cache, message_ends=(3, len(prompt) - 1))
            new.grammar, new.keeps_pages = length and FakeGrammar(length), is_chat
            if is_chat:
                new.pages = chats[new] = chats.pop(ended[-1]) if ended else PageTable()
            requests.append((new, alone(prompt, max_new_tokens, length and FakeGrammar(length))))
            scheduler.add(new)
        elif event > 0:
            for _ in range(event):
                scheduler.step()
                assert len(scheduler.running) <= max_batch and not scheduler.is_stalled
        elif requests:
            scheduler.abort(requests[event % len(requests)][0])
    drain(scheduler)

    for done, expected in requests:
        if done.finish_reason == "abort":
            assert done.output_tokens == expected[: len(done.output_tokens)]
        elif done.error is not None:  # a poison that ends the prompt fails only if it is recomputed
            assert POISON in done.tokens[: done.prompt_length] and str(done.error) == "poison"
        else:
            assert done.output_tokens == expected
            is_stopped = expected[-1:] == [END] or (done.grammar and done.grammar.is_complete)
            assert done.finish_reason == ("stop" if is_stopped else "length")
            assert not expected or POISON not in done.tokens[done.num_cached : done.prompt_length - 1]
    for table in chats.values():
        assert not table.states and len(table.snapshots) <= MAX_CHAT_SNAPSHOTS
        table.clear()
    assert len(runner.pool) <= (cached or 0)
    assert runner.pool.make_room(runner.max_pages) and len(runner.pool) == 0


def test_a_failed_prefill_batch_is_retried_one_request_at_a_time():
    scheduler = Scheduler(runner := FakeRunner(), runner.pool, 3)
    done = drain(scheduler, request([1, 2], 2), request([POISON, 2], 2), request([3, 4], 2))
    assert [r.finish_reason for r in done] == ["length", "error", "length"]
