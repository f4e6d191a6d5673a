"""`bench --save`: the benchmark in parts, each in a fresh process, kept in one file as they end."""

import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import fusewright
from fusewright.bench import catalog, machine, processes, stored, sweep
from fusewright.bench.report import terminal
from fusewright.bench.results import Job
from fusewright.bench.stored import Run
from fusewright.cli.bench_session import Session, holds_context
from fusewright.cli.errors import USER_ERRORS, report
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU, find_device
from fusewright.webgpu import ComputeEngine


class PartFailed(Exception):
    """Its old results stay, and the other parts still run."""


def save(path: Path, names: Sequence[str], device_name: str, options: catalog.Options, force: bool) -> int:
    """With no names, every part. This process never uses the GPU."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--save: there is no folder {path.parent}")
    device = None if device_name == WEBGPU else find_device(Checks("bench"), device_name)
    known = [*(catalog.parts(device, options) if device else ()), *catalog.WEBGPU_PARTS]
    parts, failures = _select(names, known), {}
    for number, part in enumerate(parts, 1):
        title, start = f"part {number} of {len(parts)}, {part}", time.monotonic()
        old = [run for run in _read(path) if run.part == part]
        if old and not force and all(map(_is_current, old)):
            report(f"{title}, is already stored for commit {old[0].commit}", "note")
            continue
        report(title, "note")
        try:
            run = _renew(path, part, None if part in catalog.WEBGPU_PARTS else device, options)
        except (PartFailed, ChildProcessError) as error:
            failures[part] = error
            report(f"{part} is not saved: {error}")
            continue
        rivals, seconds = ", ".join(sorted(run.rivals)) or "none", time.monotonic() - start
        report(f"{part} is saved after {seconds:.0f} s; its rivals: {rivals}", "note")
    if failures:
        causes = ", ".join(f"{part} ({error})" for part, error in failures.items())
        report(f"{len(failures)} of {len(parts)} parts failed, and keep their old results: {causes}")
    return int(bool(failures))


def _select(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """`models` stands for every part `models:...`."""
    chosen = []
    for name in names:
        if not (found := [part for part in known if name in (part, part.partition(":")[0])]):
            raise ValueError(f"no part is named {name!r}; choose from {', '.join(known)}")
        chosen += found
    return list(dict.fromkeys(chosen or known))


def _read(path: Path) -> list[Run]:
    runs = stored.read(path) if path.exists() and path.stat().st_size else []
    if not all(run.part for run in runs):
        raise ValueError(f"--save: {path} has format 1, which has no parts; name a new file")
    return runs


def _is_current(run: Run) -> bool:
    is_same_version = run.versions.get("fusewright") == fusewright.__version__
    return is_same_version and run.machine.get("commit") == machine.commit()


def _renew(path: Path, part: str, device: torch.device | None, options: catalog.Options) -> Run:
    """No `device` means WebGPU. What is measured but can't replace the old results goes in a second file."""
    old = [run for run in _read(path) if run.part == part]
    if device and (absent := {name for run in old for name in run.rivals} & _absent_rivals(device)):
        raise PartFailed(f"its stored results have {', '.join(sorted(absent))}, which is not installed")
    run, has_failed = processes.call(measure_part, part, device, options)
    if run is None:
        raise PartFailed("it could not run")
    if holds_context(device):
        report("this process held a CUDA context while the part ran, which can flatter decoding", "warning")
        run.machine["second_context"] = True
    try:
        _check_hardware(path, run)
        if has_failed:
            raise PartFailed("a case is wrong or could not run")
        if lost := _lost_rivals(old, run):
            raise PartFailed(f"{', '.join(sorted(lost))} did not run, and its stored results would be lost")
    except (PartFailed, ValueError):
        if run.results:
            _store(aside := path.with_suffix(f".failed{path.suffix}"), run)
            report(f"what {part} did measure is in {aside}", "note")
        raise
    _store(path, run)
    return run


def measure_part(part: str, device: torch.device | None, options: catalog.Options) -> tuple[Run | None, bool]:
    """The part's own process runs this. It returns what it measured, and whether any case failed."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report(message, "warning")
            target = device or ComputeEngine()
            session = Session(target, options.dtype_name(target))
            _measure(session, catalog.part_jobs(part, target, options))
            run = replace(session.run(), results=sweep.summarize(session.results), part=part)
    except USER_ERRORS as error:
        report(error)
        return None, True
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    terminal.show(run)
    return run, session.has_failed


def _measure(session: Session, jobs: list[Job]) -> None:
    """An error ends the part, but the cases before it are not lost."""
    try:
        session.measure(jobs)
    except Exception as error:
        session.has_failed = True
        report(error if isinstance(error, USER_ERRORS) else traceback.format_exc())


def _absent_rivals(device: torch.device) -> set[str]:
    from fusewright.bench import liger, llama_cpp_baseline, unsloth_baseline, vllm_baseline

    rivals = {
        "vLLM": vllm_baseline,
        "llama.cpp": llama_cpp_baseline,
        "liger": liger,
        "unsloth": unsloth_baseline,
    }
    return {name for name, module in rivals.items() if not module.is_installed(device)}


def _lost_rivals(old: Sequence[Run], new: Run) -> set[str]:
    """Those that a case had and now lacks, or that the whole part does."""
    before, after = _rivals_by_case(old), _rivals_by_case([new])
    lost = {name for run in old for name in run.rivals} - new.rivals
    return lost.union(*(before[case] - after[case] for case in before.keys() & after.keys()))


def _rivals_by_case(runs: Sequence[Run]) -> dict[tuple[str, str, str], set[str]]:
    found: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for result in (result for run in runs for result in run.results):
        found[result.name, result.case, result.unit] |= result.rivals.keys()
    return found


def _check_hardware(path: Path, new: Run) -> None:
    for run in _read(path):
        theirs, ours = (f"{each.hardware} in {each.machine['dtype']}" for each in (run, new))
        if run.on_webgpu == new.on_webgpu and theirs != ours:
            raise ValueError(
                f"--save: {path} has results of {theirs}, and these are of {ours}; name a new file"
            )


def _store(path: Path, new: Run) -> None:
    """In the place of the part's old lines."""
    runs = _read(path)
    place = next((i for i, run in enumerate(runs) if run.part == new.part), len(runs))
    stored.write(path, [*runs[:place], new, *(run for run in runs[place:] if run.part != new.part)])
