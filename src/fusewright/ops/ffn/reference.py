import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.dropout_add.reference import dropout_add
from fusewright.ops.linear_gelu.reference import ACTIVATIONS, activation_grad


def ffn(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    residual: Tensor | None,
    seed: Tensor | None,
    skip: bool,
    activation: str,
    p: float,
    act_seed: Tensor | None,
    act_p: float,
) -> Tensor:
    y = F.linear(_drop(ACTIVATIONS[activation](F.linear(x, w1, b1)), act_seed, act_p), w2, b2)
    residual = x if skip else residual
    return y if residual is None and seed is None else dropout_add(y, residual, seed, p)


def input_gradient(
    grad: Tensor,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    grad_residual: Tensor | None,
    activation: str,
    act_seed: Tensor | None,
    act_p: float,
) -> Tensor:
    grad_x = activation_grad(_drop(grad @ w2, act_seed, act_p), F.linear(x, w1, b1), activation) @ w1
    return grad_x if grad_residual is None else grad_x + grad_residual


def weight_gradients(
    grad: Tensor,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    activation: str,
    act_seed: Tensor | None,
    act_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of w1, b1 and w2."""
    grad, x = as_matrix(grad), as_matrix(x)
    preact = F.linear(x, w1, b1)
    grad_preact = activation_grad(_drop(grad @ w2, act_seed, act_p), preact, activation)
    act = _drop(ACTIVATIONS[activation](preact), act_seed, act_p)
    return grad_preact.T @ x, grad_preact.sum(0), grad.T @ act


def _drop(act: Tensor, seed: Tensor | None, p: float) -> Tensor:
    return act if seed is None else dropout_add(act, None, seed, p)
