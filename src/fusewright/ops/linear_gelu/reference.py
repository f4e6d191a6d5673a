from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix, layer_gradients
from fusewright.runtime.layout import cdiv, upcast

ROWS_PER_PARTIAL = 128  # rows in each float32 partial sum of the bias gradient

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def linear_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, save_preact: bool
) -> tuple[Tensor, Tensor]:
    preact = F.linear(x, weight, bias)
    return ACTIVATIONS[activation](preact), preact if save_preact else x.new_empty(0)


def activation_grad(grad: Tensor, preact: Tensor, activation: str) -> Tensor:
    """`grad` times the activation's derivative."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, preact, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, preact)
    return torch.ops.aten.gelu_backward(grad, preact, approximate="none" if activation == "gelu" else "tanh")


def activation_backward(grad: Tensor, preact: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grad_preact = activation_grad(grad, preact, activation)
    matrix = upcast(as_matrix(grad_preact))
    num_partials = cdiv(matrix.shape[0], ROWS_PER_PARTIAL)
    padded = F.pad(matrix, (0, 0, 0, num_partials * ROWS_PER_PARTIAL - matrix.shape[0]))
    return grad_preact, padded.view(num_partials, ROWS_PER_PARTIAL, matrix.shape[1]).sum(1)


def gradients(
    grad: Tensor, preact: Tensor, x: Tensor, weight: Tensor, activation: str, *needs: bool
) -> tuple[Tensor, ...]:
    return layer_gradients(activation_grad(grad, preact, activation), x, weight, *needs)
