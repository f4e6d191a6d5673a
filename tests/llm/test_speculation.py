"""Speculative decoding gives the tokens of plain decoding, whatever is drafted, in fewer steps."""

import copy
from itertools import product

import pytest
import torch
from answers import REWRITING, send
from drafts import SAMPLED, make_drafts_free, use_oracle
from fake_runner import FakeDrafter, FakeRunner, drain, next_token, request
from models import FAMILIES, SMALLEST, build, byte_tokenizer, live_pages, token_ids
from support import SMOLLM

import fusewright as fw
from fusewright.llm.backends import paged_kv
from fusewright.llm.engine.lookup import LookupDrafter
from fusewright.llm.engine.scheduler import Scheduler
from fusewright.llm.engine.speculation import DraftJob, Speculator


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", 16)


def load(model, **options):
    return fw.load(model, device="cpu", **options)


def load_with_free_draft(model, draft, **options):
    """A draft as large as its model would never be asked."""
    llm = load(model, draft=draft, continuous_batching=True, **options)
    make_drafts_free(llm)
    return llm


def load_with_oracle(model, texts, wrong_every, **options):
    return use_oracle(load(model, speculate="lookup", **options), texts, wrong_every)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_drafts_that_are_often_or_always_wrong(family):
    model, prompts = build(FAMILIES[family]), [token_ids(25), token_ids(2, seed=1)]
    options = {"per_prompt": [SAMPLED, None], "max_new_tokens": 14, "logprobs": 2, "ignore_eos": True}
    plain = load(model).generate_batch(prompts, **options)
    texts = [prompt + done.token_ids for prompt, done in zip(prompts, plain, strict=True)]
    for wrong_every in (1, 5):
        llm = load_with_oracle(model, texts, wrong_every)
        for ours, theirs in zip(llm.generate_batch(prompts, **options), plain, strict=True):
            assert ours == theirs and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
            assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))
            assert ours.steps == 14 if wrong_every == 1 else ours.steps <= 6
        assert live_pages(llm) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "(ab|c[0-9]){6}!"},
        {"json_schema": {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 3}},
        {"regex": "abcdefghijklmnop", "stop": "def"},
        {"quantize": "int8"},
    ],
    ids=["regex", "schema", "stop", "int8"],
)
def test_grammars_stop_strings_and_quantised_weights(options):
    options = {"max_new_tokens": 30, "ignore_eos": "quantize" in options, **SAMPLED, **options}
    model, prompt = build(), token_ids(3)
    loading = {"tokenizer": byte_tokenizer(), "quantize": options.pop("quantize", None)}
    plain = load(model, **loading).generate(prompt, **options)
    llm = load_with_oracle(model, [prompt + plain.token_ids + token_ids(9)], 9, **loading)
    with llm.stream(prompt, **options) as stream:
        assert "".join(stream) == plain.text
    assert stream.completion == plain and stream.completion.steps <= len(plain.token_ids) / 2


@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "lfm2"])
def test_a_chat_goes_on_from_a_cache_that_drafts_have_passed_through(family):
    model, tokenizer = build(FAMILIES[family]), copy.deepcopy(byte_tokenizer())
    draft = copy.deepcopy(model)
    for weight in draft.parameters():
        weight.data *= 1 + 0.1 * torch.randn_like(weight)
    for template in (tokenizer.chat_template, REWRITING):
        tokenizer.chat_template = template
        turns = []
        for llm in (
            load_with_free_draft(model, draft, tokenizer=tokenizer),
            load(model, tokenizer=tokenizer),
        ):
            chat = llm.chat()
            turns.append([send(model, llm, chat, text, max_new_tokens=10)[1] for text in ("Hello", "Go on")])
        ours, plain = turns
        assert ours[1].cached_tokens == plain[1].cached_tokens > 0 and sum(done.steps for done in ours) < 20


def test_a_draft_model_samples_with_the_requests_seed():
    model, options = build(), {"max_new_tokens": 13, "temperature": 1.0, "seed": 3, "ignore_eos": True}
    done = load_with_free_draft(model, model).generate([1], **options)
    assert done == load(model).generate([1], **options) and done.steps <= 4


def test_a_draft_model_that_fails_changes_nothing():
    model = build()
    draft = copy.deepcopy(model)
    draft.model.norm.weight.data[0] = torch.nan
    llm = load_with_free_draft(model, draft)
    assert llm.generate([1], max_new_tokens=5) == load(model).generate([1], max_new_tokens=5)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2], []),
        ([1, 2, 9, 2], [9, 2, 9, 2]),
        ([1, 2, 3, 7, 8, 1, 2, 3, 5, 6, 0, 4, 1, 2, 3], [5, 6, 0, 4]),  # the latest
        ([0, 1, 2, 3, 7, 8, 9, 1, 2, 3, 5, 0, 1, 2, 3], [7, 8, 9, 1]),  # unless an earlier one is longer
        ([4, 5, 4, 5, 4], [5, 4, 5, 4]),
        ([0xD800, 2**21, 0, 7, 0xD800, 2**21, 0], [7, 0xD800, 2**21, 0]),
    ],
)
def test_lookup(tokens, expected):
    drafter = LookupDrafter()
    job = DraftJob(drafter.new_state(), request(tokens, 1), 4)
    has_match = any(drafter.acceptance(job.state, job.request))
    assert (drafter.propose([job])[0] if has_match else []) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([1, 2, 3, 4, 0], [6, 7]),  # one token has replaced one
        ([1, 2, 3, 4, 0, 7], [8, 9]),  # or two, and of the sevens the next is meant
    ],
)
def test_lookup_resumes_a_copy_after_an_edit(answer, expected):
    drafter, tokens = LookupDrafter(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 7, 10]
    job = DraftJob(drafter.new_state(), request(tokens, 9), 2)
    for token in answer:
        job.request.tokens.append(token)
        drafter.acceptance(job.state, job.request)
    assert drafter.propose([job]) == [expected]


