"""The `info` and `check` commands."""

import argparse
import os
import sys
from functools import partial
from typing import Any

import torch

from fusewright.bench import machine
from fusewright.bench.check import EXTRA_CHECKS, check_decode, check_op
from fusewright.bench.results import Job
from fusewright.bench.webgpu.cases import methods
from fusewright.bench.webgpu.check import check_method
from fusewright.cli.errors import report
from fusewright.cli.selection import (
    DTYPES,
    run_jobs,
    select_device,
    select_names,
    select_specs,
)
from fusewright.ops import specs
from fusewright.runtime.backend import backend, requested_backend, triton_unavailable_reason
from fusewright.runtime.devices import WEBGPU
from fusewright.webgpu import ComputeEngine


def _known_names() -> list[str]:
    return list(dict.fromkeys(["decode", *specs(), *EXTRA_CHECKS]))


def info(args: argparse.Namespace) -> int:
    found = machine.describe(select_device("info", args))
    lines = {**found["versions"], **found["devices"], "backend": found["backend"]}
    lines["path"] = f"{found['path']} on {found['device']}: {found['reason']}"
    for name, value in lines.items():
        print(f"{name:<14}{value}")
    return 0


def check(args: argparse.Namespace) -> int:
    device = select_device("check", args, ["decode", *methods()])
    if isinstance(device, ComputeEngine):
        verdicts, where = _check_webgpu(args, device), f"on {device.adapter}"
    else:
        verdicts, where = _check_pytorch(args, device)
    for verdict in verdicts:
        status, dtype = "ok" if verdict.comparison else "MISMATCH", str(verdict.dtype).removeprefix("torch.")
        print(f"{status:<9}{verdict.label:<34}{dtype:<10}{verdict.comparison.worst}")
    failed = sum(not verdict.comparison for verdict in verdicts)
    print(f"{len(verdicts) - failed} of {len(verdicts)} checks match float64 {where}")
    return int(failed > 0)


def _check_pytorch(args: argparse.Namespace, device: torch.device) -> tuple[list[Any], str]:
    names, requested = select_names(args, _known_names()), requested_backend()
    if args.shape is not None and names[0] not in ("decode", *specs()):
        raise ValueError(f"{names[0]} has no --shape")
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    unavailable = (
        "the reference backend was asked for"
        if requested == "reference"
        else triton_unavailable_reason(device)
    )
    if unavailable and requested != "triton":
        report(f"no kernel is checked, only the reference path: {unavailable}", "note")
    path = "reference" if unavailable and requested != "triton" else "triton"
    interpreted = path == "triton" and device.type == "cpu"
    dtypes = [name for name in DTYPES if not (interpreted and name == "bfloat16")]  # misrounded there

    jobs = []
    for dtype in map(DTYPES.__getitem__, [args.dtype] if args.dtype else dtypes):
        for selected in select_specs(specs(), names, args.shape):
            spec = selected.spec
            for shape in spec.cases if selected.user_shape is None else [selected.user_shape]:
                jobs.append(Job(spec.label(shape), partial(check_op, spec, shape, dtype, device)))
        for name, extra_check in EXTRA_CHECKS.items():
            if name in names and args.shape is None:
                jobs.append(Job(name, partial(extra_check, dtype, device)))
        jobs += _decode_jobs(args.shape, dtype, device) if "decode" in names else []
    with backend(path), torch.cuda.device(device.index if device.type == "cuda" else -1):
        verdicts = list(run_jobs(jobs))
    return verdicts, "in Triton's interpreter" if interpreted else f"on the {path} path, {device}"


def _check_webgpu(args: argparse.Namespace, engine: ComputeEngine) -> list[Any]:
    names, jobs = select_names(args, ["decode", *methods()]), []
    for index, dtype in enumerate([DTYPES[args.dtype]] if args.dtype else DTYPES.values()):
        for name, method, user_shape in select_specs(methods(), names, args.shape):
            if index == 0 or not method.updates:  # optimizer updates are always float32
                shapes = method.shapes if user_shape is None else [user_shape]
                jobs += [
                    Job(name, partial(check_method, engine, name, method, shape, dtype)) for shape in shapes
                ]
        jobs += _decode_jobs(args.shape, dtype, WEBGPU) if "decode" in names else []
    return list(run_jobs(jobs))


def _decode_jobs(shape: str | None, dtype: torch.dtype, device: torch.device | str) -> list[Job]:
    from fusewright.bench.shapes import TINY, TINY_MOE, parse_shape  # imports transformers

    models = [parse_shape(shape)] if shape else (TINY if device == WEBGPU else TINY | TINY_MOE).items()
    return [
        Job(f"decode {name}", partial(check_decode, name, settings, dtype, device))
        for name, settings in models
    ]
