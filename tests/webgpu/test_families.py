"""The newer families on WebGPU, against transformers."""

import copy
import operator
import re

import pytest
import torch
from answers import NEW, REWRITING, assert_as_alone, assert_longrope_switches, end_answers_after, send
from models import FAMILIES, ONE_OF_EACH, byte_tokenizer, their_logits, token_ids
from webgpu_models import assert_matches, engine_of, load, spy

import fusewright as fw
from fusewright.llm.api import loading
from fusewright.llm.backends.webgpu import runner, steps
from fusewright.webgpu.limits import DEFAULT_LIMITS

pytestmark = pytest.mark.webgpu

SHADERS = {"qwen3_5": "gated_delta", "lfm2": "short_conv", "gemma3": "add_branch", "gemma4": "add_branch"}


def quick_only(quick, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


hybrids = pytest.mark.parametrize("family", quick_only(["qwen3_5"], ["qwen3_5", "lfm2"]))


@pytest.fixture
def default_limits(monkeypatch):
    engine = fw.webgpu.ComputeEngine(baseline=True)
    monkeypatch.setattr(loading, "ComputeEngine", lambda: engine)
    return engine


@pytest.mark.parametrize("family", quick_only(["qwen3_5"], ONE_OF_EACH))
def test_every_family_past_its_window_and_original_context(family):
    names = assert_matches(*load(ONE_OF_EACH[family]), token_ids(50), prefill=34)
    assert SHADERS.get(family, "decode_attention") in names


@pytest.mark.slow
@pytest.mark.parametrize(("family", "format"), [("qwen3_5", "int4"), ("gemma4", "int8")])
def test_quantised_weights(family, format):
    """Against the reference path, which the same weights take through transformers elsewhere."""
    (model, llm), ids = load(FAMILIES[family], quantize=format), token_ids(24)
    with engine_of(llm).watched() as names:
        ours = llm.logits(ids, prefill=20)
    with fw.backend("reference"):
        expected = fw.load(model, device="cpu", quantize=format).logits(ids, prefill=20)
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-4)
    assert SHADERS[family] in names and (ours - their_logits(model, ids)).abs().max() > 0.01


def workgroup_bytes(source):
    """wgpu does not check this limit, and other implementations do."""
    names = {"array": operator.mul, "vec4f": 16, "f32": 4, "i32": 4}
    python = source.translate(str.maketrans({"<": "(", ">": ")", "/": "//"}))
    for name, value in re.findall(r"^(?:const|alias) (\w+) = (\d+|array.*);", python, re.M):
        names[name] = eval(value, names)
    return sum(eval(kind, names) for kind in re.findall(r"var\(workgroup\) \w+: ([^;]+);", python))


REAL_HEADS = {
    "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gemma4": {"global_head_dim": 512},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", REAL_HEADS)
def test_real_heads_fit_the_default_limits(family, default_limits, monkeypatch):
    """In 16 bits, with split-KV attention, and with tables too large for one binding."""
    monkeypatch.setattr(steps, "SPLIT_SIZE", 128)
    monkeypatch.setattr(default_limits._device, "pipelines", {})
    default_limits.limits = DEFAULT_LIMITS._replace(binding_bytes=2**19)
    sizes = spy(monkeypatch, default_limits._device, "compile", lambda _, source, __: workgroup_bytes(source))
    settings = {
        **FAMILIES[family],
        **REAL_HEADS[family],
        "vocab_size": 6000,
        "vocab_size_per_layer_input": 6000,
    }
    model, llm = load(settings, torch.bfloat16)
    weights = llm._frontend.model.weights
    assert weights.embedding.parts and (family != "gemma4" or weights.per_layer_embedding.table.parts)
    names = assert_matches(model, llm, [23 * token for token in token_ids(22)], prefill=18)
    assert {SHADERS[family], "merge_splits"} <= set(names) and max(sizes) == 2**14


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"linear_key_head_dim": 7, "linear_value_head_dim": 5, "linear_conv_kernel_dim": 2}),
        ("lfm2", {"hidden_size": 258, "head_dim": 8, "conv_L_cache": 8}),
        ("lfm2", {"conv_L_cache": 1}),
    ],
    ids=["odd heads", "odd channels", "no history"],
)
def test_unusual_recurrent_layers(family, changes):
    assert SHADERS[family] in assert_matches(*load(FAMILIES[family] | changes), token_ids(12), prefill=1)


@pytest.mark.slow
@hybrids
def test_a_batch_is_prefilled_in_chunks_as_rows_join_and_leave(family, monkeypatch):
    monkeypatch.setattr(runner, "MAX_PREFILL_TOKENS", 23)
    model, llm = load(FAMILIES[family], max_batch=2)
    prompts = [token_ids(length, seed=length) for length in (1, 19, 52, 24)]
    lengths = [{"max_new_tokens": count} for count in (3, 6, 5, 4)]
    with engine_of(llm).watched() as names:
        completions = llm.generate_batch(prompts, per_prompt=lengths, **NEW)
    for prompt, done in zip(prompts, completions, strict=True):
        assert_as_alone(model, prompt, done)
    assert SHADERS[family] in names and names.count("sample") < 18


@hybrids
def test_a_turn_resumes_before_the_end_of_a_rewritten_one(family):
    (tokenizer := copy.deepcopy(byte_tokenizer())).chat_template = REWRITING
    model, llm = load(FAMILIES[family], tokenizer=tokenizer)
    chat, cached = llm.chat("Be brief."), 0
    for question in ("Why?", "And then?", "So?"):
        length, done = send(model, llm, chat, question)
        assert done.cached_tokens == cached
        cached = length - 3  # all but the generation prompt


@hybrids
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_turn_resumes_at_the_end_of_an_answer_that_steps_were_queued_past(family, count):
    model, llm = load(FAMILIES[family])
    end_answers_after(llm, count)
    with engine_of(llm).watched() as names:
        length, _ = send(model, llm, chat := llm.chat(), "A long enough question")
    assert names.count("sample") > count
    assert send(model, llm, chat, "And a second long question")[1].cached_tokens == length + count - 1


@pytest.mark.slow
def test_longrope_mixes_short_and_long_rows_and_recomputes_a_chat():
    assert_longrope_switches(*load(FAMILIES["phi3"]))


@hybrids
def test_a_recurrent_layer_decodes_in_as_few_dispatches_as_attention(family):
    _, llm = load(FAMILIES[family])
    with engine_of(llm).watched() as names:
        llm.generate([1], max_new_tokens=1)
    layers = [
        name for mixer in (SHADERS[family], "decode_attention") for name in ("gemv", mixer, *["gemv"] * 3)
    ]
    assert names == ["embedding", *layers, "gemv", "chunk_max", "sample"]


@pytest.mark.slow
def test_warmup_leaves_nothing_to_compile_for_a_chat(monkeypatch):
    _, llm = load(FAMILIES["qwen3_5"])
    monkeypatch.setattr(engine_of(llm)._device, "pipelines", pipelines := {})
    llm.warmup()
    compiled, chat = set(pipelines), llm.chat("Be brief.")
    with engine_of(llm).watched() as names:
        for question in ("Why?", "And then?" * 60):
            chat.send(question, max_new_tokens=3)
    assert set(pipelines) == compiled and {"gated_delta", "strided_copy", "merge_splits"} <= set(names)
