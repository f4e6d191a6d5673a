"""`fusewright bench`: what it measures, stores and draws. No test here asserts on a timing."""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from gguf_models import find_tool
from models import byte_tokenizer
from support import GPU, ROOT

from fusewright.bench import hyper_connections, machine, quantized, shapes, sweep, timing
from fusewright.cli import bench
from fusewright.ops import specs
from fusewright.runtime.spec import Random

STORED = ROOT / "tests" / "data" / "bench-format-1.json"  # by the first release, on a CPU

FAKE_VLLM = """
import os, types
from types import SimpleNamespace as SamplingParams

__version__ = "fake"
assert os.environ["VLLM_NO_USAGE_STATS"] == "1" and os.environ["VLLM_HOST_IP"] == "127.0.0.1"

class LLM:
    def __init__(self, model, **options):
        assert os.path.exists(model + "/config.json") and options["max_num_seqs"] == 2
        assert options.get("load_format") == "dummy" or options["speculative_config"] == {"method": "ngram"}
        self.llm_engine = types.SimpleNamespace(engine_core=types.SimpleNamespace(shutdown=print))

    def generate(self, prompts, params, use_tqdm):
        outputs = [types.SimpleNamespace(token_ids=[0] * min(one.max_tokens, 9)) for one in params]
        return [types.SimpleNamespace(outputs=[output]) for output in outputs]
"""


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
    assert "speed-up" in run("bench", "top_k", "--shape", "2,64,3")[1]


@pytest.mark.parametrize("name", bench.SCENARIOS)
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
    for job in (bench.memory, bench.startup, bench.jobs([decode.GREEDY])[0].run):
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


def test_a_run_records_its_commit_and_round_trips(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    assert not (ROOT / ".git").exists() or re.fullmatch(r"[0-9a-f]{12}(-dirty)?", machine.commit())
    monkeypatch.setenv("FUSEWRIGHT_COMMIT", "abc123")
    arguments = ("top_k", "--shape", "2,64,3", "--no-rivals", "--json", "--plot", tmp_path / "chart.PNG")
    (file := tmp_path / "run.json").write_text(out := run("bench", *arguments)[1])
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")
    assert "commit abc123" in run("bench", "--from", file, "--markdown")[1]
    assert json.loads(out)["results"][0]["case"] in run("bench", "--from", file)[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_run_becomes_a_page_and_a_chart_with_its_losses(run, tmp_path, encoding):
    pytest.importorskip("matplotlib")
    document = json.loads(STORED.read_text())
    rates = {"name": "some-model", "unit": "tokens/s", "ours": 900.0, "rivals": {"slower": 300.0}}
    document["results"] += [
        {**document["results"][0], **rates, "case": "ahead"},
        {**document["results"][0], **rates, "case": "short", "target": 1000},
    ]
    (file := tmp_path / "résultats.json").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    code, page, _ = run("bench", "--from", file, "--markdown", "--plot", chart := tmp_path / "chart.svg")
    _, behind, *tables = page.split("### ")
    assert code == 0 and "torch 2.11" in page and "commit unknown" in page
    assert behind.count("| top_k |") == 3 and "1,000 MISSED" in behind and "ahead" not in behind
    assert "| ahead | tokens/s | 900 | 300 | 3.00× |" in tables[1]
    drawn = re.findall(r">([^<]+)</text>", chart.read_text("utf-8"))
    assert (drawn.count("Fusewright"), drawn.count("compiled"), drawn.count("900")) == (5, 3, 2)
    only = run("bench", "decode", "--from", file, "--from", STORED)[1]
    assert "some-model" in only and "top_k" not in only
    only = run("bench", "--from", file, "--case", "some-*: ahead", "--case", "nothing")[1]
    assert "ahead" in only and "short" not in only and "top_k" not in only
    assert "no stored results of nothing" in run("bench", "--from", file, "--case", "nothing")[2]
    assert "needs --from" in run("bench", "--case", "*")[2]


def test_a_page_tells_two_runs_on_one_gpu_apart(run, tmp_path):
    document = json.loads(STORED.read_text())
    document["machine"]["commit"] = "abc123"
    (file := tmp_path / "run.json").write_text(json.dumps(document))
    [alone], both = (
        re.findall(r"^## (.+)", run("bench", "--from", STORED, *more, "--markdown")[1], re.M)
        for more in ((), ("--from", file))
    )
    assert both == [f"{alone}; commit unknown", f"{alone}; commit abc123"]


def test_a_page_shows_the_sweeps_misses_and_each_ops_worst(run, tmp_path):
    document = json.loads(STORED.read_text())
    row = {**document["results"][0], "name": "sweep", "rivals": {"eager": 20.0}, "target": 30.0}
    times = {"rope 1": 5, "rope 2": 25, "ffn 1": 31, "ffn 2": 40, "ffn 3": 29}
    document["results"] = [{**row, "case": case, "ours": ours} for case, ours in times.items()]
    (file := tmp_path / "run.json").write_text(json.dumps(document))
    _, missed, worst = run("bench", "--from", file, "--markdown")[1].split("### ")
    assert [case for case in times if case in missed] == ["ffn 1", "ffn 2"]
    assert [case for case in times if case in worst] == ["rope 2", "ffn 2"]
    assert "Of 5 timings, 4 are behind eager PyTorch, and 2 miss" in worst


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"unit"', '"units"', "it lacks 'unit'"),
        ('"eager": ', '"eager": "soon", "late": ', "unsupported operand"),
        ('"unit": ', '"unit": null, "was": ', "must be text"),
        ("{", "", "Extra data"),
    ],
)
def test_a_damaged_run_is_refused_with_the_cause(run, tmp_path, old, new, cause):
    (file := tmp_path / "run.json").write_text(STORED.read_text().replace(old, new, 1))
    code, out, err = run("bench", "--from", file)
    assert (code, out) == (1, "") and f"{file} is not what" in err and cause in err


