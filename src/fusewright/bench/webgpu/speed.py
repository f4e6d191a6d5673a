"""Timing the engine's kernels. Each is recorded in a plan, and timed between two synchronisations."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusewright.bench import timing
from fusewright.bench.results import Job, Mismatch, Result
from fusewright.bench.webgpu.cases import Method, methods
from fusewright.bench.webgpu.check import compare
from fusewright.ops import specs
from fusewright.runtime.layout import clamp
from fusewright.runtime.spec import Random, Shape
from fusewright.webgpu import ComputeEngine

SAMPLE_SECONDS = 0.05  # long enough to amortise the overhead of a submission
LARGE_SHAPE = (32_768, 4096)  # or as many of its rows as fit a binding


@dataclass(frozen=True)
class Workload:
    shape: Shape
    small: Shape  # for a software adapter, and for the correctness check before timing
    flops: Callable[..., int] | None = None  # only for a compute-bound kernel


_MEMORY_BOUND = (
    "add mul relu silu swiglu rms_norm add_rms_norm softmax sgd_update adamw_update grad_accumulate"
)
WORKLOADS = {
    **dict.fromkeys(_MEMORY_BOUND.split(), Workload(LARGE_SHAPE, (64, 4096))),
    "matmul": Workload((1, 4096, 4096, 4096), (1, 1280, 128, 1280), lambda b, m, k, n: 2 * b * m * k * n),
    "attention": Workload(
        (1, 8, 8, 4096, 4096, 64),
        (1, 2, 2, 256, 256, 64),
        lambda *shape: specs()["attention"].cost(4, *shape)[1],
    ),
}


def jobs(engine: ComputeEngine, names: list[str], shape: Shape | None, dtype: torch.dtype) -> list[Job]:
    known = methods()
    planned = [
        Job(name, partial(_time_method, engine, name, known[name], shape, dtype))
        for name in names
        if name in known and (shape is not None or name in WORKLOADS)
    ]
    return planned + [Job("dispatch", partial(_time_dispatch, engine))] * ("dispatch" in names)


def time_plan(engine: ComputeEngine, call: Callable[[], Any]) -> float:
    """The median seconds that one replay of `call` takes."""
    with engine.record() as plan:
        call()

    def timed(count: int) -> float:
        engine.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            plan()
        engine.synchronize()
        return (time.perf_counter() - start) / count

    count = 1
    for _ in range(3):
        count = clamp(int(SAMPLE_SECONDS / timed(count)), 1, 2048)
    return statistics.median(timed(count) for _ in range(5))


@cache
def bandwidth(engine: ComputeEngine) -> float:
    """Bytes read and written per second by a large copy: ours, or CUDA's on the same GPU if faster."""
    rows = 256 if engine.adapter.is_software else _large_rows(engine)
    source = _repeat_rows(engine, torch.randn(64, LARGE_SHAPE[1]), (rows, LARGE_SHAPE[1]))
    measured = 2 * source.nbytes / time_plan(engine, partial(engine.copy, source, engine.empty(source.shape)))
    if torch.cuda.is_available() and torch.cuda.get_device_name() == engine.adapter.name:
        device = torch.device("cuda", torch.cuda.current_device())
        return max(measured, timing.roofline(device, torch.bfloat16).bandwidth)
    return measured


def _time_method(
    engine: ComputeEngine, name: str, method: Method, user_shape: Shape | None, dtype: torch.dtype
) -> Iterator[Result]:
    workload = WORKLOADS.get(name, Workload(method.shapes[-1], method.shapes[-1]))
    dtype, options = torch.float32 if method.updates else dtype, method.options
    forward_only = Method(method.reference, method.dims, method.inputs, (), options, updates=method.updates)
    small = method.inputs(Random(dtype, "cpu"), *workload.small)
    if not (comparison := compare(engine, name, forward_only, *small, **options)):
        raise Mismatch(f"{name} is wrong: {comparison.worst}")

    shape = user_shape or (workload.small if engine.adapter.is_software else workload.shape)
    if user_shape is None and shape == LARGE_SHAPE:  # the small inputs, repeated on the device
        shape = (_large_rows(engine), LARGE_SHAPE[1])
        args = [_repeat_rows(engine, x, shape) if isinstance(x, Tensor) else x for x in small]
    else:
        host_args = method.inputs(Random(dtype, "cpu"), *shape)
        args = [engine.tensor(x) if isinstance(x, Tensor) else x for x in host_args]
    elapsed = time_plan(engine, call := partial(getattr(engine, name), *args, **options))
    case = "×".join(map(str, shape))
    if workload.flops is not None:
        tflops = workload.flops(*shape) / elapsed / 1e12
        yield Result(name, case, "TFLOP/s", tflops)
        return
    results = call()
    accessed = [
        *args,
        *[args[i] for i in method.updates],
        *(results if isinstance(results, tuple) else [results]),
    ]
    rate, ceiling = sum(getattr(x, "nbytes", 0) for x in accessed) / elapsed, bandwidth(engine)
    yield Result(name, case, "GB/s", rate / 1e9, share=rate / ceiling)


def _large_rows(engine: ComputeEngine) -> int:
    return min(LARGE_SHAPE[0], engine.limits.binding_bytes // (4 * LARGE_SHAPE[1]))


def _repeat_rows(engine: ComputeEngine, x: Tensor, shape: Shape) -> Any:
    if x.ndim < 2:
        return engine.tensor(x)
    return engine.gather(engine.tensor(x), (shape[0] // len(x), x.numel()), (0, 1)).reshape(-1, shape[1])


def _time_dispatch(engine: ComputeEngine) -> Iterator[Result]:
    """The overhead of a dispatch, from a sequence of tiny kernels that each depend on the one before."""
    x, count = engine.zeros(256), 200

    def run_sequence() -> None:
        for _ in range(count):
            engine.add(x, 1.0, out=x)

    def time_eager() -> float:
        start = time.perf_counter()
        run_sequence()
        engine.synchronize()
        return time.perf_counter() - start

    timings: Mapping[str, float] = {
        "in a plan": time_plan(engine, run_sequence),
        "called": timing.medians(time_eager)[0],
    }
    for case, elapsed in timings.items():
        yield Result("dispatch", case, "µs", elapsed / count * 1e6)
