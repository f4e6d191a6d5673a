"""The `bench` command."""

import argparse
import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from rich.console import Console

from fusewright.bench import chart, machine, page, results, stored, timing
from fusewright.bench.ops import time_op
from fusewright.bench.results import Job, Mismatch
from fusewright.bench.webgpu import speed
from fusewright.bench.webgpu.cases import methods
from fusewright.cli.errors import report
from fusewright.cli.selection import (
    DTYPES,
    run_jobs,
    select_device,
    select_names,
    select_specs,
)
from fusewright.ops import specs
from fusewright.runtime.spec import Workload
from fusewright.webgpu import ComputeEngine


def _scenario_jobs(name: str, dtype: torch.dtype, device: Any, baselines: bool) -> list[Job]:
    """Imports lazily, because some scenarios import transformers or the compiler."""
    return importlib.import_module(f"fusewright.bench.{name}").jobs(dtype, device, baselines)


# What `bench` times beyond single ops and the generator.
SCENARIOS = (
    "attention",
    "batching",
    "capture",
    "hyper_connections",
    "models",
    "pinn",
    "quantized",
    "sweep",
    "training",
    "verification",
)
NAMED_ONLY = ("lora", "experts", "serve", "speculation")  # they need PEFT, a whole 80 GB GPU, or a download


def _known_names() -> list[str]:
    return list(dict.fromkeys(["decode", *specs(), *SCENARIOS, *NAMED_ONLY]))


def _known_webgpu_names() -> list[str]:
    return ["decode", "dispatch", "quantized", *methods()]


def bench(args: argparse.Namespace) -> int:
    if args.plot:
        chart.check_destination(args.plot)
    if args.stored:
        _show(_stored_runs(args), args)
        return 0
    if args.cases:
        raise ValueError("--case chooses among stored results, so it needs --from")
    if (args.model or args.draft) and "speculation" not in args.names:
        raise ValueError("--model and --draft are for `bench speculation`; for other sizes, see --shape")
    return _measure(args)


def _stored_runs(args: argparse.Namespace) -> list[stored.Run]:
    """The `--from` runs, filtered by NAME and `--case`. `decode` results are named after their model."""
    if args.json or args.shape or args.dtype:
        raise ValueError("--from measures nothing, so it takes no --json, --shape or --dtype")
    known = list(dict.fromkeys([*_known_names(), *_known_webgpu_names()]))
    names, runs = select_names(args, known), []
    for run in map(stored.read, args.stored):
        named = [r for r in run.results if (r.name if r.name in known else "decode") in names]
        if kept := [
            r for r in named if any(fnmatchcase(f"{r.name}: {r.case}", p) for p in args.cases or ["*"])
        ]:
            runs.append(replace(run, results=kept))
    if not runs:
        raise ValueError(
            f"there are no stored results of {', '.join(args.cases or args.names) or 'anything'}"
        )
    return runs


def _measure(args: argparse.Namespace) -> int:
    webgpu_names = _known_webgpu_names()
    device = select_device("bench", args, webgpu_names)
    if isinstance(device, ComputeEngine):
        dtype, index = args.dtype or "float32, models in bfloat16", -1
        jobs = _webgpu_jobs(args, select_names(args, webgpu_names), device)
    else:
        dtype, index = ("bfloat16", device.index) if device.type == "cuda" else ("float32", -1)
        dtype = args.dtype or dtype
        jobs = _jobs(args, select_names(args, _known_names()), DTYPES[dtype], device, args.baselines)
    measured: list[results.Result] = []
    failed: list[str] = []
    jobs = [Job(job.label, partial(_run_or_report, job, failed)) for job in jobs]
    with torch.cuda.device(index):
        try:
            for result in run_jobs(jobs, announce=True):
                measured.append(result)
        finally:  # keep partial results after an interruption
            if measured:
                _show([stored.Run(_machine_info(device, dtype), measured)], args)
    return int(bool(failed))


def _run_or_report(job: Job, failed: list[str]) -> Iterator[results.Result]:
    """A job that mismatches or runs out of memory is reported, and the others still run."""
    try:
        yield from job.run()
    except (Mismatch, MemoryError, torch.OutOfMemoryError) as error:
        report(f"{job.label} is left out: {error}")
        failed.append(job.label)


def _jobs(
    args: argparse.Namespace, names: list[str], dtype: torch.dtype, device: torch.device, baselines: bool
) -> list[Job]:
    jobs = []
    if "decode" in names:
        from fusewright.bench import decode, shapes

        shape = shapes.parse_shape(args.shape) if args.shape else None
        jobs += decode.jobs(shape, dtype, device, baselines)
    for selected in select_specs(specs(), names, args.shape):
        spec, user_shape = selected.spec, selected.user_shape
        for workload in spec.workloads if user_shape is None else [Workload(user_shape)]:
            jobs.append(
                Job(spec.label(workload.shape), partial(time_op, spec, workload, dtype, device, baselines))
            )
    if args.shape is not None and names[0] in NAMED_ONLY:
        raise ValueError(f"{names[0]} has no --shape")
    for name in ("lora", "experts"):
        if name in args.names:
            jobs += _scenario_jobs(name, dtype, device, baselines)
    if "serve" in args.names:
        from fusewright.bench import serve

        jobs += serve.jobs(dtype, device, args.tokenizer)
    if "speculation" in args.names:
        from fusewright.bench import speculation

        jobs += speculation.jobs(dtype, device, baselines, args.model, args.draft)
    for name in names:
        if name in SCENARIOS and args.shape is None:
            jobs += _scenario_jobs(name, dtype, device, baselines)
        elif name in SCENARIOS and name not in specs():
            raise ValueError(f"{name} has no --shape; the ops that it is made of do")
    return jobs


def _webgpu_jobs(args: argparse.Namespace, names: list[str], engine: ComputeEngine) -> list[Job]:
    user_shape = next((selected.user_shape for selected in select_specs(methods(), names, args.shape)), None)
    for name in args.names:
        if user_shape is None and name in methods() and name not in speed.WORKLOADS:
            raise ValueError(
                f"{name} has no size of its own on webgpu; give --shape {','.join(methods()[name].dims)}"
            )
    jobs = speed.jobs(engine, names, user_shape, DTYPES[args.dtype or "float32"])
    if "decode" in names:
        from fusewright.bench import shapes
        from fusewright.bench.webgpu import decode

        shape = shapes.parse_shape(args.shape) if args.shape else None
        jobs += decode.jobs(engine, shape, DTYPES[args.dtype or "bfloat16"])
    if "quantized" in names:
        jobs += _scenario_jobs("quantized", DTYPES[args.dtype or "bfloat16"], engine, False)
    return jobs


def _machine_info(device: Any, dtype: str) -> dict[str, Any]:
    if isinstance(device, ComputeEngine):
        ceilings = {"bandwidth": speed.bandwidth(device)}
    else:
        ceilings = vars(timing.roofline(device, DTYPES[dtype]))
    return {**machine.describe(device), "commit": machine.commit(), "dtype": dtype, **ceilings}


def _show(runs: Sequence[stored.Run], args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps(results.document(runs[0].machine, runs[0].results), indent=1))
    elif args.markdown:
        print(page.markdown(runs))
    else:
        for run in runs:
            print(f"{run.title}\n{run.ceilings}")
            Console(width=None if sys.stdout.isatty() else 200, markup=False).print(
                results.table(run.results)
            )
    if args.plot:
        chart.draw(runs, args.plot)
        report(f"the chart is in {args.plot}", "note")
