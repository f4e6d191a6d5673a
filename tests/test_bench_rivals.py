"""The benchmark's other processes, and the rule that the GPU has one at a time. vLLM is a fake here."""

import json
import os
import re
import sys

import pytest
import torch
from gguf_models import find_tool
from models import byte_tokenizer
from support import GPU, ROOT

from fusewright.bench import (
    catalog,
    gguf_experts,
    gguf_files,
    llama_cpp_baseline,
    processes,
    serve,
    shapes,
    speculation,
    unsloth_baseline,
    vllm_baseline,
)
from fusewright.bench.calls import NO_RIVAL, Call, Case, Rival
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.cli import bench_session

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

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

# It answers in the form of vLLM's streams, and refuses a schema, as vLLM does without xgrammar.
FAKE_SERVER = """
import argparse, http.server, json, os

parser = argparse.ArgumentParser()
for flag in ("--model", "--host", "--port", "--served-model-name", "--dtype"):
    parser.add_argument(flag, required=True)
parser.add_argument("--enable-prompt-tokens-details", action="store_true", required=True)
args = parser.parse_args()
assert args.host == "127.0.0.1" and {"model.safetensors", "tokenizer.json"} <= set(os.listdir(args.model))

class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(200, {"/health": "", "/version": '{"version": "fake"}'}[self.path])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert body["model"] == args.served_model_name and body["ignore_eos"] and "temperature" in body
        count, details = body["max_tokens"], {"cached_tokens": 999}
        deltas = [{"role": "assistant", "content": ""}, *[{"content": "a"}] * count, {"content": None}]
        usage = {"prompt_tokens": 1000, "completion_tokens": count, "prompt_tokens_details": details}
        events = [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [], "usage": usage}]
        stream = "".join(f"data: {data}\\n\\n" for data in (*map(json.dumps, events), "[DONE]"))
        self.answer(*(400, "no xgrammar") if "response_format" in body else (200, stream))

http.server.ThreadingHTTPServer((args.host, int(args.port)), Handler).serve_forever()
"""


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    modules = {
        "__init__": FAKE_VLLM,
        "v1/executor/uniproc_executor": "",
        "entrypoints/openai/api_server": FAKE_SERVER,
    }
    for name, text in modules.items():
        (file := tmp_path / "vllm" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv(vllm_baseline.VARIABLE, sys.executable)


def test_every_other_process_has_ended_before_our_first_timing(monkeypatch):
    events = []

    def job(name, before):
        return Job(name, lambda *given: events.append((name, *given)) or [Result(name, "", "s", 1)], before)

    def wrong():
        raise Mismatch("wrong")

    session = bench_session.Session(CPU, "float32")
    session.measure([job("a", None), job("b", wrong), job("c", lambda: events.append("rival") or 7)])
    assert events == ["rival", ("a",), ("c", 7)] and session.has_failed and not session.had_second_context
    with pytest.raises(RuntimeError, match="second process on the GPU"):
        session.measure([Job("late", lambda: processes.run("late", [sys.executable, "-V"]))])
    monkeypatch.setattr(bench_session, "holds_context", lambda device: True)
    session.measure([job("d", int)])
    assert session.had_second_context


def test_only_one_module_starts_processes():
    sources = {file.name: file.read_text("utf-8") for file in (ROOT / "src/fusewright/bench").rglob("*.py")}
    pattern = r"subprocess|multiprocessing|ProcessPool|os\.(system|spawn|fork|exec)"
    starting = {name for name, text in sources.items() if re.search(pattern, text)}
    assert starting == {"processes.py", "machine.py"}  # the second runs git


@pytest.mark.skipif(GPU, reason="it relies on any use of CUDA raising")
def test_the_rivals_of_every_part_are_prepared_without_the_gpu(monkeypatch):
    asked = []
    for rival in (vllm_baseline, llama_cpp_baseline, unsloth_baseline):
        monkeypatch.setattr(rival, "is_installed", lambda device: True)
    monkeypatch.setattr(processes, "call", lambda *_, **__: asked.append("fresh") or {})
    monkeypatch.setattr(vllm_baseline, "_run", lambda *_: asked.append("vLLM") or ("", {}))
    monkeypatch.setattr(vllm_baseline, "time_answers", lambda *_: asked.append("vLLM"))
    monkeypatch.setattr(llama_cpp_baseline, "time_case", lambda *_: asked.append("llama.cpp") or 1)
    monkeypatch.setattr(llama_cpp_baseline, "version", str)
    monkeypatch.setattr(unsloth_baseline, "measure", lambda *_: asked.append("Unsloth"))
    monkeypatch.setattr(serve.ServeBench, "_time", lambda *_: asked.append("server") or ())
    for module in (gguf_files, gguf_experts):
        monkeypatch.setattr(module, "write_random", lambda *_, **__: None)
    found = {}
    for name in ("batching", "decode", "experts", "lora", "models", "quantized", "serve", "speculation"):
        for job in catalog._in_parts(name, CUDA, catalog.Options()):
            _ = job.before and job.before()
        found[name], asked[:] = set(asked), []
    assert found == {
        "batching": {"vLLM"},
        "decode": {"fresh"},
        "experts": {"vLLM", "llama.cpp"},
        "lora": {"fresh", "Unsloth"},
        "models": {"vLLM"},
        "quantized": {"llama.cpp"},
        "serve": {"fresh", "server"},
        "speculation": {"fresh", "vLLM"},
    }


@pytest.mark.gpu
def test_a_fresh_process_has_no_context_until_it_uses_the_gpu():
    torch.ones(1, device=CUDA)
    assert bench_session.holds_context(CUDA) and not processes.call(bench_session.holds_context, CUDA)


def test_a_background_process_reports_its_end_or_is_stopped_with_its_output_drained():
    with processes.background("it", [sys.executable, "-c", "exit('no driver')"], {}) as check_alive:
        with pytest.raises(ChildProcessError, match="it failed:\nno driver"):
            while True:
                check_alive()
    with processes.background("it", [sys.executable, "-c", "while True: print(1)"], {}) as check_alive:
        check_alive()
    with pytest.raises(ChildProcessError):
        check_alive()


def test_a_wrong_answer_comes_with_the_output_of_a_server_that_will_not_stop(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "STOP_SECONDS", 0.01)
    script = "trap '' TERM; echo no xgrammar; : > ready; exec sleep 600"
    with pytest.raises(ChildProcessError, match=r"it failed \(500\):\nno xgrammar"):
        with processes.background("it", ["sh", "-c", script], {}, cwd=tmp_path) as check_alive:
            while not (tmp_path / "ready").exists():
                check_alive()
            raise Mismatch("500")


def test_vllm_gets_the_same_calls_in_a_process_of_its_own(fake_vllm, tmp_path):
    model = shapes.random_model(shapes.TINY["tiny-qwen3.5"], torch.float32, "cpu")
    calls = [Call([[1, 2], [3]], [4, 5]), Call([[1]], [2], logprobs=5)]
    rival = vllm_baseline.time_cases(model, {"case": calls})
    assert rival.versions == {"vllm": "fake"} and rival.seconds["case"] > 0
    with pytest.warns(UserWarning, match="another number of tokens"):
        assert vllm_baseline.time_cases(model, {"case": [calls[0]._replace(new_tokens=[4, 99])]}) == NO_RIVAL
    model.save_pretrained(folder := tmp_path / "real")
    cases = {"case": [Call([[1, 2], [3]], [4, 99], end_tokens=[0])]}
    assert (
        vllm_baseline.time_answers(str(folder), model.dtype, cases, {"method": "ngram"}).seconds["case"] > 0
    )


def test_a_rivals_seconds_and_version_reach_the_run(run, monkeypatch):
    rival = Rival("vLLM", "0.1", {"batch of 64": 2.0, "first token, 4,096 cached tokens + 64 new": 0.5})
    monkeypatch.setattr(vllm_baseline, "timer", lambda *_: lambda: rival)
    document = json.loads(run("bench", "batching", "--device", "cpu", "--json")[1])
    assert [r["rivals"] for r in document["results"] if r["rivals"]] == [{"vLLM": 4 / 2.0}, {"vLLM": 500}]
    assert document["machine"]["versions"]["vllm"] == "0.1" and not document["machine"]["second_context"]


def test_speculation_takes_vllms_best_setting():
    slow, quick = speculation.VLLM_SETTINGS["ngram_gpu"]
    runs = [(s, Rival(seconds={"chat": seconds})) for s, seconds in [(None, 0.1), (quick, 0.25), (slow, 0.5)]]
    rates, note = speculation._vllm_rates([*runs, (slow, NO_RIVAL)], "chat")
    assert rates == {"vLLM": 10, "vLLM n-gram": 4} and note.endswith("with 3 drafts")


@pytest.mark.slow
def test_serve_times_both_servers_and_keeps_what_vllm_finished(fake_vllm, run, tmp_path, monkeypatch):
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(vllm_baseline, "is_installed", lambda device: True)
    status, output, errors = run("bench", "serve", "--device", "cpu", "--tokenizer", tmp_path, "--json")
    assert status == 0 and "after 6 cases: vLLM failed (the server answered 400: no xgrammar)" in errors, (
        errors
    )
    results, versions = json.loads(output)["results"], json.loads(output)["machine"]["versions"]
    assert [result["unit"] for result in results] == ["s", "s", "ms", "ms", *["tokens/s"] * 3]
    assert [list(result["rivals"]) for result in results] == [["vLLM"]] * 6 + [[]] and versions[
        "vllm"
    ] == "fake"
    assert all(min([result["ours"], *result["rivals"].values()]) > 0 for result in results)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("family", "width", "tied"), [("qwen2", 256, True), ("llama", 192, False)])
def test_llama_cpp_runs_the_random_files_but_not_on_a_device_that_it_lacks(tmp_path, family, width, tied):
    settings = shapes.shape(family, width, 256, 2, width // 64, 1, 300, tie_word_embeddings=tied)
    gguf_files.write_random(file := tmp_path / "model.gguf", settings, "Q4_K_M")
    program = find_tool("llama-tokenize").with_name(llama_cpp_baseline.PROGRAM)
    arguments = str(program), file, Case("", prompt=8, new=3, rows=2)
    assert llama_cpp_baseline.time_case(*arguments, "none") > 0
    assert llama_cpp_baseline.version(str(program)) != "unknown"
    with pytest.raises(ChildProcessError, match="CUDA99"):
        llama_cpp_baseline.time_case(*arguments, "CUDA99")
