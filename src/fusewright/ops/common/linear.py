"""What is left to PyTorch in linear layers that share an input: many rows, and the gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.runtime.layout import matrix_shape, without_autocast


def kernel_wins(x: Tensor, *_: object) -> bool:
    """Where the projection kernels beat cuBLAS on an H100. In float32 they have no tensor cores."""
    return matrix_shape(x)[0] <= (1 if x.dtype == torch.float32 else 16)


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
