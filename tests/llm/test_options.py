"""Log-probabilities, scoring, biases, penalties and per-prompt options, on both paths."""

import math

import pytest
import torch
from models import (
    FAMILIES,
    SMALLEST,
    VOCABULARY,
    build,
    load,
    small_chunks,
    their_logits,
    their_tokens,
    token_ids,
)
from support import DEVICE, GPU

import fusewright as fw

NEW = 30 if GPU else 4
PROMPT = token_ids(6)


def greedy_by_the_formula(model, prompt, count, bias=(), repetition=1.0, presence=0.0, frequency=0.0):
    output = []
    for _ in range(count):
        logits = their_logits(model, prompt + output)[-1]
        for token, value in dict(bias).items():
            logits[token] += value
        for token in set(prompt + output):
            logits[token] *= repetition if logits[token] < 0 else 1 / repetition
        for token in set(output):
            logits[token] -= presence + frequency * output.count(token)
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize("vocab_size", [VOCABULARY, 5000])
def test_logprobs_are_the_models_own(vocab_size, path):
    model, llm = load({**SMALLEST, "vocab_size": vocab_size})
    options = {"temperature": 2.0, "top_k": 9, "repetition_penalty": 1.5, "logit_bias": {7: 3.0}, "seed": 1}
    done = llm.generate(PROMPT, max_new_tokens=NEW if GPU else 2, logprobs=20, **options)
    exact = their_logits(model, PROMPT + done.token_ids[:-1])[len(PROMPT) - 1 :].log_softmax(1)
    assert done.logprobs == pytest.approx(
        [row[token].item() for row, token in zip(exact, done.token_ids, strict=True)], abs=3e-5
    )
    for row, top in zip(exact, done.top_logprobs, strict=True):
        assert list(top.values()) == pytest.approx(row.topk(20).values.tolist(), abs=3e-5)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=3e-5)
    plain = llm.generate(PROMPT, max_new_tokens=len(done.token_ids), **options)
    assert plain == done and plain.logprobs is plain.top_logprobs is None


def test_tied_logprobs_come_in_the_order_of_their_ids(path):
    model = build()
    model.lm_head.weight.data.zero_()
    done = fw.load(model, device=DEVICE).generate([1], max_new_tokens=1, logprobs=12)
    assert list(done.top_logprobs[0]) == list(range(12)) and done.logprobs == pytest.approx(
        [-math.log(VOCABULARY)]
    )


def test_each_row_has_its_own_bias_and_penalties(path):
    model, llm = load()
    model.lm_head.weight.data *= 0.05
    best = their_tokens(model, PROMPT, 1)[0]
    pull = {PROMPT[0]: 7.0, 9: 6.5, 10: 6.0}  # so that tokens repeat, one of them from the prompt
    cases = [
        ({"logit_bias": {str(best): -math.inf}}, {"bias": {best: -math.inf}}),
        ({"logit_bias": pull, "presence_penalty": 2}, {"bias": pull, "presence": 2}),
        ({"logit_bias": pull, "frequency_penalty": 1.1}, {"bias": pull, "frequency": 1.1}),
        (
            {"logit_bias": pull, "repetition_penalty": 1.4, "presence_penalty": -0.5},
            {"bias": pull, "repetition": 1.4, "presence": -0.5},
        ),
    ]
    lengths = [NEW + 3 - i for i in range(4)]  # so that rows move as others end
    per_prompt = [
        {**options, "max_new_tokens": count} for (options, _), count in zip(cases, lengths[::-1], strict=True)
    ]
    done = [one.token_ids for one in llm.generate_batch([PROMPT] * 4, per_prompt=per_prompt)]
    assert done == [
        greedy_by_the_formula(model, PROMPT, count, **formula)
        for (_, formula), count in zip(cases, lengths[::-1], strict=True)
    ]
    assert greedy_by_the_formula(model, PROMPT, NEW, bias=pull) not in [tokens[:NEW] for tokens in done]


