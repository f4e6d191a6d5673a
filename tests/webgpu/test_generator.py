"""The generator on WebGPU, against transformers and the reference sampler."""

import re
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from models import FAMILIES, SMALLEST, byte_tokenizer, their_logits, their_tokens, token_ids
from support import GPU, SMOLLM
from webgpu_models import assert_matches, engine_of, load, on_webgpu, spy

import fusewright as fw
from fusewright.bench.shapes import random_model
from fusewright.cli import main
from fusewright.llm.api import loading
from fusewright.llm.backends.webgpu import kv_cache, runner, steps
from fusewright.llm.backends.webgpu.sampler import GrammarMasks, Sampler
from fusewright.llm.engine.request import INVALID_TOKEN, SamplingParams

pytestmark = pytest.mark.webgpu


def recorded_rows(monkeypatch):
    return spy(monkeypatch, runner.DecodePlan, "__init__", lambda plan, model, requests: len(requests))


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
    assert_matches(model, llm, ids := token_ids(20), prefill=16)
    done = llm.generate(ids, max_new_tokens=1, logit_bias={9: 100}, logprobs=2)
    expected = their_logits(model, ids)[-1].log_softmax(0)
    assert done.logprobs == pytest.approx([expected[9].item()], abs=1e-4)
    assert list(done.top_logprobs[0]) == expected.topk(2).indices.tolist()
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


OPTIONS = [
    {"logit_bias": {5: 3.0, 7: -torch.inf, 256: 2.5}, "repetition_penalty": 1.3, "logprobs": 20},
    {},
    {"presence_penalty": -1.5, "frequency_penalty": 0.4, "logprobs": 0},
    {"logprobs": 3},
    {"logit_bias": {9: 8.0, 11: 7.0}, "frequency_penalty": 1.0},
]


@pytest.mark.parametrize("vocab_size", [260, 4099])
def test_options_match_the_reference_as_rows_join_and_leave(vocab_size):
    model, llm = load({**SMALLEST, "vocab_size": vocab_size}, max_batch=4)
    prompts = [[9, 11, *token_ids(count, seed=count), 9] for count in range(1, 6)]
    own = [options | {"max_new_tokens": n} for options, n in zip(OPTIONS, (12, 3, 14, 6, 12), strict=True)]
    with engine_of(llm).watched() as names:
        ours = llm.generate_batch(prompts, per_prompt=own, ignore_eos=True)
    assert {"adjust_logits", "top_k", "logprobs", "sample"} <= set(names)
    with fw.backend("reference"):
        expected = fw.load(model, device="cpu").generate_batch(prompts, per_prompt=own, ignore_eos=True)
    for got, wanted in zip(ours, expected, strict=True):
        assert got.token_ids == wanted.token_ids
        torch.testing.assert_close(got.logprobs, wanted.logprobs, rtol=0, atol=1e-4)
        torch.testing.assert_close(got.top_logprobs, wanted.top_logprobs, rtol=0, atol=1e-4)
        assert [list(top) for top in got.top_logprobs or ()] == [list(t) for t in wanted.top_logprobs or ()]


@pytest.mark.parametrize(("options", "first"), [({}, "chunk_max"), (OPTIONS[4], "adjust_logits")])
def test_a_step_is_one_plan_and_one_readback(options, first, monkeypatch):
    _, llm = load()
    reads = spy(monkeypatch, type(engine_of(llm).queue), "read_async", lambda queue, storage, size: size)
    with engine_of(llm).watched() as names:
        llm.generate([1], max_new_tokens=6, ignore_eos=True, **options)
    step = ["embedding", "gemv", "decode_attention", *["gemv"] * 4, first, "sample"]
    assert names == step * 6 and reads == [4] * 6
    assert llm._frontend.engine().loop.runner.num_launches(1) == len(step)


def test_a_batch_computes_only_the_rows_that_remain(monkeypatch):
    (_, llm), rows = load(), recorded_rows(monkeypatch)
    with engine_of(llm).watched() as names:
        llm.generate_batch([[1]] * 3, per_prompt=[{"max_new_tokens": n} for n in (2, 9, 5)], ignore_eos=True)
    assert rows == [3, 2, 1] and names.count("decode_attention") == 2 + 9 + 5


