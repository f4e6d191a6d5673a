"""Small helpers for sizes, dtypes and strides."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from fusewright.runtime.compat import is_autocasting

_P = ParamSpec("_P")
_R = TypeVar("_R")


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def mma_size(n: int) -> int:
    """`n` padded to a size that `tl.dot` takes."""
    return max(next_power_of_2(n), 16)


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def upcast(x: Tensor) -> Tensor:
    """`x` in float32, unless it is already wider."""
    return x if x.dtype == torch.float64 else x.float()


def upcast_all(first: Tensor, *others: Tensor) -> list[Tensor]:
    """All in the dtype of `upcast(first)`."""
    first = upcast(first)
    return [first, *[other.to(first.dtype) for other in others]]


def without_autocast(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function` with autocast off, for a reference that chooses its own precision."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not is_autocasting():
            return function(*args, **kwargs)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return wrapper


def grads_or_empty(grads: Sequence[Tensor | None], args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Gradients as a registered operator returns them: an empty tensor stands for None."""
    return tuple([arg.new_empty(0) if grad is None else grad for grad, arg in zip(grads, args, strict=True)])


def cast_grads_or_empty(
    grads: Sequence[Tensor], args: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[Tensor, ...]:
    """`grads_or_empty` for a reference, which computes every gradient, and in a wider dtype."""
    cast = [grad.to(arg.dtype) if need else None for grad, arg, need in zip(grads, args, needs, strict=True)]
    return grads_or_empty(cast, args)


def aligned(x: Tensor) -> Tensor:
    """`x` or a copy that is contiguous and 16-byte aligned, as TMA and vector loads need."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def matrix_shape(x: Tensor) -> tuple[int, int]:
    """The rows and width of `x[..., width]`."""
    return math.prod(x.shape[:-1]), x.shape[-1]


class RowView:
    """`x[..., width]` as a matrix of `count` rows, with two `strides`.

    It is computed once from an example. Calling it on a tensor of the same layout returns that tensor, or
    a contiguous copy in the rare case that no single stride steps through its leading dimensions.
    """

    def __init__(self, x: Tensor) -> None:
        self.leading = tuple(x.shape[:-1])
        self.count, self.width = matrix_shape(x)
        meta = torch.empty_strided(x.shape, x.stride(), device="meta")
        try:
            row, column = meta.view(self.count, self.width).stride()
            self.strides, self.copies = (row if self.count > 1 else self.width, column), False
        except RuntimeError:
            self.strides, self.copies = (self.width, 1), True

    def __call__(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.copies else x
