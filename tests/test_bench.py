"""`fusewright bench`: what it measures. No test here asserts on a timing."""

import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from models import byte_tokenizer
from support import GPU

from fusewright.bench import catalog, hyper_connections, quantized, shapes, sweep, timing
from fusewright.ops import specs
from fusewright.runtime.spec import Random


def test_bench_reports_baselines_as_a_table_and_as_json(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # spares the suite a C++ compiler
    code, out, _ = run("bench", "gate_up_swiglu", "--shape", "1,64,96", "--json")
    document = json.loads(out)
    assert (code, document["format"], len(document["results"])) == (0, 1, 2 if GPU else 1)
    result = document["results"][0]
    assert result["speedup"] == pytest.approx(
        min(result["rivals"]["eager"], result["rivals"]["compiled"]) / result["ours"]
    )
    assert result["share"] > 0 and document["machine"]["bandwidth"] > 0
    assert document["machine"]["op_overhead"] > 0
    table = run("bench", "top_k", "--shape", "2,64,3")[1]
    assert "speed-up" in table and re.search(r"Host overhead: [\d.]+ µs", table)


@pytest.mark.parametrize("name", catalog.SCENARIOS)
def test_bench_times_each_scenario_against_its_baselines(name, run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(timing, "REPEATS", 1)
    monkeypatch.setattr(hyper_connections, "NUM_MODULES", 2)
    monkeypatch.setitem(shapes.SHAPES, "smollm2-135m", quantized.SMALL)
    code, out, err = run("bench", name, "--device", "cpu", "--json")
    assert code == 0, err
    results = json.loads(out)["results"]
    assert results and all(r["name"] == name and min([r["ours"], *r["rivals"].values()]) > 0 for r in results)
    if name == "quantized":
        assert sum("unquantised" in r["rivals"] for r in results) == len(quantized.FORMATS)
    elif name not in ("batching", "models", "verification"):
        assert all(r["rivals"] and (name == "attention" or "eager" in r["rivals"]) for r in results)
    assert name != "sweep" or {r["case"].split()[0] for r in results} == set(specs())


def test_no_job_times_a_generator_with_wrong_logits(monkeypatch):
    from fusewright.bench import decode, results

    monkeypatch.setattr(decode.LLM, "logits", lambda self, ids, prefill: torch.zeros(len(ids), 101))
    bench = decode.Bench("tiny", shapes.TINY["tiny-llama"], torch.float32, torch.device("cpu"), False)
    for job in (bench.memory, partial(bench.startup, {"warm": 1.0}), bench.jobs([decode.GREEDY])[0].run):
        with pytest.raises(results.Mismatch, match="decode tiny is wrong"):
            next(job())


def test_bench_decode_times_the_public_generator(run):
    code, out, err = run("bench", "decode", "--shape", "32,48,1,2,1,100", "--device", "cpu", "--json")
    assert code == 0, err
    results = json.loads(out)["results"]
    assert len(results) == 3 and all(r["ours"] > 0 and r["rivals"]["eager"] > 0 for r in results)


def test_the_sweep_has_odd_sizes_that_every_op_takes():
    for spec in specs().values():
        shapes = sweep.shapes(spec, on_gpu=True)
        assert len(shapes) >= len(sweep.TOKEN_COUNTS) and not {work.shape for work in spec.workloads} & set(
            shapes
        )
        with torch.no_grad():
            spec.op(*spec.inputs(Random(torch.float32, "meta"), *shapes[1]), **spec.options)


def test_the_sweep_has_each_form_of_projection_at_each_alignment():
    shapes = sweep.shapes(specs()["qkv_projection"], on_gpu=True)
    forms = {((rows > 1) + (rows > 16), width % 16) for rows, width, *_ in shapes}
    assert forms == {(form, rest) for form in range(3) for rest in (0, 1, 8)}


def test_speculation_times_each_task_and_the_draft_model(run, tmp_path):
    from fusewright.bench.speculation import PROMPTS

    model = shapes.random_model(shapes.shape("llama", 32, 48, 1, 2, 1, 260), torch.float32, "cpu")
    for part in (model, byte_tokenizer()):
        part.save_pretrained(folder := tmp_path / "tiny")
    code, out, err = run(
        "bench", "speculation", "--model", folder, "--draft", folder, "--device", "cpu", "--json"
    )
    assert code == 0, err
    results = json.loads(out)["results"]
    assert [r["case"] for r in results[:4]] == [f"tiny, {kind}" for kind in PROMPTS] and len(results) == 7
    assert all(r["rivals"]["plain"] > 0 and re.search(r"(\d) of \1 answers", r["note"]) for r in results)
    assert {len(set(prompts)) for prompts in PROMPTS.values()} == {12}
    assert "are for `bench speculation`" in run("bench", "decode", "--model", folder)[2]


def test_a_speculative_answer_may_differ_only_at_a_tie():
    from fusewright.bench.calls import check_same_answer
    from fusewright.bench.results import Mismatch

    plain = SimpleNamespace(logits=lambda ids, prefill: {(7, 0): torch.tensor([[0, 5, 4.9, 2]])}[tuple(ids)])
    check = partial(check_same_answer, "case", plain, [7], [0, 1, 1])
    assert check([0, 1, 1]) and not check([0, 2, 3])
    for got, cause in [([0, 3, 1], "token 1 is 3.0 short"), ([0, 1], "2 tokens, not 3")]:
        with pytest.raises(Mismatch, match=cause):
            check(got)