def test_interleaved_streams_keep_their_plans(monkeypatch):
    _, llm = load()
    letters = dict.fromkeys(llm.tokenizer("abcdefgh", add_special_tokens=False)["input_ids"], 30.0)
    options = {"max_new_tokens": 12, "temperature": 1.0, "frequency_penalty": 1.0, "logit_bias": letters}
    alone = [llm.generate(text, seed=1, **options).text for text in ("one", "three")]
    rows = recorded_rows(monkeypatch)
    with engine_of(llm).watched() as names:
        pairs = list(zip(*[llm.stream(text, seed=1, **options) for text in ("one", "three")], strict=True))
    assert ["".join(pieces) for pieces in zip(*pairs, strict=True)] == alone
    assert len(pairs) == 12 and rows == [1, 1] and names.count("sample") == 24


def test_threads_share_a_batch(monkeypatch):
    model, llm = load(continuous_batching=True)
    prompts, rows = [token_ids(2 + n, seed=n) for n in range(4)], recorded_rows(monkeypatch)
    ready = threading.Barrier(len(prompts))

    def generate(prompt):
        ready.wait()
        return llm.generate(prompt, max_new_tokens=40, repetition_penalty=1.5).token_ids

    with engine_of(llm).watched() as names, ThreadPoolExecutor(len(prompts)) as threads:
        got = list(threads.map(generate, prompts))
    assert got == [their_tokens(model, prompt, 40, repetition_penalty=1.5) for prompt in prompts]
    assert max(rows) > 1 and names.count("sample") < names.count("decode_attention")


def test_a_cache_is_freed_with_its_request_or_chat(monkeypatch):
    _, llm = load()
    caches = weakref.WeakSet()
    spy(monkeypatch, kv_cache.KVCache, "reserve", lambda cache, positions: caches.add(cache))
    plans = llm._frontend.engine().loop.runner._plans

    def settles_at(count):
        deadline = time.monotonic() + 5
        while (len(caches), len(plans)) != count and time.monotonic() < deadline:
            time.sleep(0.01)
        return (len(caches), len(plans)) == count

    llm.generate_batch([[1], [2, 3]], max_new_tokens=3)
    assert settles_at((0, 0))
    next(stream := llm.stream("left", max_new_tokens=50, ignore_eos=True))
    assert settles_at((1, 1))
    stream.close()
    assert settles_at((0, 0))
    (chat := llm.chat()).send("one", max_new_tokens=2)
    with engine_of(llm).watched() as names:
        assert chat.send("two", max_new_tokens=2).cached_tokens > 0
    assert settles_at((1, 0)) and "sample" in names
    del chat
    assert settles_at((0, 0))


def test_nan_ends_only_its_own_request(monkeypatch):
    model = random_model(SMALLEST, torch.float32, "cpu")
    model.model.embed_tokens.weight.data[7, 0] = torch.nan
    llm, options = on_webgpu(model, continuous_batching=True), {"logit_bias": {7: -torch.inf}, "logprobs": 2}
    alone, rows = (
        llm.generate([1, 2], max_new_tokens=300, ignore_eos=True, **options),
        recorded_rows(monkeypatch),
    )
    with engine_of(llm).watched() as names:
        first = next(stream := llm.stream([1, 2], max_new_tokens=300, ignore_eos=True, **options))
        with pytest.raises(FloatingPointError, match="position 1 hold NaN"):
            llm.generate([1, 7], max_new_tokens=5, temperature=1.0, **options)
        assert first + "".join(stream) == alone.text
    assert 2 in rows and "sample" in names


@pytest.mark.parametrize("weight", ["k_proj", "v_proj", "lm_head"])
def test_a_nan_weight_is_reported(weight):
    model = random_model(SMALLEST, torch.float16, "cpu")
    next(p for name, p in model.named_parameters() if weight in name).data[3, 0] = torch.nan
    llm = on_webgpu(model)
    with engine_of(llm).watched() as names:
        with pytest.raises(FloatingPointError, match="NaN"):
            llm.generate([1, 2, 4], max_new_tokens=2)
        with pytest.raises(FloatingPointError, match="NaN"):
            llm.score([[1, 2, 4]])
    assert {"sample", "logprobs"} <= set(names)


