"""Shared by `check` and `bench`: selecting devices, names and shapes, and running jobs."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress

from fusewright.bench.results import Job
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU, find_device
from fusewright.runtime.spec import Shape, parse_sizes
from fusewright.webgpu import ComputeEngine
from fusewright.webgpu.adapters import prefers_webgpu

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def select_device(command: str, args: argparse.Namespace, webgpu_names: Sequence[str] = ()) -> Any:
    """A PyTorch device or a WebGPU engine. `auto` chooses as `load` does, if WebGPU supports every name."""
    known = set(getattr(args, "names", ())) <= set(webgpu_names)
    automatic = args.device == "auto" and known and requested_backend() == "auto"
    if args.device == WEBGPU or (automatic and prefers_webgpu()):
        return ComputeEngine()
    return find_device(Checks(command), args.device)


def select_names(args: argparse.Namespace, known: Sequence[str]) -> list[str]:
    if unknown := [name for name in args.names if name not in known]:
        raise ValueError(f"nothing is named {unknown[0]!r}; choose from {', '.join(known)}")
    if args.shape is not None and len(args.names) != 1:
        raise ValueError("--shape needs exactly one NAME")
    return args.names or list(known)


class Selected(NamedTuple):
    name: str
    spec: Any  # an op's `Spec`, or a WebGPU method's description
    user_shape: Shape | None


def select_specs(table: Mapping[str, Any], names: list[str], text: str | None) -> list[Selected]:
    """The named entries of `table`, each with `text` parsed as its shape."""
    chosen = [(name, entry) for name, entry in table.items() if name in names]
    return [
        Selected(name, entry, None if text is None else parse_sizes(name, text, entry.dims))
        for name, entry in chosen
    ]


def run_jobs(jobs: list[Job], *, announce: bool = False) -> Iterator[Any]:
    """Run the jobs under a progress bar, dropping each when it is done so that its tensors are freed.

    Without a terminal, `announce` prints a line per job instead.
    """
    console = Console(stderr=True)
    # Redraw between jobs only: a refresh thread would disturb the timings.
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
