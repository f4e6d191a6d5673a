"""Descriptors, by which Hopper's copy engine loads blocks of a tensor."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

DescriptorFactory = Callable[[Tensor], Any]
# Both give the arguments that stand for a tensor: one from an address seen before, or else None.
Encoder = tuple[Callable[[int], list[Any] | None], Callable[[Tensor, int], list[Any]]]

_MOST_ADDRESSES = 128  # that an encoder remembers


def tma_descriptor(shape: Sequence[int], strides: Sequence[int], block: Sequence[int]) -> DescriptorFactory:
    """A function from an aligned tensor of this layout to its descriptor."""
    spare = 16 * max(strides)  # for a dimension of size 1, whose own stride may be anything
    outer = [stride if size > 1 else spare for size, stride in zip(shape[:-1], strides, strict=False)]
    fields = vars(TensorDescriptor(torch.empty(0, dtype=torch.float16), [*shape], [*outer, 1], [*block]))

    def describe(x: Tensor) -> Any:
        descriptor = object.__new__(TensorDescriptor)  # its checks have passed once, and take 4 µs
        descriptor.__dict__.update(fields, base=x)
        return descriptor

    return describe


def unwrapped(
    launch: Callable[..., None], describers: Sequence[DescriptorFactory]
) -> tuple[Callable[..., None], list[Encoder]]:
    """Triton 3.6's launch without the Python around it that encodes descriptors, and an encoder for each.

    An encoding depends on nothing but the address, and PyTorch hands out the same ones again and again.
    """
    from triton.backends.nvidia.driver import make_tensordesc_arg

    def encoder(describe: DescriptorFactory, metadata: Any) -> Encoder:
        known: dict[int, list[Any]] = {}

        def encode(x: Tensor, address: int) -> list[Any]:
            if len(known) >= _MOST_ADDRESSES:
                known.clear()
            arguments = known[address] = make_tensordesc_arg(describe(x), metadata)
            return arguments

        return known.get, encode

    inside = inspect.getclosurevars(launch).nonlocals
    return inside["launcher"], [
        encoder(*pair) for pair in zip(describers, inside["tensordesc_meta"], strict=True)
    ]
