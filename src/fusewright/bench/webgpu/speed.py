"""Timing the engine's kernels. Each is recorded in a plan, and timed from idle to idle."""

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

PASS_SECONDS = 0.05  # long enough for the start and the end of a submission not to count
LARGE = (32_768, 4096)  # or as many of its rows as fit a binding
SHARE_OF_COPY, DISPATCH_MICROSECONDS = 0.8, 10


@dataclass(frozen=True)
class Work:
    shape: Shape
    small: Shape  # for a software adapter, and for the check that comes first
    flops: Callable[..., int] | None = None  # if they are the limit, and not memory
    target: float | None = None  # TFLOP/s


_MEMORY_BOUND = (
    "add mul relu silu swiglu rms_norm add_rms_norm softmax sgd_update adamw_update grad_accumulate"
)
WORKLOADS = {
    **dict.fromkeys(_MEMORY_BOUND.split(), Work(LARGE, (64, 4096))),
    "matmul": Work((1, 4096, 4096, 4096), (1, 1280, 128, 1280), lambda b, m, k, n: 2 * b * m * k * n, 35),
    "attention": Work(
        (1, 8, 8, 4096, 4096, 64),
        (1, 2, 2, 256, 256, 64),
        lambda *shape: specs()["attention"].cost(4, *shape)[1],
        10,
    ),
}


def jobs(engine: ComputeEngine, names: list[str], shape: Shape | None, dtype: torch.dtype) -> list[Job]:
    known = methods()
    planned = [
        Job(name, partial(_time, engine, name, known[name], shape, dtype))
        for name in names
        if name in known and (shape is not None or name in WORKLOADS)
    ]
    return planned + [Job("dispatch", partial(_dispatch, engine))] * ("dispatch" in names)


def seconds(engine: ComputeEngine, call: Callable[[], Any]) -> float:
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
        count = clamp(int(PASS_SECONDS / timed(count)), 1, 2048)
    return statistics.median(timed(count) for _ in range(5))


@cache
def bandwidth(engine: ComputeEngine) -> float:
    """Bytes read and written a second by a large copy: ours, or CUDA's on the same card if that is faster."""
    rows = 256 if engine.adapter.is_software else _large_rows(engine)
    source = _repeated(engine, torch.randn(64, LARGE[1]), (rows, LARGE[1]))
    own = 2 * source.nbytes / seconds(engine, partial(engine.copy, source, engine.empty(source.shape)))
    if torch.cuda.is_available() and torch.cuda.get_device_name() == engine.adapter.name:
        return max(
            own, timing.ceiling(torch.device("cuda", torch.cuda.current_device()), torch.bfloat16).bandwidth
        )
    return own


def _time(
    engine: ComputeEngine, name: str, method: Method, own: Shape | None, dtype: torch.dtype
) -> Iterator[Result]:
    work = WORKLOADS.get(name, Work(method.shapes[-1], method.shapes[-1]))
    dtype, options = torch.float32 if method.updates else dtype, method.options
    forward_only = Method(method.reference, method.dims, method.inputs, (), options, updates=method.updates)
    small = method.inputs(Random(dtype, "cpu"), *work.small)
    if not (comparison := compare(engine, name, forward_only, *small, **options)):
        raise Mismatch(f"{name} is wrong: {comparison.worst}")

    shape = own or (work.small if engine.adapter.is_software else work.shape)
    aimed = shape == work.shape and dtype == torch.float32
    if own is None and shape == LARGE:  # the small inputs, repeated on the device
        shape = (_large_rows(engine), LARGE[1])
        args = [_repeated(engine, x, shape) if isinstance(x, Tensor) else x for x in small]
    else:
        given = method.inputs(Random(dtype, "cpu"), *shape)
        args = [engine.tensor(x) if isinstance(x, Tensor) else x for x in given]
    taken = seconds(engine, call := partial(getattr(engine, name), *args, **options))
    case = "×".join(map(str, shape))
    if work.flops is not None:
        yield Result(
            name, case, "TFLOP/s", work.flops(*shape) / taken / 1e12, target=work.target if aimed else None
        )
        return
    results = call()
    moved = [
        *args,
        *[args[i] for i in method.updates],
        *(results if isinstance(results, tuple) else [results]),
    ]
    rate, ceiling = sum(getattr(x, "nbytes", 0) for x in moved) / taken, bandwidth(engine)
    yield Result(
        name, case, "GB/s", rate / 1e9, {}, rate / ceiling, SHARE_OF_COPY * ceiling / 1e9 if aimed else None
    )


def _large_rows(engine: ComputeEngine) -> int:
    return min(LARGE[0], engine.limits.binding_bytes // (4 * LARGE[1]))


def _repeated(engine: ComputeEngine, x: Tensor, shape: Shape) -> Any:
    if x.ndim < 2:
        return engine.tensor(x)
    return engine.gather(engine.tensor(x), (shape[0] // len(x), x.numel()), (0, 1)).reshape(-1, shape[1])


def _dispatch(engine: ComputeEngine) -> Iterator[Result]:
    """A chain of tiny kernels, each of which waits for the one before."""
    x, count = engine.zeros(256), 200

    def chain() -> None:
        for _ in range(count):
            engine.add(x, 1.0, out=x)

    def called() -> float:
        start = time.perf_counter()
        chain()
        engine.synchronize()
        return time.perf_counter() - start

    figures: Mapping[str, float] = {"in a plan": seconds(engine, chain), "called": timing.medians(called)[0]}
    for case, taken in figures.items():
        yield Result(
            "dispatch",
            case,
            "µs",
            taken / count * 1e6,
            target=DISPATCH_MICROSECONDS if "plan" in case else None,
        )
