"""The generator on WebGPU, against transformers and the reference sampler."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
from models import FAMILIES, SMALLEST, byte_tokenizer, their_logits, their_tokens, token_ids
from support import GPU, SMOLLM

import fusewright as fw
from fusewright.bench.shapes import random_model
from fusewright.cli import main
from fusewright.llm.api import loading
from fusewright.llm.backends.webgpu import runner, steps
from fusewright.llm.backends.webgpu.sampler import Sampler
from fusewright.testing import Difference

pytestmark = pytest.mark.webgpu


def load(settings=SMALLEST, dtype=torch.float32):
    model = random_model(settings, dtype, "cpu")
    return model, fw.load(model, device="webgpu", tokenizer=byte_tokenizer())


def assert_matches(model, llm, ids, prefill):
    with llm._frontend.model.model.engine.watched() as names:
        ours = llm.logits(ids, prefill=prefill).to(model.dtype)
    exact = their_logits(copy.deepcopy(model).double(), ids)
    difference = Difference.between("logits", ours, their_logits(model, ids), exact)
    assert difference.ok and {"attention", "gemv", "decode_attention"} <= set(names), difference
    return names


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama-yarn", "float32"),
        ("llama-biased", "float16"),
        ("qwen2-windowed", "float16"),
        ("qwen3", "bfloat16"),
    ],
)
def test_logits(family, dtype):
    model, llm = load(FAMILIES[family], getattr(torch, dtype))
    assert (llm.backend, llm.device, llm.dtype) == ("webgpu", "webgpu", model.dtype)
    assert_matches(model, llm, token_ids(80), prefill=70)


def test_the_default_limits_split_weights_and_bound_the_context(monkeypatch):
    engine = fw.webgpu.ComputeEngine(baseline=True)
    engine.limits = engine.limits._replace(binding_bytes=16_384)
    monkeypatch.setattr(loading, "ComputeEngine", lambda: engine)
    monkeypatch.setattr(runner, "MAX_PREFILL_TOKENS", 7)
    model, llm = load({**FAMILIES["qwen3"], "head_dim": 6, "attention_bias": True})
    assert llm._frontend.model.weights.lm_head.weight.parts and llm.max_context == 128
    assert_matches(model, llm, token_ids(20), prefill=16)
    with pytest.raises(ValueError, match="max_context must be at most 128 on"):
        fw.load(model, device="webgpu", max_context=129)


def test_split_kv_at_large_positions(monkeypatch):
    monkeypatch.setattr(steps, "SPLIT_SIZE", 400)
    assert "merge_splits" in assert_matches(
        *load({**SMALLEST, "rope_theta": 1234.5}), token_ids(803), prefill=800
    )


def test_batches_chats_streams_and_a_growing_kv_cache():
    model, llm = load()
    prompts = [token_ids(count, seed=count) for count in (1, 5, 20, *range(2, 17))]
    got = llm.generate_batch(prompts, max_new_tokens=4, repetition_penalty=1.5)
    assert [c.token_ids for c in got] == [their_tokens(model, p, 4, repetition_penalty=1.5) for p in prompts]
    assert llm.generate(prompts[1], max_new_tokens=530).token_ids == their_tokens(model, prompts[1], 530)

    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": 1}
    next(abandoned := llm.stream("left", **options))
    assert "".join(llm.stream("Hi", **options)) == llm.generate("Hi", **options).text
    assert llm.generate("Hi", **options).text != llm.generate("Hi", **options | {"seed": 2}).text
    chat = llm.chat()
    answers = [chat.send(text, max_new_tokens=3).token_ids for text in ("one", "two")]
    assert answers[1] == llm.generate(chat.messages[:-1], max_new_tokens=3).token_ids and abandoned


def draws(logits, temperature=1.0, top_k=None, top_p=None, min_p=None, generator=None):
    engine, (rows, vocab_size) = load()[1]._frontend.model.model.engine, logits.shape
    sampler = Sampler(engine, rows, vocab_size)
    engine.write(sampler.params, [[temperature, 1 if top_p is None else top_p, min_p or 0, 1]] * rows)
    engine.write(sampler.seeds_top_k, [[row // 2, 7, top_k or 0, 0] for row in range(rows)])
    engine.write(sampler.positions, [row % 2 for row in range(rows)])
    sampler(engine.tensor(logits))
    return torch.from_numpy(sampler.tokens.numpy()).long()


@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 0.0},
        {"temperature": 3.0},
        {"top_k": 7, "top_p": 0.8},
        {"top_p": 0.0},
        {"top_p": 0.9, "min_p": 0.2},
    ],
    ids=str,
)
def test_samples_follow_the_distribution(filters, monkeypatch):
    logits = torch.randn(300, 100) * 2
    logits[::3] = logits[::3].round()  # ties
    logits[:, 3], logits[:, 50], logits[7] = -torch.inf, torch.nan, torch.nan
    monkeypatch.setattr(fw.testing, "sample", draws)
    assert (comparison := fw.testing.compare(draws, logits, **filters)), str(comparison)


def test_auto_picks_hardware_and_never_software(monkeypatch, engine):
    model, module = random_model(SMALLEST, torch.float32, "cpu"), sys.modules["fusewright.webgpu.adapters"]
    if GPU:
        assert fw.load(model).backend == "triton"
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for kind, expected in (("CPU", "reference"), ("IntegratedGPU", "webgpu")):
        monkeypatch.setattr(
            module, "adapters", lambda kind=kind: (replace(engine.adapter, name="a GPU", kind=kind),)
        )
        assert fw.load(model).backend == expected
    assert fw.load(model, dtype="float64").backend == "reference"
    with fw.backend("reference"):
        assert fw.load(model).backend == "reference"
        with pytest.raises(ValueError, match="backend must be auto for a model on webgpu"):
            fw.load(model, device="webgpu")


def test_info_and_bench(capsys, engine):
    assert main(["info", "--device", "webgpu"]) == 0
    assert str(engine.adapter) in (out := capsys.readouterr().out) and "webgpu on webgpu:" in out
    assert main(["bench", "--device", "webgpu", "add", "dispatch"]) == 0
    assert "GB/s" in (out := capsys.readouterr().out) and "in a plan" in out
    assert main(["bench", "--device", "webgpu", "rope"]) == 1 and "give --shape" in capsys.readouterr().err


@pytest.mark.hub
def test_smollm2():
    import transformers

    llm = fw.load(SMOLLM, device="webgpu")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert llm.generate(question).text == "The capital of France is Paris."
    ids = llm.tokenizer("Paris is the capital of France, and Rome is the")["input_ids"]
    exact = their_logits(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), ids)
    torch.testing.assert_close(llm.logits(ids, prefill=len(ids) - 2), exact, rtol=0, atol=0.05)
