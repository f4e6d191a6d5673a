"""The engine's features on models with recurrent layers or LongRoPE: each gives what a request does alone."""

import copy

import pytest
from answers import NEW, REWRITING, assert_as_alone, assert_longrope_switches, end_answers_after, send
from models import FAMILIES, build, byte_tokenizer, live_pages, small_chunks, token_ids
from support import DEVICE, GPU

import fusewright as fw
from fusewright.llm.backends import paged_kv

PAGE = 16

hybrids = pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
# The interpreter takes seconds for each step, so without a GPU only a few tests run the kernels.
on_a_gpu_too = pytest.mark.parametrize(
    "path", ["reference", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", PAGE)


def load(family, template=None, **options):
    model, tokenizer = build(FAMILIES[family]), copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = template or tokenizer.chat_template
    return model, fw.load(model, device=DEVICE, tokenizer=tokenizer, **options)


def runner_of(llm):
    return llm._frontend.engine().loop.runner


def prefills(llm, monkeypatch):
    """A list that grows by each prefill batch, as `(start, end)` for each item."""
    runner, batches = runner_of(llm), []
    prefill = runner.prefill
    monkeypatch.setattr(
        runner, "prefill", lambda items: batches.append([(i.start, i.end) for i in items]) or prefill(items)
    )
    return batches


@hybrids
@on_a_gpu_too
def test_a_batch_is_prefilled_in_chunks_and_decoded_across_pages(family, path, monkeypatch):
    small_chunks(monkeypatch, 23)
    model, llm = load(family, max_batch=3)
    prompts = [token_ids(length, seed=length) for length in (1, 2, 14, 50, 3)]
    lengths = [{"max_new_tokens": count} for count in (3, 6, 5, 4, 6)]
    for prompt, done in zip(prompts, llm.generate_batch(prompts, per_prompt=lengths, **NEW), strict=True):
        assert_as_alone(model, prompt, done)
    assert live_pages(llm) == 0


@hybrids
@on_a_gpu_too
def test_a_preempted_request_recomputes_its_state(family, path, monkeypatch):
    model, llm = load(family)
    batches, allocator = prefills(llm, monkeypatch), runner_of(llm).allocator
    allocator.max_pages = 2 * allocator.state_pages + 3
    prompts = [token_ids(14, seed) for seed in range(2)]
    for prompt, done in zip(prompts, llm.generate_batch(prompts, **NEW), strict=True):
        assert_as_alone(model, prompt, done)
    assert batches == [[(0, 13), (0, 13)], [(0, 16)]] and live_pages(llm) == 0


@hybrids
def test_cache_gib_counts_the_state(family):
    allocator = runner_of(load(family)[1]).allocator
    _, llm = load(family, cache_gib=(allocator.state_pages + 2) * allocator.page_bytes / 2**30)
    assert len(llm.generate(token_ids(30), ignore_eos=True).token_ids) == 3
    with pytest.raises(MemoryError, match=r"33 tokens.* holds 32"):
        llm.generate(token_ids(33))


@hybrids
@on_a_gpu_too
def test_a_prefix_that_a_batch_shares_is_computed_once(family, path, monkeypatch):
    model, llm = load(family)
    batches, prompts = prefills(llm, monkeypatch), [token_ids(35) + token_ids(4, seed) for seed in (1, 2, 3)]
    completions = llm.generate_batch(prompts, **NEW)
    for prompt, done in zip(prompts, completions, strict=True):
        assert_as_alone(model, prompt, done)
    assert [done.cached_tokens for done in completions] == [0, 32, 32]
    assert batches == [[(0, 38)], [(32, 38)] * 2] and live_pages(llm) == 0


@hybrids
@on_a_gpu_too
def test_prefix_caching_reuses_a_prompt_an_answer_and_a_branch(family, path):
    model, llm = load(family, prefix_caching=True)
    first = token_ids(45)
    answered = first + llm.generate(first, **NEW).token_ids
    for prompt, cached in [(first, 32), (answered, 48), (first[:20], 0), ([*first[:18], 7, 7], 16)]:
        done = llm.generate(prompt, **NEW)
        assert_as_alone(model, prompt, done)
        assert done.cached_tokens == cached


@hybrids
@on_a_gpu_too
def test_prefix_caching_reuses_a_system_prompt_at_once(family, path):
    model, llm = load(family, REWRITING, prefix_caching=True, continuous_batching=True)
    questions = ("Which way is the harbour from here?", "When does the last ferry leave?")
    turns = [send(model, llm, llm.chat("Answer in few words."), question) for question in questions]
    assert [done.cached_tokens for _, done in turns] == [0, PAGE]


@hybrids
@on_a_gpu_too
def test_a_turn_resumes_before_the_end_of_a_rewritten_one(family, path, monkeypatch):
    model, llm = load(family, REWRITING)
    chat, batches, cached = llm.chat("Be brief."), prefills(llm, monkeypatch), 0
    for question in ("Why?", "And then?", "So?"):
        length, done = send(model, llm, chat, question)
        assert done.cached_tokens == cached and batches.pop() == [(cached, length - 1)] and not batches
        cached = length - 3  # all but the generation prompt
    del chat
    assert live_pages(llm) == 0


@hybrids
@pytest.mark.parametrize(
    "path",
    ["reference", pytest.param("triton", marks=[pytest.mark.kernels, *[pytest.mark.slow] * (not GPU)])],
    indirect=True,
)
def test_a_turn_resumes_at_the_end_of_an_answer_that_steps_were_queued_past(family, path):
    model, llm = load(family)
    if path == "triton":
        runner_of(llm).queue_depth = 3  # as on a GPU
    end_answers_after(llm, 2)
    length, first = send(model, llm, chat := llm.chat(), "A")
    _, second = send(model, llm, chat, "B", max_new_tokens=1)
    assert first.finish_reason == "stop" and second.cached_tokens == length + 1


@on_a_gpu_too
def test_longrope_changes_at_the_token_that_passes_the_original_context(path, monkeypatch):
    model, llm = load("phi3", prefix_caching=True)
    batches, tokens = prefills(llm, monkeypatch), token_ids(40)
    for length, cached in [(30, 0), (40, 16), (20, 16)]:
        done = llm.generate(tokens[:length], **NEW)
        assert_as_alone(model, tokens[:length], done)
        assert done.cached_tokens == cached
    assert batches == [[(0, 29)], [(0, 32)], [(16, 39)], [(16, 19)]]


@on_a_gpu_too
def test_longrope_mixes_short_and_long_rows_and_recomputes_a_chat(path):
    assert_longrope_switches(*load("phi3"))
