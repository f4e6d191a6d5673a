"""Small helpers for sizes, dtypes and strides."""

import math

import torch
from torch import Tensor


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def widened(x: Tensor) -> Tensor:
    """`x` in float32, unless it is already wider."""
    return x if x.dtype == torch.float64 else x.float()


def matrix_shape(x: Tensor) -> tuple[int, int]:
    """The rows and width of `x[..., width]`."""
    return math.prod(x.shape[:-1]), x.shape[-1]


class Rows:
    """How a kernel sees `x[..., width]`: `count` rows, reached through two `strides`.

    Worked out once from an example. Calling it on a tensor of the same layout returns that tensor, or
    a contiguous copy in the rare case that no single stride steps through its leading dimensions.
    """

    def __init__(self, x: Tensor) -> None:
        self.leading = tuple(x.shape[:-1])
        self.count, self.width = matrix_shape(x)
        ghost = torch.empty_strided(x.shape, x.stride(), device="meta")
        try:
            row, column = ghost.view(self.count, self.width).stride()
            self.strides, self._copies = (row if self.count > 1 else self.width, column), False
        except RuntimeError:
            self.strides, self._copies = (self.width, 1), True

    def __call__(self, x: Tensor) -> Tensor:
        return x.contiguous() if self._copies else x
