"""Timing an op beside its rivals, from its spec."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusewright.bench import timing
from fusewright.bench.results import Mismatch, Result
from fusewright.runtime.backend import backend, uses_kernels
from fusewright.runtime.layout import cdiv, clamp
from fusewright.runtime.spec import Random, Shape, Spec
from fusewright.testing import compare

# How many times faster than eager PyTorch an op should be, in a loop and on the device.
TARGETS: dict[tuple[str, Shape], dict[str, float]] = {
    ("qkv_projection", (1, 1536, 1536, 256)): {"loop": 1.5, "device": 1.0},
    ("gate_up_swiglu", (1, 1536, 8960)): {"loop": 1.5, "device": 1.0},
}


def time_op(
    spec: Spec, shape: Shape, dtype: torch.dtype, device: torch.device, rivals: bool
) -> Iterator[Result]:
    # The kernel is forced, so that PyTorch is never timed under our name without a word.
    path = "triton" if uses_kernels(spec.name, device, dtype) else "reference"
    size, flops = spec.cost(dtype.itemsize, *shape)
    count = clamp(2**33 // max(size, 1), 2, 64) if device.type == "cuda" else 4
    # An input comes round again only after three cachefuls of others.
    distinct = min(cdiv(3 * timing.cache_bytes(device), max(size, 1)) + 1, count)
    inputs = [spec.inputs(Random(dtype, device, seed), *shape) for seed in range(distinct)]
    with backend(path):
        if not (comparison := compare(spec.op, *inputs[0], **spec.options)):
            raise Mismatch(f"{spec.label(shape)} is wrong: {comparison.worst}")

    contenders: dict[str, Callable[..., Any]] = {"ours": spec.op}
    if rivals:
        torch.compiler.reset()
        contenders |= {
            "eager": spec.eager,
            "compiled": torch.compile(lambda *a, **k: spec.eager(*a, **k), dynamic=False),
        }
    timers = (
        {"loop": timing.loop_time, "device": timing.device_time}
        if device.type == "cuda"
        else {"loop": timing.loop_time}
    )
    least = timing.ceiling(device, dtype).least_time(size, flops) * 1e6
    for kind, timer in timers.items():
        times = {}
        for name, function in contenders.items():
            calls = [partial(function, *inputs[i % distinct], **spec.options) for i in range(count)]
            with backend(path), torch.no_grad():
                times[name] = timer(calls, device) * 1e6
        ours = times.pop("ours")
        factor = TARGETS.get((spec.name, shape), {}).get(kind)
        aimed = factor and rivals and path == "triton" and dtype == torch.bfloat16
        target = times["eager"] / factor if factor and aimed else None
        case = f"{'×'.join(map(str, shape))}, {kind}"
        yield Result(
            spec.name,
            case,
            "µs",
            ours,
            times,
            least / ours,
            target,
            "" if path == "triton" else "reference path",
        )
