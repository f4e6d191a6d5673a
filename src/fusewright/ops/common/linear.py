"""Dispatch heuristics for linear layers, measured on an H100, and their gradients in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.runtime.layout import grads_or_empty, matrix_shape, without_autocast


def is_skinny(x: Tensor) -> bool:
    """Whether x has so few rows that the projection kernels beat cuBLAS. Float32 gets no tensor cores."""
    return matrix_shape(x)[0] <= (1 if x.dtype == torch.float32 else 16)


def is_aligned(weight: Tensor) -> bool:
    """Whether its rows can be read with wide vector loads."""
    return weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0


def fused_backward_is_profitable(x: Tensor, weight: Tensor) -> bool:
    """Whether the layer is so small that our backward GEMMs match cuBLAS's, which take longer to launch."""
    M, N, numel = matrix_shape(x)[0], weight.shape[0], weight.numel()
    if x.dtype.itemsize != 2:
        return False
    if is_aligned(weight):  # a program reduces over all of M, or all of N
        return M <= 6144 and N <= 6144 and numel <= 2**23 and M * numel <= 2**34
    return M <= 512 and N <= 3072 and numel <= 2**21


def fused_epilogue_is_profitable(x: Tensor, weight: Tensor) -> bool:
    """Whether our forward kernel beats cuBLAS followed by a separate activation kernel."""
    M, K = matrix_shape(x)
    if M == 1 or x.dtype == torch.float32:
        return M == 1
    return M <= 16 or (K <= 1536 and is_aligned(weight))  # otherwise cuBLAS gains more than the fusion saves


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(matrix_shape(x))


@without_autocast
def linear_gradients(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of `x` and then of each weight, where `grads[i]` is that of `x @ weights[i].T`."""
    grads = [as_matrix(grad) for grad in grads]
    grad_x = None
    if needs[0]:
        grad_x = grads[0] @ weights[0]
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            grad_x.addmm_(grad, weight)
        grad_x = grad_x.view(x.shape)
    per_weight = zip(needs[1:], grads, strict=False)
    return [grad_x, *[grad.T @ as_matrix(x) if need else None for need, grad in per_weight]]


def layer_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    needs_grad_x: bool,
    needs_grad_weight: bool,
    needs_grad_bias: bool,
) -> tuple[Tensor, ...]:
    """The gradients of one layer's input, weight and bias. Those that are not needed are empty."""
    grad_bias = as_matrix(grad).sum(0) if needs_grad_bias else None
    grad_x, grad_weight = linear_gradients((needs_grad_x, needs_grad_weight), (grad,), x, (weight,))
    return grads_or_empty([grad_x, grad_weight, grad_bias], (x, weight, weight))
