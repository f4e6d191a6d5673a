from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix, layer_gradients
from fusewright.runtime.layout import cdiv, upcast

SUMMED_ROWS = 128  # the bias gradient comes as one float32 sum for each run of this many rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def linear_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    before = F.linear(x, weight, bias)
    return ACTIVATIONS[activation](before), before if keep else x.new_empty(0)


def through_activation(grad: Tensor, before: Tensor, activation: str) -> Tensor:
    """`grad` times the activation's slope."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, before, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, before)
    return torch.ops.aten.gelu_backward(grad, before, approximate="none" if activation == "gelu" else "tanh")


def activation_backward(grad: Tensor, before: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    result = through_activation(grad, before, activation)
    matrix = upcast(as_matrix(result))
    runs = cdiv(matrix.shape[0], SUMMED_ROWS)
    padded = F.pad(matrix, (0, 0, 0, runs * SUMMED_ROWS - matrix.shape[0]))
    return result, padded.view(runs, SUMMED_ROWS, matrix.shape[1]).sum(1)


def gradients(
    grad: Tensor, before: Tensor, x: Tensor, weight: Tensor, activation: str, *needs: bool
) -> tuple[Tensor, ...]:
    return layer_gradients(through_activation(grad, before, activation), x, weight, *needs)