def test_plot_asks_for_matplotlib_before_it_measures(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, out, err = run("bench", "--plot")
    assert (code, out) == (1, "") and "pip install matplotlib" in err


def test_vllm_gets_the_same_calls_in_a_process_of_its_own(tmp_path, monkeypatch):
    from fusewright.bench import vllm_baseline
    from fusewright.bench.calls import Call

    (executor := tmp_path / "vllm" / "v1" / "executor").mkdir(parents=True)
    (executor / "uniproc_executor.py").touch()
    (tmp_path / "vllm" / "__init__.py").write_text(FAKE_VLLM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    model = shapes.random_model(shapes.TINY["tiny-qwen3.5"], torch.float32, "cpu")
    calls = [Call([[1, 2], [3]], [4, 5]), Call([[1]], [2], logprobs=5)]
    timings = vllm_baseline.time_cases(sys.executable, "tiny", model, {"case": calls})
    assert timings.note == "vLLM fake" and timings.rivals("case")["vLLM"] > 0
    with pytest.raises(ValueError, match="another number of tokens"):
        vllm_baseline.time_cases(
            sys.executable, "tiny", model, {"case": [calls[0]._replace(new_tokens=[4, 99])]}
        )
    model.save_pretrained(folder := tmp_path / "real")
    cases = {"case": [Call([[1, 2], [3]], [4, 99], end_tokens=[0])]}
    rates = vllm_baseline.time_answers(sys.executable, str(folder), model.dtype, cases, {"method": "ngram"})
    assert rates.version == "fake" and rates.rates["case"] > 0


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("family", "width", "tied"), [("qwen2", 256, True), ("llama", 192, False)])
def test_llama_cpp_runs_the_random_files_but_not_on_a_device_that_it_lacks(tmp_path, family, width, tied):
    from fusewright.bench import decode, gguf_files, llama_cpp_baseline

    settings = shapes.shape(family, width, 256, 2, width // 64, 1, 300, tie_word_embeddings=tied)
    gguf_files.write_random(file := tmp_path / "model.gguf", settings, "Q4_K_M")
    program = find_tool("llama-tokenize").with_name(llama_cpp_baseline.PROGRAM)
    arguments = str(program), file, decode.Case("", prompt=8, new=3, rows=2)
    timing = llama_cpp_baseline.time_case(*arguments, "none")
    assert timing.rate > 0 and timing.version
    with pytest.raises(ValueError, match="CUDA99"):
        llama_cpp_baseline.time_case(*arguments, "CUDA99")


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
