"""`bench`."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console

from fusewright.bench import machine, results, timing
from fusewright.bench.ops import time_op
from fusewright.bench.results import Job
from fusewright.bench.webgpu import speed
from fusewright.bench.webgpu.cases import methods
from fusewright.cli.selection import DTYPES, add_selection, chosen_device, chosen_names, run_jobs, with_shapes
from fusewright.ops import specs
from fusewright.runtime.spec import Workload
from fusewright.webgpu import ComputeEngine


def _scenario(name: str, *setting: Any) -> list[Job]:
    """Its module is imported only now, as some bring in transformers or the compiler."""
    return importlib.import_module(f"fusewright.bench.{name}").jobs(*setting)


# What `bench` times beyond single ops and the generator.
SCENARIOS = ("attention", "hyper_connections", "pinn", "quantized", "training")


def add_commands(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time the kernels and the generator beside their rivals")
    bench.set_defaults(run=_bench)
    add_selection(bench, _known())
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    bench.add_argument("--no-rivals", dest="rivals", action="store_false", help="time only our own code")


def _known() -> list[str]:
    return list(dict.fromkeys(["decode", *specs(), *SCENARIOS]))


def _bench(arguments: argparse.Namespace) -> int:
    webgpu_names = ["decode", "dispatch", "quantized", *methods()]
    device = chosen_device("bench", arguments, webgpu_names)
    if isinstance(device, ComputeEngine):
        dtype, index = arguments.dtype or "float32", -1
        jobs = _webgpu_jobs(arguments, chosen_names(arguments, webgpu_names), device)
    else:
        dtype, index = ("bfloat16", device.index) if device.type == "cuda" else ("float32", -1)
        dtype = arguments.dtype or dtype
        jobs = _jobs(arguments, chosen_names(arguments, _known()), DTYPES[dtype], device, arguments.rivals)
    measured: list[results.Result] = []
    with torch.cuda.device(index):
        try:
            for result in run_jobs(jobs, announce=True):
                measured.append(result)
        finally:  # what has been measured outlives an interruption
            if measured:
                _print_results(measured, device, dtype, arguments.json)
    return 0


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


def _print_results(measured: Sequence[results.Result], device: Any, dtype: str, as_json: bool) -> None:
    facts = machine.describe(device)
    on_webgpu = isinstance(device, ComputeEngine)
    ceilings = (
        {"bandwidth": speed.bandwidth(device)} if on_webgpu else vars(timing.ceiling(device, DTYPES[dtype]))
    )
    if as_json:
        print(json.dumps(results.document({**facts, "dtype": dtype, **ceilings}, measured), indent=1))
        return
    print(f"{facts['devices'][facts['device']]}; {dtype}")
    matmul = "" if on_webgpu else f", matmul {ceilings['flops'] / 1e12:,.2f} TFLOP/s"
    print(f"Ceilings: copy {ceilings['bandwidth'] / 1e9:,.0f} GB/s{matmul}")
    Console(width=None if sys.stdout.isatty() else 200).print(results.table(measured))
