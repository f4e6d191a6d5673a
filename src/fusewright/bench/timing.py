"""Timers and the measured roofline. Times are in seconds."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

REPEATS, MIN_REPEATS, BUDGET_SECONDS = 21, 7, 0.5  # once the budget is spent, MIN_REPEATS is enough
PASS_SECONDS, MIN_CALLS = 0.04, 4

Call = Callable[[], Any]
Meter = Callable[[], float]


def cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 32 * 2**20


def wall_time(call: Call, device: torch.device) -> float:
    """The time of one call, with a device synchronisation before and after."""
    _synchronize(device)
    start = time.perf_counter()
    call()
    _synchronize(device)
    return time.perf_counter() - start


def truncate_calls(calls: Sequence[Call], device: torch.device) -> Sequence[Call]:
    """Only as many calls as fill `PASS_SECONDS`, so that a slow baseline does not hold up the run."""
    if len(calls) <= MIN_CALLS:
        return calls
    calls[0]()
    seconds = min(wall_time(calls[0], device) for _ in range(2))
    return calls[: max(int(PASS_SECONDS / seconds), MIN_CALLS)]


def loop_timer(calls: Sequence[Call], device: torch.device) -> Meter:
    """Time per call in a Python loop, after a cache flush. It includes host overhead, as eager use does."""
    _run_all(calls)

    def measure() -> float:
        _flush_cache(device)
        return wall_time(lambda: _run_all(calls), device) / len(calls)

    return measure


def device_timer(calls: Sequence[Call], device: torch.device) -> Meter:
    """Time per call when replayed from a CUDA graph, which leaves out host overhead."""
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    side_stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side_stream):
        calls[0]()
    with torch.cuda.graph(graph, stream=side_stream):
        _run_all(calls)
    graph.replay()

    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _flush_cache(device)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    return measure


def memory_meter(calls: Sequence[Call], device: torch.device) -> Meter:
    """Peak bytes allocated by one call, including its outputs."""

    def measure() -> float:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        calls[0]()
        return torch.cuda.max_memory_allocated(device) - before

    return measure


def medians(*meters: Meter) -> list[float]:
    """Each meter's median. They are interleaved, so that drift of the GPU or host favours none.

    Each goes first equally often, and the order alternates, because a GPU is slower just after heavy work.
    """
    readings: list[list[float]] = [[] for _ in meters]
    start = time.perf_counter()
    for repeat in range(REPEATS):
        if repeat >= MIN_REPEATS and time.perf_counter() - start > BUDGET_SECONDS:
            break
        for turn in range(len(meters)):
            i = (repeat + turn * (-1) ** repeat) % len(meters)
            readings[i].append(meters[i]())
    return [statistics.median(values) for values in readings]


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes/s read plus written, by a large copy
    flops: float  # FLOP/s of a large GEMM

    def min_time(self, size: float, flops: float) -> float:
        """The roofline bound for moving `size` bytes and computing `flops`."""
        return max(size / self.bandwidth, flops / self.flops)


@functools.cache
def roofline(device: torch.device, dtype: torch.dtype) -> Roofline:
    size, n = (2**30, 8192) if device.type == "cuda" else (2**26, 256)
    source = torch.randn(size // 4, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    matrix = torch.randn(n, n, device=device, dtype=dtype)
    gemm = functools.partial(torch.mm, matrix, matrix)
    copy_time, gemm_time = medians(loop_timer([copy] * 8, device), loop_timer([gemm] * 4, device))
    return Roofline(2 * size / copy_time, 2 * n**3 / gemm_time)


@functools.cache
def op_overhead(device: torch.device) -> float:
    """The time of a trivial PyTorch op in a loop. It tells a slow host from a quick one."""
    x = torch.ones(8, device=device)
    (seconds,) = medians(loop_timer([functools.partial(torch.add, x, x)] * 1000, device))
    return seconds


def _run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _flush_cache(device: torch.device) -> None:
    # Flush by reading: after writing, the timed code would pay for the write-back.
    (torch.empty(cache_bytes(device), device=device) if device.type == "cuda" else _cpu_flush_buffer()).sum()


@functools.cache
def _cpu_flush_buffer() -> torch.Tensor:
    """Filled, because untouched host pages all map to the same zero page."""
    return torch.ones(cache_bytes(torch.device("cpu")) // 2, device="cpu")


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