def drafted(wrong_every, rows):
    """How many drafts each step asked for, on pages that would hold them all."""
    drafter, runner = FakeDrafter(wrong_every), FakeRunner(queue_depth=1)
    runner.allocate, runner._attend = list, lambda *_: None
    runner.page_size = runner.pool.page_size = 1024
    runner.step_cost = lambda rows, drafts: 1.0 if rows + drafts == 1 else 1.5 + 0.1 * (rows + drafts)
    speculator = Speculator([drafter], runner)
    scheduler = Scheduler(runner, runner.pool, rows, speculator=speculator)
    drain(scheduler, *[request([1], 200) for _ in range(rows)])
    return drafter.counts


def test_the_number_of_drafts_follows_acceptance_and_the_batch():
    right, wrong = drafted(10**6, rows=1), drafted(1, rows=1)
    assert right[0] < 8 and right[5] == 15
    assert 1 < len(wrong) < 20  # dropped, and tried again now and then
    assert drafted(10**6, rows=64) == []


def test_auto_looks_up_where_it_can():
    model = build()
    options = {"max_new_tokens": 30, "logit_bias": {7: 100}}
    done = load(model, speculate="auto").generate([1], **options)
    assert done.token_ids == [7] * 30 and done.steps < 12
    assert load(model).generate([1], **options).steps == 30


@pytest.mark.webgpu
def test_webgpu_declines():
    llm = fw.load(build(), device="webgpu", speculate="auto")
    assert llm.generate([7] * 8, max_new_tokens=6, logit_bias={7: 100}).steps == 6
    for options in ({"speculate": "lookup"}, {"speculate": "mtp"}, {"draft": build()}):
        with pytest.raises(ValueError, match="does not work on WebGPU"):
            fw.load(build(), device="webgpu", **options)


def test_bad_settings_are_named(tmp_path):
    with pytest.raises(ValueError, match="load: speculate must"):
        load(build(), speculate="medusa")
    with pytest.raises(ValueError, match=r"draft must have the model's vocabulary of \d+ tokens, got 50"):
        load(build(), draft=build({**SMALLEST, "vocab_size": 50}))
    build().save_pretrained(tmp_path)
    (other := copy.deepcopy(byte_tokenizer())).add_tokens(["new"])
    other.save_pretrained(tmp_path)
    with pytest.raises(
        ValueError, match="draft must have the model's vocabulary, got one that differs at id"
    ):
        load(build(), tokenizer=byte_tokenizer(), draft=tmp_path)


@pytest.mark.hub
def test_the_command_copies_text_in_few_steps(run):
    text = "The river rises in the northern hills, and runs for ninety miles through forest to the sea."
    arguments = ("generate", SMOLLM, "--raw", f"{text}\n{text}\nThe river", "-n", 16, "--device", "cpu")
    (_, drafted_text, report), (_, plain_text, plain_report) = (
        run(*arguments),
        run(*arguments, "--speculate", "none"),
    )
    assert drafted_text == plain_text and "northern hills" in plain_text
    assert "tokens a step" in report and "tokens a step" not in plain_report


@pytest.mark.parametrize("end", ["stop", "abort", "evict"])
def test_a_chat_keeps_only_a_state_that_a_verifying_step_has_stored(end):
    """The runner checks every state that it reads, while its ring has room for three."""
    for count, wrong_every in product(range(1, 12), (3, 99)):
        runner = FakeRunner(state_pages=1)
        scheduler = Scheduler(
            runner, runner.pool, 1, speculator=Speculator([FakeDrafter(wrong_every)], runner)
        )
        first = request([1, 2], 30, keeps_pages=True, message_ends=(1,))
        table, tokens = first.pages, first.tokens
        if end == "stop":
            first.stop_checker = lambda _, tokens=tokens, count=count: len(tokens) == 2 + count
        scheduler.add(first)
        for _ in range(0 if end == "stop" else count):
            scheduler.step()
        if end == "abort":
            scheduler.abort(first)
        elif end == "evict":  # for the sake of another scheduler
            scheduler._reuse.evict()
        drain(scheduler)
        (second,) = drain(scheduler, request([*tokens, 3], 4, keeps_pages=True, pages=table))
        assert second.error is None and second.output_tokens[0] == next_token([*tokens, 3])
