"""`fusewright bench experts`, on tiny models. No test here asserts on a timing."""

import json
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf_models import find_tool, llama_quantize

from fusewright.bench import experts, experts_check, gguf_experts, llama_cpp_baseline, vllm_baseline
from fusewright.bench.calls import Case
from fusewright.bench.results import Mismatch
from fusewright.bench.shapes import initial_model
from fusewright.llm.backends.reference.projections import TorchProjections

CPU = torch.device("cpu")
FILES = [(model, format) for model, format in experts.PLAN if format != experts.UNQUANTIZED]

FAKE_VLLM = """
import os, torch
from types import SimpleNamespace as Thing, SimpleNamespace as SamplingParams
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

__version__ = "fake"

class LLM:
    def __init__(self, **options):
        save = lambda weights: torch.save(dict(weights), os.environ["SAVED_WEIGHTS"])
        model = Thing(parameters=lambda: iter([torch.ones(1)]), load_weights=save)
        DummyModelLoader().load_weights(model, Thing(dtype=torch.float32))
        self.llm_engine = Thing(engine_core=Thing(shutdown=print))

    def generate(self, prompts, params, use_tqdm):
        return [Thing(outputs=[Thing(token_ids=[7] * one.max_tokens)]) for one in params]
"""


@pytest.fixture
def bench():
    return experts.MoEBench("qwen3-30b-a3b", experts.UNQUANTIZED, torch.float32, CPU, False)


def test_it_times_every_case_and_reports_the_spread(run, monkeypatch):
    monkeypatch.setattr(experts, "CALLS", 2)
    code, out, err = run("bench", "experts", "--device", "cpu", "--json")
    assert code == 0, err
    results = json.loads(out)["results"]
    spreads = [r["ours"] for r in results if r["unit"] == "experts"]
    assert len(results) == 10 and all(r["ours"] > 0 for r in results)
    assert len(spreads) == 4 and all(4 < spread <= 6 for spread in spreads)


def test_the_spread_tells_a_uniform_router_from_a_collapsed_one():
    experts = torch.rand(3, 8, 500, 128, generator=torch.Generator().manual_seed(0)).topk(8).indices
    uniform, collapsed = (experts_check.Replay(None, e) for e in (experts, experts[:, :1].expand_as(experts)))
    assert uniform.spread == pytest.approx(experts_check.uniform_spread(128, 8, 8), abs=0.3)
    assert collapsed.spread == 8


@pytest.mark.parametrize(("rows", "part"), [(8, "a batch"), (1, "one row")])
def test_wrong_experts_are_not_timed(bench, monkeypatch, rows, part):
    right = TorchProjections.routed_experts

    def wrong(self, x, *arguments):
        return right(self, x, *arguments) * (len(x) != rows)

    monkeypatch.setattr(TorchProjections, "routed_experts", wrong)
    with pytest.raises(Mismatch, match=f"in decoding {part}"):
        next(bench.run())


def test_vllm_gets_our_weights_and_counts_only_with_our_tokens(bench, tmp_path, monkeypatch):
    modules = {
        "__init__": FAKE_VLLM,
        "v1/executor/uniproc_executor": "",
        "model_executor/model_loader/dummy_loader": "class DummyModelLoader: ...",
    }
    for name, text in modules.items():
        (file := tmp_path / "vllm" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SAVED_WEIGHTS", str(tmp_path / "weights.pt"))
    monkeypatch.setenv(vllm_baseline.VARIABLE, sys.executable)
    rival, llm = bench.time_vllm(), bench._load_drawn()
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), bench.model.state_dict(), rtol=0, atol=0)

    monkeypatch.setattr(bench, "_load_drawn", lambda: llm)
    with pytest.warns(UserWarning, match="vLLM is left out"):
        assert not any(result.rivals for result in bench.run(rival))
    call = bench.calls[experts.CHECK.label][-1]
    done = llm.generate_batch(call.prompts, max_new_tokens=call.new_tokens[0])
    rival.answers[experts.CHECK.label] = [completion.token_ids for completion in done]
    *timed, spread = bench.run(rival)
    assert all(result.rivals["vLLM"] > 0 for result in timed)
    assert spread.note.endswith(f"vLLM's tokens {spread.ours:.1f}")


def tiny_file(folder, model, format):
    config = initial_model(experts.TINY_SHAPES[model], torch.float32, "meta").config
    gguf_experts.write_random(file := folder / "model.gguf", config, format)
    return file


@pytest.mark.parametrize(("model", "format"), FILES)
def test_a_files_matrices_all_differ_and_keep_the_variance(tmp_path, model, format):
    tensors = [t for t in gguf.GGUFReader(tiny_file(tmp_path, model, format)).tensors if "embd" not in t.name]
    matrices = [gguf.dequantize(t.data, t.tensor_type) for t in tensors if t.tensor_type.name != "F32"]
    assert len({matrix.flat[:32].tobytes() for matrix in matrices}) == len(matrices) > 10
    assert all(0.6 < np.std(matrix) * matrix.shape[-1] ** 0.5 < 1.5 for matrix in matrices)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("model", "format"), FILES)
def test_llama_cpp_runs_the_files_and_would_choose_their_types(tmp_path, model, format):
    file = tiny_file(tmp_path, model, format)
    program = find_tool("llama-tokenize").with_name(llama_cpp_baseline.PROGRAM)
    assert llama_cpp_baseline.time_case(str(program), file, Case("", prompt=8, new=3, rows=2), "none") > 0
    theirs = llama_quantize(file, {"MXFP4": "MXFP4_MOE"}.get(format, format))
    ours, theirs = ({t.name: t.tensor_type for t in gguf.GGUFReader(f).tensors} for f in (file, theirs))
    assert ours == theirs