def test_a_seed_for_one_prompt_draws_what_generate_draws():
    _, llm = load()
    options = {"max_new_tokens": 8, "temperature": 1.0}
    done = llm.generate_batch(
        [PROMPT] * 3, per_prompt=[None, {"seed": 5}, {"temperature": 0, "seed": None}], seed=1, **options
    )
    assert done == [
        llm.generate(PROMPT, seed=1, **options),
        llm.generate(PROMPT, seed=5, **options),
        llm.generate(PROMPT, max_new_tokens=8),
    ]


def test_stop_token_ids_hold_under_ignore_eos():
    model, llm = load()
    expected = their_tokens(model, PROMPT, 3)
    done = llm.generate(PROMPT, stop_token_ids=[expected[2]], ignore_eos=True)
    assert done == fw.Completion(llm.tokenizer.decode(expected[:2]), expected, "stop")


def test_special_tokens_can_be_kept():
    _, llm = load()
    options = {"max_new_tokens": 2, "logit_bias": {258: 100}}
    assert llm.generate([1], **options).text == ""
    assert llm.generate([1], skip_special_tokens=False, **options).text == "<user><user>"


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_score(quantize, path, monkeypatch):
    small_chunks(monkeypatch, 16)
    model, llm = load(FAMILIES["qwen3"] if GPU else SMALLEST, quantize=quantize)
    prompts = [token_ids(21), [5], token_ids(4, seed=1), llm.tokenizer("Hé")["input_ids"]]
    for prompt, scores in zip(prompts, llm.score([*prompts[:3], "Hé"]), strict=True):
        logits = llm.logits(prompt, prefill=99) if quantize else their_logits(model, prompt)
        assert scores == pytest.approx(
            logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]].tolist(), abs=3e-5
        )
    assert llm.score([]) == []


@pytest.mark.gpu
def test_score_never_holds_all_the_logits():
    model, prompt = (
        build({**SMALLEST, "vocab_size": 150_000, "max_position_embeddings": 8192}),
        token_ids(8000),
    )
    llm, before = fw.load(model), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert len(llm.score([prompt])[0]) == 7999
    assert torch.cuda.max_memory_allocated() - before < 8000 * 150_000 * 4 / 4


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("fault", ["one NaN weight", "infinity"])
def test_logits_that_are_not_finite_are_an_error(fault, temperature, path):
    model, llm = load()
    saved = model.lm_head.weight.data[200].clone()
    model.lm_head.weight.data[200, 3] = torch.nan if fault == "one NaN weight" else torch.inf
    calls = [lambda: llm.generate_batch([[1], [2]], max_new_tokens=50, temperature=temperature, logprobs=2)]
    for call in calls + [lambda: llm.score([[1], PROMPT])] * (fault == "one NaN weight"):
        with pytest.raises(FloatingPointError, match=r"prompt \d: .*NaN or infinity.*bfloat16"):
            call()
    model.lm_head.weight.data[200] = saved
    assert llm.generate([1], max_new_tokens=2).token_ids == their_tokens(model, [1], 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logprobs", 21),
        ("logprobs", True),
        ("logit_bias", {VOCABULARY: 1.0}),
        ("logit_bias", {"a": 1.0}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", [1]),
        ("presence_penalty", 2.5),
        ("frequency_penalty", "1"),
        ("stop_token_ids", 5),
        ("stop_token_ids", [-1]),
        ("skip_special_tokens", 0),
    ],
)
def test_bad_options_are_named(name, value):
    _, llm = load()
    with pytest.raises((TypeError, ValueError), match=f"prompt 1: generate: .*{name}"):
        llm.generate_batch([[1], [2]], per_prompt=[{}, {name: value}])


@pytest.mark.parametrize("per_prompt", [[{}], {"seed": 1}, [{}, 3]], ids=str)
def test_bad_per_prompt_is_named(per_prompt):
    with pytest.raises((TypeError, ValueError), match="per_prompt must"):
        load()[1].generate_batch([[1], [2]], per_prompt=per_prompt)
