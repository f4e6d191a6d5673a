"""`info`, `check` and `bench`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from fusewright.bench import hyper_connections, machine, pinn, results, timing, training
from fusewright.bench.check import check_decode, check_op
from fusewright.bench.ops import time_op
from fusewright.bench.results import Job
from fusewright.cli.errors import report
from fusewright.ops import specs
from fusewright.runtime.backend import backend, requested_backend, triton_obstacle
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import find_device
from fusewright.runtime.spec import Shape, Spec, Workload, parse_sizes

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# What `bench` times beyond single ops and the generator.
SCENARIOS = {"hyper_connections": hyper_connections.jobs, "pinn": pinn.jobs, "training": training.jobs}


def add_commands(commands: Any) -> None:
    info = commands.add_parser("info", help="versions, devices, and which path would run")
    check = commands.add_parser("check", help="compare every kernel with float64 on this machine")
    bench = commands.add_parser("bench", help="time the kernels and the generator beside their rivals")
    for parser, run in ((info, _info), (check, _check), (bench, _bench)):
        parser.set_defaults(run=run)
        parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    for parser, known in ((check, _known()), (bench, [*_known(), *SCENARIOS])):
        parser.set_defaults(known=known)
        parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}; all by default")
        parser.add_argument("--shape", help="your own sizes for one NAME, such as 1,1536,8960")
        parser.add_argument("--dtype", choices=DTYPES)
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    bench.add_argument("--no-rivals", dest="rivals", action="store_false", help="time only our own code")


def _info(arguments: argparse.Namespace) -> int:
    facts = machine.describe(find_device(Checks("info"), arguments.device))
    lines = {**facts["versions"], **facts["devices"], "backend": facts["backend"]}
    lines["path"] = f"{facts['path']} on {facts['device']}: {facts['reason']}"
    for name, value in lines.items():
        print(f"{name:<14}{value}")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    names, device = _names(arguments), find_device(Checks("check"), arguments.device)
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    obstacle = (
        "the reference backend was asked for"
        if requested_backend() == "reference"
        else triton_obstacle(device)
    )
    if obstacle and requested_backend() != "triton":
        report(f"no kernel is checked, only the reference path: {obstacle}", "note")
    path = "reference" if obstacle and requested_backend() != "triton" else "triton"
    interpreted = path == "triton" and device.type == "cpu"
    dtypes = [
        name for name in DTYPES if not (interpreted and name == "bfloat16")
    ]  # it rounds that one wrongly

    jobs = []
    for dtype in map(DTYPES.__getitem__, [arguments.dtype] if arguments.dtype else dtypes):
        for spec, own in _chosen_ops(names, arguments.shape):
            for shape in spec.cases if own is None else [own]:
                jobs.append(Job(spec.label(shape), partial(check_op, spec, shape, dtype, device)))
        if "decode" in names:
            from fusewright.bench.shapes import TINY, parse_shape

            for name, settings in [parse_shape(arguments.shape)] if arguments.shape else TINY.items():
                jobs.append(Job(f"decode {name}", partial(check_decode, name, settings, dtype, device)))

    with backend(path), torch.cuda.device(device.index if device.type == "cuda" else -1):
        verdicts = list(_run(jobs))
    for verdict in verdicts:
        word, dtype_name = (
            "ok" if verdict.comparison else "MISMATCH",
            str(verdict.dtype).removeprefix("torch."),
        )
        print(f"{word:<9}{verdict.label:<34}{dtype_name:<10}{verdict.comparison.worst}")
    failed = sum(not verdict.comparison for verdict in verdicts)
    where = "in Triton's interpreter" if interpreted else f"on the {path} path, {device}"
    print(f"{len(verdicts) - failed} of {len(verdicts)} checks match float64 {where}")
    return int(failed > 0)


def _bench(arguments: argparse.Namespace) -> int:
    names, device = _names(arguments), find_device(Checks("bench"), arguments.device)
    dtype_name = arguments.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    setting = (DTYPES[dtype_name], device, arguments.rivals)
    jobs = []
    if "decode" in names:
        from fusewright.bench import decode, shapes

        jobs += decode.jobs(shapes.parse_shape(arguments.shape) if arguments.shape else None, *setting)
    for spec, own in _chosen_ops(names, arguments.shape):
        for work in spec.workloads if own is None else [Workload(own)]:
            jobs.append(Job(spec.label(work.shape), partial(time_op, spec, work, *setting)))

    for name in names:
        if name in SCENARIOS:
            if arguments.shape is not None:
                raise ValueError(f"{name} has no --shape; the ops that it is made of do")
            jobs += SCENARIOS[name](*setting)

    measured: list[results.Result] = []
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        try:
            for result in _run(jobs, announce=True):
                measured.append(result)
        finally:  # what has been measured outlives an interruption
            if measured:
                _print_results(measured, device, dtype_name, arguments.json)
    return 0


def _print_results(
    measured: Sequence[results.Result], device: torch.device, dtype: str, as_json: bool
) -> None:
    facts, ceiling = machine.describe(device), timing.ceiling(device, DTYPES[dtype])
    if as_json:
        print(json.dumps(results.document({**facts, "dtype": dtype, **vars(ceiling)}, measured), indent=1))
        return
    print(f"{facts['devices'][str(device)]}; {dtype}")
    print(f"Ceilings: copy {ceiling.bandwidth / 1e9:,.0f} GB/s, matmul {ceiling.flops / 1e12:,.2f} TFLOP/s")
    Console(width=None if sys.stdout.isatty() else 200).print(results.table(measured))


def _known() -> list[str]:
    return ["decode", *specs()]


def _names(arguments: argparse.Namespace) -> list[str]:
    if unknown := [name for name in arguments.names if name not in arguments.known]:
        raise ValueError(f"nothing is named {unknown[0]!r}; choose from {', '.join(arguments.known)}")
    if arguments.shape is not None and len(arguments.names) != 1:
        raise ValueError("--shape needs exactly one NAME")
    return arguments.names or arguments.known


def _chosen_ops(names: list[str], text: str | None) -> list[tuple[Spec, Shape | None]]:
    """The named ops, each with the user's shape if there is one."""
    chosen = [spec for name, spec in specs().items() if name in names]
    return [(spec, None if text is None else parse_sizes(spec.name, text, spec.dims)) for spec in chosen]


def _run(jobs: list[Job], *, announce: bool = False) -> Iterator[Any]:
    """Run the jobs under a progress bar, letting go of each, and so of its tensors, when it is done.

    Where there is no terminal to draw on, `announce` gives each job a line in its place.
    """
    console = Console(stderr=True)
    # It redraws between jobs only: a drawing thread would disturb the timings.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=(total := len(jobs)))
        for done in range(total):
            job = jobs.pop(0)
            progress.update(bar, description=job.label, refresh=True)
            if announce and not console.is_terminal:
                print(f"[{done + 1}/{total}] {job.label}", file=sys.stderr, flush=True)
            yield from job.run()
            progress.advance(bar)
