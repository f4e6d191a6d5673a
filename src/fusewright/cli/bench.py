"""`bench`."""

import argparse
import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from fusewright.bench import chart, machine, page, results, stored, timing
from fusewright.bench.ops import time_op
from fusewright.bench.results import Job, Mismatch
from fusewright.bench.webgpu import speed
from fusewright.bench.webgpu.cases import methods
from fusewright.cli.errors import report
from fusewright.cli.selection import DTYPES, add_selection, chosen_device, chosen_names, run_jobs, with_shapes
from fusewright.ops import specs
from fusewright.runtime.spec import Workload
from fusewright.webgpu import ComputeEngine


def _scenario(name: str, *setting: Any) -> list[Job]:
    """Its module is imported only now, as some bring in transformers or the compiler."""
    return importlib.import_module(f"fusewright.bench.{name}").jobs(*setting)


# What `bench` times beyond single ops and the generator.
SCENARIOS = ("attention", "hyper_connections", "pinn", "quantized", "sweep", "training")


def add_commands(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time the kernels and the generator beside their rivals")
    bench.set_defaults(run=_bench)
    add_selection(bench, _known())
    form = bench.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON in place of the table")
    form.add_argument("--markdown", action="store_true", help="print a Markdown page in place of the table")
    meaning = "also draw a chart, as .png, .svg or .pdf; bench.png by default"
    bench.add_argument("--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help=meaning)
    meaning = "show what --json once printed, and measure nothing; may be repeated"
    bench.add_argument("--from", dest="stored", type=Path, action="append", metavar="FILE", help=meaning)
    meaning = "with --from, show only results whose `name: case` fits, with * for any text; may be repeated"
    bench.add_argument("--case", dest="cases", action="append", metavar="PATTERN", help=meaning)
    bench.add_argument("--no-rivals", dest="rivals", action="store_false", help="time only our own code")


def _known() -> list[str]:
    return list(dict.fromkeys(["decode", *specs(), *SCENARIOS]))


def _known_on_webgpu() -> list[str]:
    return ["decode", "dispatch", "quantized", *methods()]


def _bench(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        chart.check_destination(arguments.plot)
    if arguments.stored:
        _show(_stored_runs(arguments), arguments)
        return 0
    if arguments.cases:
        raise ValueError("--case chooses among stored results, so it needs --from")
    return _measure(arguments)


def _stored_runs(arguments: argparse.Namespace) -> list[stored.Run]:
    """With only the results that are named. Those of `decode` go by their model's name."""
    if arguments.json or arguments.shape or arguments.dtype:
        raise ValueError("--from measures nothing, so it takes no --json, --shape or --dtype")
    known = list(dict.fromkeys([*_known(), *_known_on_webgpu()]))
    names, runs = chosen_names(arguments, known), []
    for run in map(stored.read, arguments.stored):
        named = [r for r in run.results if (r.name if r.name in known else "decode") in names]
        if kept := [
            r for r in named if any(fnmatchcase(f"{r.name}: {r.case}", p) for p in arguments.cases or ["*"])
        ]:
            runs.append(replace(run, results=kept))
    if not runs:
        raise ValueError(
            f"there are no stored results of {', '.join(arguments.cases or arguments.names) or 'anything'}"
        )
    return runs


def _measure(arguments: argparse.Namespace) -> int:
    webgpu_names = _known_on_webgpu()
    device = chosen_device("bench", arguments, webgpu_names)
    if isinstance(device, ComputeEngine):
        dtype, index = arguments.dtype or "float32, models in bfloat16", -1
        jobs = _webgpu_jobs(arguments, chosen_names(arguments, webgpu_names), device)
    else:
        dtype, index = ("bfloat16", device.index) if device.type == "cuda" else ("float32", -1)
        dtype = arguments.dtype or dtype
        jobs = _jobs(arguments, chosen_names(arguments, _known()), DTYPES[dtype], device, arguments.rivals)
    measured: list[results.Result] = []
    failed: list[str] = []
    jobs = [Job(job.label, partial(_attempt, job, failed)) for job in jobs]
    with torch.cuda.device(index):
        try:
            for result in run_jobs(jobs, announce=True):
                measured.append(result)
        finally:  # what has been measured outlives an interruption
            if measured:
                _show([stored.Run(_facts(device, dtype), measured)], arguments)
    return int(bool(failed))


def _attempt(job: Job, failed: list[str]) -> Iterator[results.Result]:
    """A job that is wrong or does not fit is reported, and the others still run."""
    try:
        yield from job.run()
    except (Mismatch, MemoryError, torch.OutOfMemoryError) as error:
        report(f"{job.label} is left out: {error}")
        failed.append(job.label)


def _jobs(arguments: argparse.Namespace, names: list[str], *setting: Any) -> list[Job]:
    jobs = []
    if "decode" in names:
        from fusewright.bench import decode, shapes

        jobs += decode.jobs(shapes.parse_shape(arguments.shape) if arguments.shape else None, *setting)
    for _, spec, own in with_shapes(specs(), names, arguments.shape):
        for work in spec.workloads if own is None else [Workload(own)]:
            jobs.append(Job(spec.label(work.shape), partial(time_op, spec, work, *setting)))
    for name in names:
        if name in SCENARIOS and arguments.shape is None:
            jobs += _scenario(name, *setting)
        elif name in SCENARIOS and name not in specs():
            raise ValueError(f"{name} has no --shape; the ops that it is made of do")
    return jobs


def _webgpu_jobs(arguments: argparse.Namespace, names: list[str], engine: ComputeEngine) -> list[Job]:
    own = next((shape for _, _, shape in with_shapes(methods(), names, arguments.shape)), None)
    for name in arguments.names:
        if own is None and name in methods() and name not in speed.WORKLOADS:
            raise ValueError(
                f"{name} has no size of its own on webgpu; give --shape {','.join(methods()[name].dims)}"
            )
    jobs = speed.jobs(engine, names, own, DTYPES[arguments.dtype or "float32"])
    if "decode" in names:
        from fusewright.bench import shapes
        from fusewright.bench.webgpu import decode

        shape = shapes.parse_shape(arguments.shape) if arguments.shape else None
        jobs += decode.jobs(engine, shape, DTYPES[arguments.dtype or "bfloat16"])
    if "quantized" in names:
        jobs += _scenario("quantized", DTYPES[arguments.dtype or "bfloat16"], engine, False)
    return jobs


def _facts(device: Any, dtype: str) -> dict[str, Any]:
    if isinstance(device, ComputeEngine):
        ceilings = {"bandwidth": speed.bandwidth(device)}
    else:
        ceilings = vars(timing.ceiling(device, DTYPES[dtype]))
    return {**machine.describe(device), "commit": machine.commit(), "dtype": dtype, **ceilings}


def _show(runs: Sequence[stored.Run], arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps(results.document(runs[0].machine, runs[0].results), indent=1))
    elif arguments.markdown:
        print(page.markdown(runs))
    else:
        for run in runs:
            print(f"{run.title}\n{run.ceilings}")
            Console(width=None if sys.stdout.isatty() else 200, markup=False).print(
                results.table(run.results)
            )
    if arguments.plot:
        chart.draw(runs, arguments.plot)
        report(f"the chart is in {arguments.plot}", "note")
