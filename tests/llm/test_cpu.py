"""The forms that matrices take on a CPU: stacked, in float16, or unpacked from a quantised format."""

import copy
import logging

import pytest
import torch
from gguf_models import with_weights_of, write
from models import FAMILIES, VOCABULARY, their_logits, token_ids

import fusewright as fw
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.bench.shapes import random_model, shape
from fusewright.llm.backends.reference import cpu_gemm, prepack
from fusewright.llm.loader import memory
from fusewright.runtime import compat

needs_fbgemm = pytest.mark.skipif(not compat.has_float16_gemm(), reason="needs FBGEMM")
WIDE = shape("qwen2", 256, 256, 1, 4, 2, VOCABULARY + 12)
IDS = token_ids(12)


@pytest.fixture(autouse=True)
def like_a_real_model(monkeypatch):
    monkeypatch.setattr(prepack, "MIN_FLOAT16_WEIGHTS", 0)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def float32_bytes(model):
    return 4 * sum(weight.numel() for weight in model.parameters())


def error(llm, model):
    return (llm.logits(IDS, prefill=9) - their_logits(copy.deepcopy(model).float(), IDS)).abs().max()


@needs_fbgemm
@pytest.mark.parametrize("family", ["llama-biased", "qwen3_5", "gemma4", "lfm2", "phi3"])
def test_bfloat16_matrices_are_held_in_16_bits_with_float32_accuracy(family):
    model = random_model(FAMILIES[family], torch.float32, "cpu")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    llm, wide = fw.load(model, device="cpu"), fw.load(model, device="cpu", dtype="float32")
    assert llm.dtype == torch.float32 and error(llm, model) < 1e-4 and error(wide, model) < 1e-4
    assert llm.weight_bytes < 0.7 * wide.weight_bytes < 0.71 * float32_bytes(model)


@needs_fbgemm
@pytest.mark.parametrize("largest", [2.0**-60, 1.0, 65504.0, 2.0**60])
def test_no_bfloat16_value_changes(largest):
    weight = (torch.linspace(1, 2, 64)[:, None] * (-0.5) ** torch.arange(1, 31) * largest).bfloat16().float()
    stacked = cpu_gemm.stack(weight.clone(), [64], as_float16=True)
    assert stacked.is_float16 and torch.equal(stacked.gemm(torch.eye(30)), weight.T)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_is_not_hidden(value):
    model = random_model(FAMILIES["llama"], torch.bfloat16, "cpu")
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = value
    with pytest.raises(FloatingPointError):
        fw.load(model, device="cpu").generate(IDS, max_new_tokens=1)


def test_shared_matrices_stay_shared():
    model = random_model(WIDE, torch.float32, "cpu")
    llm = fw.load(model, device="cpu")
    for weight in model.parameters():
        weight.data.mul_(1.5)
    assert error(llm, model) < 1e-4


@needs_fbgemm
def test_an_mtp_head_drafts_the_same_in_float16():
    model = add_mtp_head(random_model({**FAMILIES["qwen3_5"], "vocab_size": 4}, torch.bfloat16, "cpu"))
    narrow, wide = (
        fw.load(model, device="cpu", dtype=dtype, speculate="mtp") for dtype in ("auto", "float32")
    )
    ours, expected = (llm.generate([1, 2, 3], max_new_tokens=8, ignore_eos=True) for llm in (narrow, wide))
    assert ours == expected and narrow.weight_bytes < 0.55 * wide.weight_bytes


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    model = random_model(WIDE, torch.float32, "cpu")
    file = write(tmp_path_factory.mktemp("cpu") / "model.gguf", model, lambda _: "Q4_K")
    return file, with_weights_of(file, model)[0]


@pytest.mark.parametrize(
    ("dtype", "share", "tolerance"),
    [pytest.param("auto", 0.5, 1e-2, marks=needs_fbgemm), ("float32", 1, 1e-4)],
)
def test_quantised_matrices_are_unpacked_once(quantised, dtype, share, tolerance, caplog):
    file, model = quantised
    prepack._warn_of_unpacking.cache_clear()
    llm = fw.load(file, device="cpu", dtype=dtype)
    assert f"unpacked, for speed, and take {llm.weight_bytes / 2**20:.0f} MiB" in caplog.text
    assert error(llm, model) < tolerance
    assert llm.weight_bytes == pytest.approx(share * float32_bytes(model), rel=0.06)


@pytest.mark.parametrize("reason", ["asked", "memory", "container"])
def test_they_can_stay_packed(quantised, reason, monkeypatch, caplog, tmp_path):
    file, model = quantised
    if reason == "asked":
        monkeypatch.setenv("FUSEWRIGHT_KEEP_PACKED", "1")
    elif reason == "container":
        monkeypatch.setattr(memory, "CGROUP_LIMIT", tmp_path / "memory.max")
        memory.CGROUP_LIMIT.write_text(f"{float32_bytes(model) // 2}\n")
    else:
        monkeypatch.setattr(memory, "available", lambda _: float32_bytes(model) // 2)
    with caplog.at_level(logging.WARNING, "fusewright"):
        llm = fw.load(file, device="cpu")
    assert llm.weight_bytes < 1.15 * file.stat().st_size
    assert ("stay packed" in caplog.text) == (reason != "asked")
    monkeypatch.undo()
    assert error(llm, model) < 1e-4


def test_without_fbgemm_they_are_float32(quantised, monkeypatch):
    monkeypatch.setattr(compat, "FLOAT16_GEMM", None)
    file, model = quantised
    assert error(fw.load(file, device="cpu"), model) < 1e-4
