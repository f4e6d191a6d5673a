"""Strides of attention's inputs and outputs, which are all `[batch, num_heads, seqlen, head_dim]`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_TOKEN_STRIDE = 2**23  # so that offsets within a tile fit in int32


def strides_like(x: Tensor) -> tuple[int, ...]:
    """Dense strides, token-major if `x` is (as after a projection), so that merging the heads is a view."""
    num_heads, seqlen, head_dim = (max(size, 1) for size in x.shape[1:])
    inner = (head_dim, num_heads * head_dim) if x.stride(1) < x.stride(2) else (seqlen * head_dim, head_dim)
    return num_heads * seqlen * head_dim, *inner, 1


def empty_like(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, strides_like(x))


def vector_size(x: Tensor) -> int:
    """Elements per vectorised load: 16 bytes, if `head_dim` allows it."""
    return math.gcd(x.shape[-1], 16 // x.element_size())


def broadcast_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """`strides`, with 0 in place of the arbitrary stride of a size-1 dimension."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


class Operand:
    """The layout in which a kernel reads an input, computed once from an example.

    Calling it returns the tensor, or a copy if the tensor does not allow aligned vector loads. The copy is
    linear in the sequence length, whereas attention is quadratic.
    """

    def __init__(self, x: Tensor) -> None:
        outer = zip(x.shape[:3], x.stride(), strict=False)
        bad_stride = any(size > 1 and (stride % vector_size(x) or not stride) for size, stride in outer)
        self.needs_copy = bad_stride or x.stride(3) != 1 or x.stride(2) >= MAX_TOKEN_STRIDE
        self.shape = x.shape
        self.strides = torch.empty(x.shape, device="meta").stride() if self.needs_copy else x.stride()
        self.kernel_strides = broadcast_strides(x.shape, self.strides)[:3]

    def __call__(self, x: Tensor) -> Tensor:
        if self.needs_copy:
            x = x.contiguous()
        if x.data_ptr() % 16:
            dims = zip(self.shape, self.strides, strict=True)
            extent = 1 + sum((size - 1) * stride for size, stride in dims)
            x = x.as_strided((extent,), (1,)).clone().as_strided(self.shape, self.strides)
        return x


def plan_operands(operands: Sequence[Operand]) -> Callable[..., Sequence[Tensor]]:
    """A function that applies each operand to its tensor, with a fast path for when none needs a copy."""
    needs_copy = any(operand.needs_copy for operand in operands)

    def prepare(*tensors: Tensor) -> Sequence[Tensor]:
        for x in tensors:
            if needs_copy or x.data_ptr() % 16:
                return [operand(x) for operand, x in zip(operands, tensors, strict=True)]
        return tensors

    return prepare
