"""Where recurrent states are kept and reused, against a runner that has no model."""

import pytest
from fake_runner import FULL, PAGE, FakeRunner, alone, drain, request

from fusewright.llm.engine.pages import PageTable
from fusewright.llm.engine.prefix_cache import PrefixCache
from fusewright.llm.engine.scheduler import Scheduler
from fusewright.llm.engine.snapshots import MAX_CHAT_SNAPSHOTS

STATE = 5  # pages
SYSTEM, OPENING = [30] * 5, [31, 32]  # the second opens an answer


def hybrid(max_batch=4, **limits):
    runner = FakeRunner(**{"max_prefill_tokens": 64, "state_pages": STATE, **limits})
    return runner, Scheduler(runner, runner.pool, max_batch)


def turn(table, messages, answer_length=6):
    """Its answer ends as with an end token, which steps are queued past."""
    ends = (len(SYSTEM), len(messages))
    made = request(messages + OPENING, 99, pages=table, keeps_pages=True, message_ends=ends)
    made.stop_checker = lambda _: len(made.output_tokens) == answer_length
    return made


@pytest.mark.parametrize("queue_depth", [1, 3])
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_turn_reads_only_the_new_text_in_one_batch(is_rewritten, queue_depth):
    (runner, scheduler), table = hybrid(queue_depth=queue_depth), PageTable()
    messages, expected = SYSTEM, 0
    for question in range(40, 46):
        messages = messages + [question] * 4
        [done] = drain(scheduler, turn(table, messages))
        assert done.num_cached == expected
        expected = len(messages) if is_rewritten else len(done.tokens) - 1
        messages = [*messages, 33, *done.output_tokens] if is_rewritten else done.tokens
    assert sum(bool(prefill) for prefill, _ in runner.batches) == 6
    assert len(runner.pool) == len(table.groups[0]) + MAX_CHAT_SNAPSHOTS * STATE
    [restarted] = drain(scheduler, turn(table, [*SYSTEM, 50]))
    assert restarted.num_cached == len(SYSTEM)


@pytest.mark.parametrize("outlives_call", [False, True])
@pytest.mark.parametrize("windows", [(FULL,), (FULL, 3)])
def test_the_prompts_of_a_call_compute_each_shared_prefix_once(windows, outlives_call):
    prompts = [[7] * 9 + [topic] * 8 + [question] * 6 for topic in (1, 2) for question in (3, 4, 5)]
    runner, scheduler = hybrid(6, windows=windows)
    cache = (
        PrefixCache(runner.pool, 999) if outlives_call else PrefixCache.for_batch(runner.pool, prompts, b"")
    )
    done = drain(scheduler, *[request(prompt, 2, cache=cache) for prompt in prompts])
    assert [r.num_cached for r in done] == [0, 16, 16, 8, 16, 16]
    assert [len(prefill) for prefill, _ in runner.batches if prefill] == [1, 3, 2]
    assert outlives_call or len(runner.pool) == 4 * len(windows) + 2 * len(windows) + 3 * STATE


def test_later_calls_resume_at_a_message_the_prompt_the_answer_or_a_branch():
    runner, scheduler = hybrid()
    cache, prompt = PrefixCache(runner.pool, 999), list(range(30, 52))

    def cached(tokens, new_tokens=1, **attributes):
        return drain(scheduler, request(tokens, new_tokens, cache=cache, **attributes))[0]

    first = cached(prompt, 20, message_ends=(5, 18))
    assert len(runner.pool) == 41 // PAGE + 4 * STATE  # only the answer's last page has a snapshot
    lengths = (6, 19, 22, 42, 13, 14, 39)
    found = [cached([*first.tokens[:length], 60]).num_cached for length in lengths]
    assert found == [4, 16, 20, 40, 4, 12, 20]
    for branch in (61, 62):
        last = cached([*first.tokens[:29], *[branch] * 9])
    assert last.num_cached == 28


def test_a_state_counts_towards_the_prefix_cache_capacity():
    runner, scheduler = hybrid()
    cache = PrefixCache(runner.pool, 2 * (2 + STATE))
    done = [drain(scheduler, request([token] * 9, 1, cache=cache))[0] for token in (1, 2, 1, 3, 1, 2)]
    assert [r.num_cached for r in done] == [0, 0, 8, 0, 8, 0]


def test_a_request_waits_for_room_for_its_state():
    runner, scheduler = hybrid(max_pages=2 * (1 + STATE) + STATE)
    drain(scheduler, *[request([token] * 2, 1) for token in (1, 2, 3)])
    assert [rows for _, rows in runner.batches if rows] == [2, 1]


def test_a_chat_fits_where_only_its_one_state_does():
    (_, scheduler), table = hybrid(max_pages=7 + STATE), PageTable()
    [first] = drain(scheduler, turn(table, [*SYSTEM, 40]))
    [second] = drain(scheduler, turn(table, [*first.tokens, 41]))
    assert (first.finish_reason, second.finish_reason, second.num_cached) == ("stop", "stop", 0)


def test_spares_give_way_to_a_new_request_at_once():
    runner, scheduler = hybrid(max_pages=5 + 5 * STATE)
    scheduler.add(chat := turn(PageTable(), [*SYSTEM, 40], answer_length=5))
    for _ in range(3):
        scheduler.step()
    assert (len(chat.pages.states), len(chat.pages.snapshots)) == (3, 2)
    for token in (1, 2, 3):
        scheduler.add(request([token] * 2, 1))
    scheduler.step()
    assert len(scheduler.running) == 4 and len(chat.pages.states) == 1
    drain(scheduler)
    assert chat.output_tokens == alone(chat.tokens[: chat.prompt_length], 5) and runner.prefilled == 7 + 3
