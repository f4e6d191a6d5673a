"""The fused verifying step, against plain decoding. The interpreter takes a small share of these tests."""

import copy

import pytest
import torch
from answers import ASCII, assert_as_alone, end_answers_after, send
from drafts import SAMPLED, make_drafts_free, use_oracle
from models import FAMILIES, SMALLEST, VOCABULARY, build, byte_tokenizer, live_pages, shallow, token_ids
from support import DEVICE, GPU, kernels

import fusewright as fw
from fusewright.bench.shapes import SHAPES, random_model
from fusewright.llm.backends import paged_kv

pytestmark = pytest.mark.kernels
gpu = pytest.mark.gpu

VERIFYING = ("expand_kernel", "verify_attention_kernel", "accept_kernel")
MIXERS = {
    "qwen3_5": ("delta_verify_kernel", "commit_delta_kernel"),
    "lfm2": ("short_conv_verify_kernel", "commit_conv_kernel"),
    "mistral": (),
    "olmo2": ("joint_qk_norm_kernel",),
}


# The paths draw differently. The interpreter is compared with PyTorch's, which is quicker, and so is greedy.
PLAIN, PENALIZED = ("triton", SAMPLED) if GPU else ("reference", {**SAMPLED, "temperature": 0})


def plain_answers(model, prompts, loading, options, path=PLAIN):
    with fw.backend(path):
        answers = fw.load(model, device=DEVICE, **loading).generate_batch(prompts, **options)
    return answers, [prompt + done.token_ids for prompt, done in zip(prompts, answers, strict=True)]


def assert_as_plain(model, prompts, periods, *also_launched, loading={}, **options):  # noqa: B006
    plain, texts = plain_answers(model, prompts, loading, options)
    with kernels(*VERIFYING, *also_launched):
        llm = fw.load(model, device=DEVICE, speculate="lookup", **loading)
        for wrong_every in periods:
            answers = use_oracle(llm, texts, wrong_every).generate_batch(prompts, **options)
            for ours, theirs in zip(answers, plain, strict=True):
                assert ours == theirs and ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)
            steps, tokens = sum(done.steps for done in answers), sum(len(done.token_ids) for done in answers)
            assert steps == tokens if wrong_every == 1 else steps < 0.7 * tokens
        assert live_pages(llm) == 0


@pytest.mark.parametrize("family", [f if f in MIXERS else pytest.param(f, marks=gpu) for f in FAMILIES])
def test_every_family_with_drafts_that_are_often_or_always_wrong(family):
    model, prompts = build(FAMILIES[family]), [token_ids(21), token_ids(1, seed=1)]
    options = {"logprobs": 2, "ignore_eos": True, "loading": {}}
    if not GPU:
        prompts, per_prompt = (prompts, [PENALIZED, None]) if family == "mistral" else (prompts[1:], None)
        assert_as_plain(
            model, prompts, [3], *MIXERS[family], per_prompt=per_prompt, max_new_tokens=6, **options
        )
        return
    options |= {"max_new_tokens": 150}
    for batch in (prompts[:1], prompts[1:]):
        assert_as_plain(model, batch, (1, 3, 21), *MIXERS.get(family, ()), **options)
    assert_as_plain(model, prompts, (1, 6, 21), per_prompt=[PENALIZED, None], **options)


@gpu
@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "gemma4"])
def test_large_batches_and_long_rows(family):
    model = build({**FAMILIES[family], "max_position_embeddings": 4096})
    prompts = [token_ids(length, seed=length) for length in (3000, *range(100, 115))]
    options = {"max_new_tokens": 40, "logprobs": 0, "ignore_eos": True}
    for batch in (prompts[:1], prompts[:3], prompts, prompts[1:]):
        assert_as_plain(model, batch, [7], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "(ab|c[0-9]){6}!" if GPU else "[ab]c[0-9]!"},
        pytest.param({"regex": "abcdefghijklmnop", "stop": "def"}, marks=gpu),
        pytest.param({"quantize": "int8"}, marks=gpu),
        pytest.param({"quantize": "int4"}, marks=gpu),
    ],
    ids=["regex", "stop", "int8", "int4"],
)
def test_grammars_stop_strings_and_quantised_weights(options):
    options = {
        "max_new_tokens": 30,
        "ignore_eos": "quantize" in options,
        "logprobs": 0,
        **PENALIZED,
        **options,
    }
    loading = {"tokenizer": byte_tokenizer(), "quantize": options.pop("quantize", None)}
    assert_as_plain(build(SMALLEST), [token_ids(3)], [9], loading=loading, **options)


@gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen2.5-1.5b", torch.bfloat16),
        ("qwen3.5-4b", torch.bfloat16),
        ("gemma-4-e2b", torch.float16),
        ("lfm2.5-1.2b", torch.float16),
    ],
)
def test_in_16_bits_a_verifying_step_is_as_accurate_as_a_plain_one(name, dtype):
    """On real head sizes. A grammar fixes the tokens, and the log-probabilities are the model's own."""
    model, prompt = random_model(shallow(SHAPES[name], VOCABULARY), dtype, DEVICE), token_ids(200)
    text = "".join(chr(ord("a") + token % 26) for token in token_ids(150, seed=1))
    options, loading = {"max_new_tokens": 150, "logprobs": 0, "regex": text}, {"tokenizer": byte_tokenizer()}
    (exact,), texts = plain_answers(
        model, [prompt], {"dtype": torch.float32, **loading}, options, "reference"
    )
    errors = []
    with kernels(*VERIFYING):
        llm = fw.load(model, device=DEVICE, speculate="lookup", **loading)
        for each in (use_oracle(llm, texts, 13), fw.load(model, device=DEVICE, **loading)):
            done = each.generate(prompt, **options)
            assert done.token_ids == exact.token_ids
            errors.append((torch.tensor(done.logprobs) - torch.tensor(exact.logprobs)).norm())
    assert errors[0] < 1.5 * errors[1]


@gpu
@pytest.mark.parametrize("family", MIXERS)
def test_a_chat_goes_on_wherever_in_a_step_its_answer_ends(family, monkeypatch):
    """The model drafts for itself, so most ends fall among accepted drafts, with steps queued on both."""
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", 16)
    model = build(FAMILIES[family])
    with kernels(*VERIFYING):
        for length in range(1, 13):
            llm = fw.load(
                model, device=DEVICE, draft=model, tokenizer=byte_tokenizer(), prefix_caching=length % 2 == 1
            )
            make_drafts_free(llm), end_answers_after(llm, length)
            chat = llm.chat()
            turns = [send(model, llm, chat, text, max_new_tokens=30)[1] for text in ("Hello", "Go on")]
            assert turns[1].cached_tokens > 0 or length % 2  # no turn can go on within a shared page
            assert length < 3 or turns[1].steps < length


@gpu
def test_streams_that_take_turns_each_keep_their_own_drafts():
    model = build(FAMILIES["qwen3_5"])
    draft = copy.deepcopy(model)
    for weight in draft.parameters():
        weight.data *= 1 + 0.1 * torch.randn_like(weight)
    options = {"max_new_tokens": 40, "logprobs": 0, "ignore_eos": True, "logit_bias": ASCII}
    with kernels(*VERIFYING):
        llm = fw.load(model, device=DEVICE, draft=draft, speculate="lookup", tokenizer=byte_tokenizer())
        make_drafts_free(llm)
        prompts = [token_ids(5, seed=seed) for seed in range(3)]
        streams = [llm.stream(prompt, **options) for prompt in prompts]
        while any([next(stream, None) is not None for stream in streams]):
            pass
    for prompt, stream in zip(prompts, streams, strict=True):
        assert_as_alone(model, prompt, stream.completion, ASCII)
        assert stream.completion.steps < 30


@gpu
def test_after_warmup_no_verifying_step_is_planned():
    model, prompts = build(FAMILIES["qwen3_5"]), [token_ids(4, seed=seed) for seed in range(4)]
    plain, texts = plain_answers(model, prompts, {}, options := {"max_new_tokens": 40, "ignore_eos": True})
    with fw.backend("triton"):
        llm = use_oracle(fw.load(model, device=DEVICE, speculate="lookup"), texts, 11)
        llm.warmup(4)
        graphs = set(llm._frontend.engine().loop.runner._graphs)
        for count in (1, 2, 4):
            assert llm.generate_batch(prompts[:count], **options) == plain[:count]
        assert set(llm._frontend.engine().loop.runner._graphs) == graphs
