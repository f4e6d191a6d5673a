"""A layer's weights as the kernels take them, and how a program finds one expert's."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.ops.quantized_linear.format import DENSE, Format, Layout
from fusewright.ops.quantized_linear.tiles import select_pointer
from fusewright.runtime.language import Constants, Scalar


class Router(NamedTuple):
    """See `reference.route`."""

    weight: Tensor
    bias: Tensor | None = None
    selection_bias: Tensor | None = None
    expert_scales: Tensor | None = None
    shared_gate: Tensor | None = None  # [1, hidden_size]; the sigmoid of its logit weights the shared expert


class Stack(NamedTuple):
    """One projection of every expert, as one contiguous matrix."""

    weight: Tensor | QuantizedWeight
    out_features: int  # of one expert
    stride: int  # in rows, from one expert to the next
    bias: Tensor | None = None  # [num_experts × out_features]
    shared: Tensor | QuantizedWeight | None = None  # of one expert's shape and format, and with no bias

    @property
    def format(self) -> Format | None:
        return getattr(self.weight, "format", None)

    @property
    def layout(self) -> Layout:
        return DENSE if self.format is None else Layout.of(self.format, self.weight.shape[1])


class Shape(NamedTuple):
    """Of the stacks of one launch: gate and up, or down."""

    num_experts: int  # which is also the shared expert's id
    out_features: int
    in_features: int
    stride: int
    last_stride: int

    @staticmethod
    def of(stacks: Sequence[Stack], num_experts: int) -> "Shape":
        """Its strides are in elements."""
        strides = [stack.stride * stack.weight.data.shape[1] for stack in stacks]
        return Shape(num_experts, stacks[0].out_features, stacks[0].weight.shape[1], strides[0], strides[-1])


def pointers(stacks: Sequence[Stack]) -> tuple[tuple[Tensor | None, ...], ...]:
    """The arguments `stacks, shared, biases` of a kernel. All the stacks have a bias, or none has."""
    return (
        tuple(stack.weight.data for stack in stacks),
        tuple(None if stack.shared is None else stack.shared.data for stack in stacks),
        tuple(stack.bias for stack in stacks),
    )


@triton.jit
def expert_weights(stacks: tl.tuple, shared: tl.tuple, expert: Scalar, SHAPE: Constants) -> tl.tuple:
    weights: tl.tuple = ()
    for j in tl.static_range(len(stacks)):
        weight = stacks[j] + expert.to(tl.int64) * (SHAPE.last_stride if j else SHAPE.stride)
        if shared[j] is not None:
            weight = select_pointer(expert == SHAPE.num_experts, shared[j], weight)
        weights += (weight,)
    return weights


@triton.jit
def expert_biases(biases: tl.tuple, expert: Scalar, SHAPE: Constants) -> tl.tuple:
    first = expert * SHAPE.out_features
    return biases[0] + first, biases[len(biases) - 1] + first
