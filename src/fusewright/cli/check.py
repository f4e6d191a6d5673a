"""`info` and `check`."""

import argparse
import os
import sys
from functools import partial
from typing import Any

import torch

from fusewright.bench import machine
from fusewright.bench.check import FURTHER_CHECKS, check_decode, check_op
from fusewright.bench.results import Job
from fusewright.bench.webgpu.cases import methods
from fusewright.bench.webgpu.check import check_method
from fusewright.cli.errors import report
from fusewright.cli.selection import (
    DTYPES,
    add_device,
    add_selection,
    chosen_device,
    chosen_names,
    run_jobs,
    with_shapes,
)
from fusewright.ops import specs
from fusewright.runtime.backend import backend, requested_backend, triton_unavailable_reason
from fusewright.runtime.devices import WEBGPU
from fusewright.webgpu import ComputeEngine


def add_commands(commands: Any) -> None:
    info = commands.add_parser("info", help="versions, devices, and which path would run")
    info.set_defaults(run=_info)
    add_device(info)
    check = commands.add_parser("check", help="compare every kernel with float64 on this machine")
    check.set_defaults(run=_check)
    add_selection(check, _known())


def _known() -> list[str]:
    return list(dict.fromkeys(["decode", *specs(), *FURTHER_CHECKS]))


def _info(arguments: argparse.Namespace) -> int:
    facts = machine.describe(chosen_device("info", arguments))
    lines = {**facts["versions"], **facts["devices"], "backend": facts["backend"]}
    lines["path"] = f"{facts['path']} on {facts['device']}: {facts['reason']}"
    for name, value in lines.items():
        print(f"{name:<14}{value}")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    device = chosen_device("check", arguments, ["decode", *methods()])
    if isinstance(device, ComputeEngine):
        verdicts, where = _on_webgpu(arguments, device), f"on {device.adapter}"
    else:
        verdicts, where = _on_pytorch(arguments, device)
    for verdict in verdicts:
        word, dtype = "ok" if verdict.comparison else "MISMATCH", str(verdict.dtype).removeprefix("torch.")
        print(f"{word:<9}{verdict.label:<34}{dtype:<10}{verdict.comparison.worst}")
    failed = sum(not verdict.comparison for verdict in verdicts)
    print(f"{len(verdicts) - failed} of {len(verdicts)} checks match float64 {where}")
    return int(failed > 0)


def _on_pytorch(arguments: argparse.Namespace, device: torch.device) -> tuple[list[Any], str]:
    names, requested = chosen_names(arguments, _known()), requested_backend()
    if arguments.shape is not None and names[0] not in ("decode", *specs()):
        raise ValueError(f"{names[0]} has no --shape")
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    obstacle = (
        "the reference backend was asked for"
        if requested == "reference"
        else triton_unavailable_reason(device)
    )
    if obstacle and requested != "triton":
        report(f"no kernel is checked, only the reference path: {obstacle}", "note")
    path = "reference" if obstacle and requested != "triton" else "triton"
    interpreted = path == "triton" and device.type == "cpu"
    dtypes = [name for name in DTYPES if not (interpreted and name == "bfloat16")]  # it rounds that wrongly

    jobs = []
    for dtype in map(DTYPES.__getitem__, [arguments.dtype] if arguments.dtype else dtypes):
        for _, spec, own in with_shapes(specs(), names, arguments.shape):
            for shape in spec.cases if own is None else [own]:
                jobs.append(Job(spec.label(shape), partial(check_op, spec, shape, dtype, device)))
        for name, further in FURTHER_CHECKS.items():
            if name in names and arguments.shape is None:
                jobs.append(Job(name, partial(further, dtype, device)))
        jobs += _decode_jobs(arguments.shape, dtype, device) if "decode" in names else []
    with backend(path), torch.cuda.device(device.index if device.type == "cuda" else -1):
        verdicts = list(run_jobs(jobs))
    return verdicts, "in Triton's interpreter" if interpreted else f"on the {path} path, {device}"


def _on_webgpu(arguments: argparse.Namespace, engine: ComputeEngine) -> list[Any]:
    names, jobs = chosen_names(arguments, ["decode", *methods()]), []
    for index, dtype in enumerate([DTYPES[arguments.dtype]] if arguments.dtype else DTYPES.values()):
        for name, method, own in with_shapes(methods(), names, arguments.shape):
            if index == 0 or not method.updates:  # those are float32 whatever is asked
                shapes = method.shapes if own is None else [own]
                jobs += [
                    Job(name, partial(check_method, engine, name, method, shape, dtype)) for shape in shapes
                ]
        jobs += _decode_jobs(arguments.shape, dtype, WEBGPU) if "decode" in names else []
    return list(run_jobs(jobs))


def _decode_jobs(shape: str | None, dtype: torch.dtype, device: torch.device | str) -> list[Job]:
    from fusewright.bench.shapes import TINY, parse_shape  # imports transformers

    models = [parse_shape(shape)] if shape else TINY.items()
    return [
        Job(f"decode {name}", partial(check_decode, name, settings, dtype, device))
        for name, settings in models
    ]
