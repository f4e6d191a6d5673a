"""Quicker ways to do what every call of an op must do. Each is private to PyTorch, and has a fallback.

They are the ones that `torch.compile`'s own generated code uses, and together halve a call's host time.
"""

import functools
from collections.abc import Callable, Sequence
from types import CodeType

import torch
from torch import Tensor

from fusewright.runtime.layout import next_power_of_2

_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_TensorGuards = getattr(_guards, "TensorGuards", None)
_empty_cuda = getattr(_guards, "_empty_strided_cuda", None)
_current_device = getattr(torch._C, "_cuda_getDevice", int)
_is_deterministic = torch._C._get_deterministic_algorithms


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], Tensor]:
    """A function that returns a fresh, uninitialised tensor. It is contiguous unless `strides` is given."""
    shape = tuple(shape)
    strides = tuple(strides or torch.empty(shape, device="meta").stride())
    index = device.index if device.type == "cuda" and _empty_cuda is not None else None

    def allocate() -> Tensor:
        # Deterministic mode fills fresh tensors with NaN, which the shortcut would skip.
        if index is not None and _current_device() == index and not _is_deterministic():
            return _empty_cuda(shape, strides, dtype)  # type: ignore[misc]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def scratch(size: int, device: torch.device) -> Callable[[], Tensor]:
    """A function that returns at least `size` float32 numbers, for a single launch to write and read back.

    Launches on the default stream never overlap and cannot be captured, so they share one tensor.
    """
    fresh = allocator((size,), torch.float32, device)
    if device.type != "cuda":
        return fresh
    index, room, stream = device.index, next_power_of_2(size), torch._C._cuda_getCurrentRawStream
    return lambda: fresh() if stream(index) or _is_deterministic() else _shared(index, room)


@functools.cache
def _shared(index: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device=torch.device("cuda", index))


def tensor_guard(*examples: Tensor) -> Callable[..., bool]:
    """A quick test of whether tensors are like these. It says no to one that is given twice."""
    if _TensorGuards is None:
        return lambda *tensors: False
    return _TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def compiled(source: str, mode: str) -> CodeType:
    """For code that is written out per argument, because a loop over them would take three times as long.

    The source holds nothing but names and positions; values come in through its globals.
    """
    return compile(source, "<fusewright>", mode)
