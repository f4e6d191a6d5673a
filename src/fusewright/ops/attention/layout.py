"""The strides of attention's inputs and results, all `[batch, heads, tokens, channels]`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_STRIDE = 2**23  # from token to token, so that offsets within a tile fit 32 bits


def strides_like(x: Tensor) -> tuple[int, ...]:
    """Dense, and token by token if `x` is, as a projection leaves it: joining the heads is then free."""
    _, heads, tokens, channels = (max(size, 1) for size in x.shape)
    inner = (channels, heads * channels) if x.stride(1) < x.stride(2) else (tokens * channels, channels)
    return heads * tokens * channels, *inner, 1


def empty_like(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, strides_like(x))


def grain(x: Tensor) -> int:
    """How many elements can be loaded at once: 16 bytes, if the channels allow it."""
    return math.gcd(x.shape[-1], 16 // x.element_size())


def steps(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, with 0 for the arbitrary one of a dimension of size 1."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


class Operand:
    """How a kernel sees an input. Worked out once from an example.

    Calling it returns the tensor, or a copy if that cannot be read in whole, aligned vectors. A copy
    is linear in the length, and attention is not.
    """

    def __init__(self, x: Tensor) -> None:
        own = zip(x.shape[:3], x.stride(), strict=False)
        awkward = any(size > 1 and (stride % grain(x) or not stride) for size, stride in own)
        self.copies = awkward or x.stride(3) != 1 or x.stride(2) >= MAX_STRIDE
        self.shape = x.shape
        self.full = torch.empty(x.shape, device="meta").stride() if self.copies else x.stride()
        self.strides = steps(x.shape, self.full)[:3]

    def __call__(self, x: Tensor) -> Tensor:
        if self.copies:
            x = x.contiguous()
        if x.data_ptr() % 16:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.full, strict=True))
            x = x.as_strided((extent,), (1,)).clone().as_strided(self.shape, self.full)
        return x


def reader(operands: Sequence[Operand]) -> Callable[..., Sequence[Tensor]]:
    """Calls each operand on its tensor, but is quicker to find that all can stay as they are."""
    copies = any(operand.copies for operand in operands)

    def read(*tensors: Tensor) -> Sequence[Tensor]:
        for x in tensors:
            if copies or x.data_ptr() % 16:
                return [operand(x) for operand, x in zip(operands, tensors, strict=True)]
        return tensors

    return read
