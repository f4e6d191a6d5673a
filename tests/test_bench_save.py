"""`fusewright bench --save`: the benchmark in parts."""

import pytest
import torch
from support import ROOT

from fusewright.bench import catalog, processes, stored, timing, vllm_baseline
from fusewright.bench.results import Job, Mismatch, Result

PARTS = ("a:1", "a:2", "b")


class Script:
    """Parts that run in this process and give what `outcomes` says. Their values count the parts so far."""

    def __init__(self):
        self.ran, self.outcomes = [], {}

    def jobs(self, part, device, options):
        def run():
            self.ran.append(part)
            if isinstance(outcome := self.outcomes.get(part, {"eager": 9.0}), BaseException):
                raise outcome
            return [Result("rope", part, "µs", len(self.ran), outcome)]

        return [Job(part, run)]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(catalog, "parts", lambda *_: PARTS)
    monkeypatch.setattr(catalog, "WEBGPU_PARTS", ())
    monkeypatch.setattr(catalog, "part_jobs", (script := Script()).jobs)
    monkeypatch.setattr(processes, "call", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(timing, "roofline", lambda *_: timing.Roofline(1e9, 1e12))
    monkeypatch.setenv("FUSEWRIGHT_COMMIT", "one")
    return script


@pytest.fixture
def file(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def save(run, file):
    return lambda *arguments: run("bench", *arguments, "--device", "cpu", "--save", file)


def values(file):
    return {run.part: run.results[0].ours for run in stored.read(file)}


def test_an_interrupted_run_resumes_and_a_new_commit_starts_again(script, save, file, monkeypatch):
    script.outcomes = {"a:2": KeyboardInterrupt()}
    with pytest.raises(SystemExit):
        save("--all")
    assert values(file) == {"a:1": 1}
    script.outcomes = {}
    code, _, err = save("--all")
    assert code == 0 and "a:1, is already stored" in err and values(file) == {"a:1": 1, "a:2": 3, "b": 4}
    monkeypatch.setenv("FUSEWRIGHT_COMMIT", "two")
    assert save("a")[0] == 0 and values(file) == {"a:1": 5, "a:2": 6, "b": 4}


def test_renewing_a_part_rewrites_only_its_lines(script, save, file):
    save("--all")
    before = file.read_text("utf-8").splitlines()
    save("a:2", "--force")
    after = file.read_text("utf-8").splitlines()
    assert [i for i, (old, new) in enumerate(zip(before, after, strict=True)) if old != new] == [3]


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (Mismatch("off by 3"), "a case is wrong"),
        (ValueError("no PEFT"), "a case is wrong or could not run"),
        ({}, "eager did not run"),
    ],
)
def test_a_part_that_fails_keeps_its_rows_and_is_named_at_the_end(script, save, file, outcome, cause):
    save("--all")
    script.outcomes = {"a:2": outcome}
    code, _, err = save("--all", "--force")
    assert (
        code == 1 and f"1 of 3 parts failed, and keep their old results: a:2 ({cause}" in err.splitlines()[-1]
    )
    assert values(file) == {"a:1": 4, "a:2": 2, "b": 6}
    aside = file.with_name("results.failed.jsonl")
    assert values(aside) == {"a:2": 5} if outcome == {} else not aside.exists()


def test_a_crash_keeps_the_cases_before_it_out_of_the_file_but_not_lost(script, save, file, monkeypatch):
    script.outcomes = {"late": RuntimeError("a bug")}
    monkeypatch.setattr(catalog, "part_jobs", lambda *given: script.jobs(*given) + script.jobs("late", 0, 0))
    code, _, err = save("b")
    assert code == 1 and "Traceback" in err and "RuntimeError: a bug" in err and not file.exists()
    assert values(file.with_name("results.failed.jsonl")) == {"b": 1}


def test_a_part_is_not_even_run_without_the_rival_that_its_rows_have(script, save, file):
    script.outcomes = {"b": {"vLLM": 2.0}}
    save("b")
    code, _, err = save("b", "--force")
    assert code == 1 and "have vLLM, which is not installed" in err and script.ran == ["b"]


def test_a_file_of_other_hardware_or_of_format_1_is_left_alone(script, save, file):
    for source, cause in [
        ("docs/results/h100.jsonl", "has results of NVIDIA"),
        ("tests/data/bench-format-1.json", "format 1"),
    ]:
        file.write_bytes(content := (ROOT / source).read_bytes())
        code, _, err = save("b")
        assert code == 1 and cause in err and file.read_bytes() == content
    assert values(file.with_name("results.failed.jsonl")) == {"b": 1}


def test_a_process_that_dies_fails_its_part():
    with pytest.raises(ChildProcessError, match="status 3"):
        processes.call(exec, "raise SystemExit(3)")


def test_the_parts_cover_every_job_and_every_published_run(monkeypatch):
    monkeypatch.setattr(vllm_baseline, "is_installed", lambda device: True)
    setting = torch.device("cuda", 0), catalog.Options()
    parts = catalog.parts(*setting)
    groups = {part.partition(":")[0] for part in parts}
    in_parts = [job.label for name in groups for job in catalog._in_parts(name, *setting)]
    assert sorted(in_parts) == sorted(job.label for job in catalog.jobs(catalog.names(), *setting))
    assert {run.part for run in stored.read(ROOT / "docs/results/h100.jsonl")} <= {
        *parts,
        *catalog.WEBGPU_PARTS,
    }


@pytest.mark.slow
def test_a_real_part_runs_in_a_process_of_its_own(save, file):
    code, _, err = save("sweep:fourier")
    [run] = stored.read(file)
    assert code == 0 and [r.counts["timings"] > 1 for r in run.results] == [True, True], err
