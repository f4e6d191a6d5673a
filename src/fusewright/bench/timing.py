"""Timers and hardware ceilings. Times are seconds, and medians."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

REPEATS, FEWEST, PATIENCE = 21, 7, 0.5  # after that many seconds, the fewest repeats will do
PASS_SECONDS, FEWEST_CALLS = 0.04, 4

Call = Callable[[], Any]
Meter = Callable[[], float]


def cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 32 * 2**20


def wall_time(call: Call, device: torch.device) -> float:
    """One call, from an idle device to an idle device."""
    _synchronize(device)
    start = time.perf_counter()
    call()
    _synchronize(device)
    return time.perf_counter() - start


def shortened(calls: Sequence[Call], device: torch.device) -> Sequence[Call]:
    """As many as make a pass long enough to time, so that a slow contender does not hold up the run."""
    if len(calls) <= FEWEST_CALLS:
        return calls
    calls[0]()
    seconds = min(wall_time(calls[0], device) for _ in range(2))
    return calls[: max(int(PASS_SECONDS / seconds), FEWEST_CALLS)]


def loop_timer(calls: Sequence[Call], device: torch.device) -> Meter:
    """Per call in a plain Python loop, which starts with the cache flushed: what an eager user sees."""
    _run_all(calls)

    def measure() -> float:
        _flush(device)
        return wall_time(lambda: _run_all(calls), device) / len(calls)

    return measure


def device_timer(calls: Sequence[Call], device: torch.device) -> Meter:
    """Per call when they are replayed from a CUDA graph: the GPU's time alone."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        calls[0]()
    with torch.cuda.graph(graph, stream=side):
        _run_all(calls)
    graph.replay()

    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _flush(device)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    return measure


def memory_meter(calls: Sequence[Call], device: torch.device) -> Meter:
    """The most bytes that one call allocates at a time, its results included."""

    def measure() -> float:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        calls[0]()
        return torch.cuda.max_memory_allocated(device) - before

    return measure


def medians(*meters: Meter) -> list[float]:
    """The meters take turns, so that a card or host that drifts favours none.

    Each goes first equally often, and the order reverses: a card is slower just after hot work.
    """
    readings: list[list[float]] = [[] for _ in meters]
    start = time.perf_counter()
    for repeat in range(REPEATS):
        if repeat >= FEWEST and time.perf_counter() - start > PATIENCE:
            break
        for turn in range(len(meters)):
            i = (repeat + turn * (-1) ** repeat) % len(meters)
            readings[i].append(meters[i]())
    return [statistics.median(values) for values in readings]


@dataclass(frozen=True)
class Ceiling:
    bandwidth: float  # bytes read and written a second, by a large copy
    flops: float  # of a large matrix product

    def least_time(self, size: float, flops: float) -> float:
        return max(size / self.bandwidth, flops / self.flops)


@functools.cache
def ceiling(device: torch.device, dtype: torch.dtype) -> Ceiling:
    size, side = (2**30, 8192) if device.type == "cuda" else (2**26, 256)
    source = torch.randn(size // 4, device=device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    product = functools.partial(torch.mm, matrix, matrix)
    copying, multiplying = medians(loop_timer([copy] * 8, device), loop_timer([product] * 4, device))
    return Ceiling(2 * size / copying, 2 * side**3 / multiplying)


def _run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _flush(device: torch.device) -> None:
    # By reading: writing would leave the timed code to pay for the write-back.
    (torch.empty(cache_bytes(device), device=device) if device.type == "cuda" else _ballast()).sum()


@functools.cache
def _ballast() -> torch.Tensor:
    """Written once, since fresh pages of host memory are all the same page."""
    return torch.ones(cache_bytes(torch.device("cpu")) // 2, device="cpu")


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
