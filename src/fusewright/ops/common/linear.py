"""Which linear layers suit our kernels, by measurements on an H100, and their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.runtime.layout import grads_or_empty, matrix_shape, without_autocast


def kernel_wins(x: Tensor, *_: object) -> bool:
    """Where the projection kernels beat cuBLAS. In float32 they have no tensor cores."""
    return matrix_shape(x)[0] <= (1 if x.dtype == torch.float32 else 16)


def is_aligned(weight: Tensor) -> bool:
    """If not, its rows are loaded in small pieces."""
    return weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0


def is_small(x: Tensor, weight: Tensor) -> bool:
    """Whether our backward products keep up with cuBLAS's, which take longer to launch."""
    rows, outputs, weights = matrix_shape(x)[0], weight.shape[0], weight.numel()
    if x.dtype.itemsize != 2:
        return False
    if is_aligned(weight):  # a block walks all the rows, or all the outputs
        return rows <= 6144 and outputs <= 6144 and weights <= 2**23 and rows * weights <= 2**34
    return rows <= 512 and outputs <= 3072 and weights <= 2**21


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(matrix_shape(x))


@without_autocast
def linear_gradients(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor]
) -> list[Tensor | None]:
    """Gradients for `x` and then each weight, where `grads[i]` belongs to `x @ weights[i].T`."""
    matrices = [as_matrix(grad) for grad in grads]
    grad_x = None
    if needs[0]:
        grad_x = matrices[0] @ weights[0]
        for grad, weight in zip(matrices[1:], weights[1:], strict=True):
            grad_x.addmm_(grad, weight)
        grad_x = grad_x.view(x.shape)
    wanted = zip(needs[1:], matrices, strict=False)
    return [grad_x, *[grad.T @ as_matrix(x) if need else None for need, grad in wanted]]


def layer_gradients(grad: Tensor, x: Tensor, weight: Tensor, *needs: bool) -> tuple[Tensor, ...]:
    """Of one layer's input, weight and bias. Those that are not needed are empty."""
    grad_bias = as_matrix(grad).sum(0) if needs[2] else None
    return grads_or_empty([*linear_gradients(needs, (grad,), x, (weight,)), grad_bias], (x, weight, weight))


def fused_epilogue_wins(x: Tensor, weight: Tensor) -> bool:
    """Whether our forward kernel beats cuBLAS and a separate activation, as measured on an H100."""
    rows, width = matrix_shape(x)
    if rows == 1 or x.dtype == torch.float32:
        return rows == 1
    return rows <= 16 or (width <= 1536 and is_aligned(weight))  # or cuBLAS gains more than the fusion saves
