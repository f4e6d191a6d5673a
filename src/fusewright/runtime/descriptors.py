"""TMA descriptors, through which Hopper loads tiles of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

DescriptorFactory = Callable[[Tensor], Any]


def tma_descriptor(shape: Sequence[int], strides: Sequence[int], block: Sequence[int]) -> DescriptorFactory:
    """A function from a 16-byte aligned tensor of this layout to its descriptor."""
    spare = 16 * max(strides)  # for a dimension of size 1, whose own stride may be anything
    outer = [stride if size > 1 else spare for size, stride in zip(shape[:-1], strides, strict=False)]
    return lambda x: TensorDescriptor(x, [*shape], [*outer, 1], [*block])
