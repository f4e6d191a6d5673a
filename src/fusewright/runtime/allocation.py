"""Allocating an op's outputs and scratch space with little host time."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch import are_deterministic_algorithms_enabled as is_deterministic

from fusewright.runtime.compat import current_device, current_raw_stream, empty_strided_cuda
from fusewright.runtime.layout import next_power_of_2


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], Tensor]:
    """A function that returns a fresh, uninitialised tensor. It is contiguous unless `strides` is given."""
    shape = tuple(shape)
    strides = tuple(strides or torch.empty(shape, device="meta").stride())
    index = device.index if device.type == "cuda" else None

    def allocate() -> Tensor:
        # Deterministic mode fills fresh tensors with NaN, which the fast path would skip.
        if index is not None and current_device() == index and not is_deterministic():
            return empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def scratch(size: int, device: torch.device) -> Callable[[], Tensor]:
    """A function that returns at least `size` float32 elements, for one launch to write and read back.

    Launches on the default stream never overlap and cannot be captured, so they share one tensor.
    """
    fresh = allocator((size,), torch.float32, device)
    if device.type != "cuda":
        return fresh
    index, capacity = device.index, next_power_of_2(size)
    return lambda: fresh() if current_raw_stream(index) or is_deterministic() else _shared(index, capacity)


@functools.cache
def _shared(index: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device=torch.device("cuda", index))
