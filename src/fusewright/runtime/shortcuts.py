"""Quicker ways to do what every call of an op must do. Each is private to PyTorch, and has a fallback.

They are the ones that `torch.compile`'s own generated code uses, and together halve a call's host time.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_TensorGuards = getattr(_guards, "TensorGuards", None)
_empty_cuda = getattr(_guards, "_empty_strided_cuda", None)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], Tensor]:
    """A function that returns a fresh, uninitialised tensor. It is contiguous unless `strides` is given."""
    shape = tuple(shape)
    strides = tuple(strides or torch.empty(shape, device="meta").stride())
    index = device.index if device.type == "cuda" and _empty_cuda is not None else None

    def allocate() -> Tensor:
        # Deterministic mode fills fresh tensors with NaN, which the shortcut would skip.
        if (
            index is not None
            and torch._C._cuda_getDevice() == index
            and not torch._C._get_deterministic_algorithms()
        ):
            return _empty_cuda(shape, strides, dtype)  # type: ignore[misc]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def recogniser(example: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], bool]:
    """A quick test of whether arguments are like `example`. It may say no to some that are.

    Tensors must match in type, shape, strides, dtype, device and `requires_grad`, under the same
    autocast, inference and `torch.func` state. Anything else must be the very same object.
    """
    if _TensorGuards is None:
        return lambda args: False
    is_tensor = [isinstance(arg, Tensor) for arg in example]
    is_option = [not flag for flag in is_tensor]
    options = list(compress(example, is_option))
    guards = _TensorGuards(*compress(example, is_tensor), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check = guards.check
    if not options:
        return lambda args: check(*args)
    return lambda args: (
        check(*compress(args, is_tensor)) and all(map(operator.is_, compress(args, is_option), options))
    )
