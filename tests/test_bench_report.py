"""`fusewright bench`: its files, its page and its chart."""

import json
import os
import re
import shutil
import sys
from dataclasses import replace

import pytest
from support import ROOT

from fusewright.bench import machine, stored, sweep
from fusewright.bench.report import labels, summary
from fusewright.bench.report.page import markdown
from fusewright.bench.report.verdict import verdict
from fusewright.bench.results import Result

STORED = ROOT / "tests" / "data" / "bench-format-1.json"  # by the first release, on a CPU
PUBLISHED = ROOT / "docs" / "results" / "h100.jsonl"


def test_a_run_records_its_commit_and_round_trips(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    assert not (ROOT / ".git").exists() or re.fullmatch(r"[0-9a-f]{12}(-dirty)?", machine.commit())
    monkeypatch.setenv("FUSEWRIGHT_COMMIT", "abc123")
    arguments = ("top_k", "--shape", "2,64,3", "--no-rivals", "--json", "--plot", tmp_path / "chart.PNG")
    (file := tmp_path / "run.json").write_text(out := run("bench", *arguments)[1])
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")
    assert "| abc123 |" in run("bench", "--from", file, "--markdown")[1]
    assert json.loads(out)["results"][0]["case"] in run("bench", "--from", file)[1]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_only_a_change_to_the_source_is_a_new_commit(tmp_path, monkeypatch):
    (source := tmp_path / "src" / "fusewright" / "__init__.py").parent.mkdir(parents=True)
    monkeypatch.setattr(machine.fusewright, "__file__", str(source))
    for name in ("FUSEWRIGHT_COMMIT", *(name for name in os.environ if name.startswith("GIT_"))):
        monkeypatch.delenv(name, raising=False)
    machine._git(tmp_path, "init")
    seen = []
    for number, file in enumerate([source, tmp_path / "results.jsonl", source]):
        file.write_text(str(number))
        machine._git(tmp_path, "add", ".")
        machine._git(tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a")
        seen.append(machine.commit())
    source.write_text("edited")
    assert seen[0] == seen[1] != seen[2] and machine.commit() == f"{seen[2]}-dirty"


def test_json_has_every_field_that_the_release_wrote_and_a_line_for_each_result():
    released, text = json.loads(STORED.read_text()), stored.document(*stored.read(STORED))
    assert json.loads(text) == released and len(text.splitlines()) == len(released["results"]) + 2


@pytest.mark.parametrize(
    ("name", "unit", "rivals", "rival", "shown"),
    [
        ("batching", "tokens/s", {}, None, "no rival"),
        ("some-model", "tokens/s", {"eager": 1, "compiled": 5}, "compiled", "no strong rival"),
        ("some-model", "tokens/s", {"eager": 20}, "eager", "0.50× LOSS"),
        ("speculation", "tokens/s", {"plain": 9, "vLLM": 4, "vLLM n-gram": 5}, "vLLM n-gram", "2.00×"),
        ("speculation", "tokens/s", {"plain": 11, "vLLM": 4}, "plain", "0.91× LOSS"),
        ("quantized", "tokens/s", {"unquantised": 5}, "unquantised", "no strong rival"),
        ("models", "ms", {"vLLM": 9.999}, "vLLM", "0.999× LOSS"),
        ("quantized_linear", "µs", {"compiled": 70}, "compiled", "no strong rival"),
        ("lora", "ms", {"compiled": 12}, "compiled", "no strong rival"),
        ("lora", "ms", {"compiled": 12, "unsloth": 13}, "compiled", "1.20×"),
        ("rope", "MiB", {"eager": 18, "liger": 0}, "liger", "0.00× LOSS"),
    ],
)
def test_a_win_counts_only_over_the_strong_rival_and_a_loss_always(name, unit, rivals, rival, shown):
    judged = verdict(Result(name, "case", unit, 10, rivals))
    assert (judged.rival, str(judged)) == (rival, shown)


def test_a_captured_lora_step_needs_unsloth_too():
    rivals = {"compiled captured": 12}
    shown = [str(verdict(Result("capture", case, "ms", 10, rivals))) for case in ("LoRA step", "step, PINN")]
    assert shown == ["no strong rival", "1.20×"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_run_becomes_a_page_and_a_chart_with_its_losses(run, tmp_path, encoding):
    pytest.importorskip("matplotlib")
    document = json.loads(STORED.read_text())
    rates = {"name": "some-model", "unit": "tokens/s", "ours": 900.0, "rivals": {"slower": 300.0}}
    document["results"] += [
        {**document["results"][0], **rates, "case": "ahead"},
        {**document["results"][0], **rates, "case": "short", "target": 1000, "met": False},
    ]
    (file := tmp_path / "résultats.json").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    code, page, _ = run("bench", "--from", file, "--markdown", "--plot", chart := tmp_path / "chart.svg")
    assert code == 0 and "torch 2.11" in page and "| unknown |" in page and "1,000" not in page
    assert "| top_k, rows 4,096, columns 64, k 8 | 4,914 / 1,785 PyTorch, **0.36× LOSS** |" in page
    assert "| some-model, ahead | tokens/s | 900 | 300 | no strong rival |" in page and "3 of the 3" in page
    drawn = " ".join(re.findall(r">([^<]+)</text>", chart.read_text("utf-8")))
    assert [drawn.count(text) for text in ("Fusewright", "torch.compile", "900 ", "LOSS")] == [5, 3, 2, 3]
    only = run("bench", "decode", "--from", file, "--from", STORED)[1]
    assert "some-model" in only and "top_k" not in only
    only = run("bench", "--from", file, "--case", "some-*: ahead", "--case", "nothing")[1]
    assert "ahead" in only and "short" not in only and "top_k" not in only
    assert "no stored results of nothing" in run("bench", "--from", file, "--case", "nothing")[2]
    assert "needs --from" in run("bench", "--case", "*")[2]


def test_a_page_tells_runs_apart_and_names_those_with_a_second_context(run, tmp_path):
    document = json.loads(STORED.read_text())
    document["machine"] |= {"commit": "abc123", "second_context": True}
    (file := tmp_path / "run.json").write_text(json.dumps(document))
    alone, both = (run("bench", "--from", STORED, *more, "--markdown")[1] for more in ((), ("--from", file)))
    assert "second CUDA context" not in alone and "Run 2 had a second CUDA context" in both
    assert "several commits" not in alone and "2 [runs](#runs) at several commits" in both
    assert re.findall(r"^\| top_k, rows 16, .* (\d) \|$", both, re.M) == ["1", "2"]
    assert re.findall(r"^\| (\d) \| x86_64; float32 \| (\w+)", both, re.M) == [
        ("1", "unknown"),
        ("2", "abc123"),
    ]


@pytest.mark.parametrize(
    ("seconds", "shown"), [([7.6e-6, None, 4.1e-6, 5e-6], "4.1 to 7.6"), ([4.11e-6, 4.12e-6], "4.1")]
)
def test_a_page_gives_the_range_of_the_hosts_that_a_run_had(seconds, shown):
    [old] = stored.read(STORED)
    parts = [replace(old, machine=old.machine | {"op_overhead": s}) if s else old for s in seconds]
    assert markdown(parts).endswith(f" | {shown} |") and "host overhead" not in markdown([old])


def test_the_summary_holds_speculation_against_vllms_best_setting_in_any_part():
    case, facts = "SmolLM2-1.7B-Instruct, code edits", stored.read(PUBLISHED)[0].machine
    results = [
        Result("speculation", case, "tokens/s", 12, {"plain": 7, "vLLM": 3, "vLLM n-gram": 4}),
        Result("speculation", f"{case}, beside ngram_gpu", "tokens/s", 12, {"plain": 7, "vLLM n-gram": 8}),
    ]
    [row] = summary.beside_engines(labels.rows([stored.Run(facts, results)]))
    assert verdict(row.result) == ("vLLM n-gram", 1.5)


def test_the_sweep_is_kept_as_each_ops_worst_with_its_counts():
    times = {"rope 1": 5, "rope 2": 19, "ffn 1": 31, "ffn 2": 40, "ffn 3": 9}
    kept = sweep.summarize([Result("sweep", case, "µs", ours, {"eager": 20}) for case, ours in times.items()])
    counts = {"rope 2": {"timings": 2, "behind": 0}, "ffn 2": {"timings": 3, "behind": 2}}
    assert {result.case: result.counts for result in kept} == counts and sweep.summarize(kept) == kept


def test_the_published_file_has_each_figure_once_and_is_rewritten_as_it_is(tmp_path):
    runs = stored.read(PUBLISHED)
    keys = [
        (run.on_webgpu, r.name, r.case, r.unit, r.note.startswith("auto"))
        for run in runs
        for r in run.results
    ]
    stored.write(copy := tmp_path / "copy.jsonl", runs)
    assert len(set(keys)) == len(keys) and copy.read_text("utf-8") == PUBLISHED.read_text("utf-8")


def test_the_published_file_fills_the_summary_and_has_no_bare_shape():
    rows = labels.rows(stored.read(PUBLISHED))
    found = {row.label for each in summary.headlines(rows).values() for row in each}
    names = {row.result.name for row in rows}
    for titles in summary.HEADLINES.values():
        assert {title for pattern, title in titles.items() if pattern.partition(":")[0] in names} <= found
    assert not [row.label for row in rows if re.search(r"\d×\d", row.label)]


@pytest.mark.parametrize(
    ("source", "old", "new", "cause"),
    [
        (STORED, '"format": 1', '"format": 3', "its format is 3"),
        (STORED, '"unit"', '"units"', "it lacks 'unit'"),
        (STORED, '"eager": ', '"eager": "soon", "late": ', "unsupported operand"),
        (STORED, '"unit": ', '"unit": null, "was": ', "must be text"),
        (STORED, '"bandwidth"', '"op_overhead": "low", "bandwidth"', "can't multiply"),
        (STORED, "}", "", "Expecting"),
        (PUBLISHED, '"unit": ', "", "line 2: Expecting"),
        (PUBLISHED, '"unit"', '"units"', "line 2: "),
        (PUBLISHED, '"part"', '"parts"', "it lacks 'part'"),
    ],
)
def test_a_damaged_run_is_refused_with_the_cause(run, tmp_path, source, old, new, cause):
    (file := tmp_path / "run.json").write_text(source.read_text("utf-8").replace(old, new, 1), "utf-8")
    code, out, err = run("bench", "--from", file)
    assert (code, out) == (1, "") and f"{file} is not what" in err and cause in err


def test_plot_asks_for_matplotlib_before_it_measures(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, out, err = run("bench", "--plot")
    assert (code, out) == (1, "") and "pip install matplotlib" in err