def test_score(monkeypatch):
    monkeypatch.setattr(runner, "MAX_PREFILL_TOKENS", 24)
    monkeypatch.setattr("fusewright.llm.backends.webgpu.prefill.LOGITS_CHUNK", 10)
    (model, llm), prompts = load(), [token_ids(count, seed=count) for count in (4, 12, 1, 40)]
    with engine_of(llm).watched() as names:
        scores = llm.score(prompts)
    for ids, ours in zip(prompts, scores, strict=True):
        expected = their_logits(model, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]]
        assert ours == pytest.approx(expected.tolist(), abs=1e-4)
    assert names.count("logprobs") == 8 and "sample" not in names


def test_warmup_leaves_nothing_to_compile(monkeypatch):
    _, llm = load()
    monkeypatch.setattr(engine_of(llm)._device, "pipelines", pipelines := {})
    llm.warmup(5)
    compiled = set(pipelines)
    with engine_of(llm).watched() as names:
        own = [options | {"max_new_tokens": 2 + n} for n, options in enumerate(OPTIONS)]
        llm.generate_batch([token_ids(n) for n in (1, 2, 9, 30, 70)], per_prompt=own)
        llm.generate(token_ids(520), max_new_tokens=2, temperature=1.0)
        llm.score([token_ids(6)])
    assert set(pipelines) == compiled and {"merge_splits", "matmul", "logprobs"} <= set(names)


@pytest.mark.parametrize("option", [{"prefix_caching": True}, {"cache_gib": 1}], ids=str)
def test_options_of_a_paged_cache_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} needs a paged KV cache"):
        load(**option)


def draws(logits, temperature=1.0, top_k=None, top_p=None, min_p=None, generator=None):
    engine, rows = fw.webgpu.ComputeEngine(), range(len(logits))
    filters = SamplingParams(temperature, top_k or 0, 1 if top_p is None else top_p, min_p or 0)
    sampler = Sampler(engine, [replace(filters, seed=row // 2 + (7 << 28)) for row in rows], {})
    engine.write(sampler.positions, [row % 2 for row in rows])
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
    logits[:, 3] = -torch.inf
    monkeypatch.setattr(fw.testing, "sample", draws)
    assert (comparison := fw.testing.compare(draws, logits, **filters)), str(comparison)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_and_infinity_give_the_invalid_token(temperature):
    logits = torch.zeros(5, 100)
    logits[:, 8], logits[:4, 99] = 100, torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    assert draws(logits, temperature).tolist() == [INVALID_TOKEN] * 3 + [8, 8]


@pytest.mark.parametrize("vocab_size", [260, pytest.param(4099, marks=pytest.mark.slow)])
def test_a_grammar_masks_its_own_row_after_the_bias(vocab_size):
    model, llm = load({**SMALLEST, "vocab_size": vocab_size}, max_batch=4)
    own = [
        {"logprobs": 0},
        {"regex": "[a-f]{3}", "logprobs": 2},
        {"regex": "[0-9]{5}x", "logit_bias": {70: 100}, "repetition_penalty": 2.0},
        {"regex": "[A-C]{7}", "temperature": 1e4, "seed": 0},
    ]
    prompts, options = [token_ids(2, seed) for seed in range(4)], {"max_new_tokens": 9}
    with engine_of(llm).watched() as names:
        ours = llm.generate_batch(prompts, per_prompt=own, **options)
    with fw.backend("reference"):
        on_cpu = fw.load(model, device="cpu", tokenizer=byte_tokenizer())
        expected = on_cpu.generate_batch(prompts[:3], per_prompt=own[:3], **options)
    for got, wanted in zip(ours[:3], expected, strict=True):
        assert got.token_ids == wanted.token_ids
        torch.testing.assert_close(got.logprobs, wanted.logprobs, rtol=0, atol=1e-4)
    assert all(re.fullmatch(more["regex"], got.text) for more, got in zip(own[1:], ours[1:], strict=True))
    assert len(set(ours[3].text)) > 1 and {"adjust_logits", "chunk_max"} <= set(names)


def test_a_mask_hides_no_nan(engine):
    logits = torch.zeros(4, 100)
    logits[:, 8], logits[:2, 99], logits[:, 37] = 100, torch.tensor([torch.nan, torch.inf]), -50
    sampler, masks = Sampler(engine, [SamplingParams(1.0)] * 4, {}), GrammarMasks(engine, 4, 100)
    masks.write(dict.fromkeys(range(3), (1 << 37).to_bytes(16, "little")))
    sampler(engine.tensor(logits), masks.tensor)
    assert sampler.tokens.numpy().tolist() == [INVALID_TOKEN, INVALID_TOKEN, 37, 8]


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
