"""Taylor-mode differentiation. Through a layer z = h Aᵀ + bias and an activation s, for each input axis:

    h' = s(z)          J' = s′·(J Aᵀ)          K' = s′·(K Aᵀ) + s″·(J Aᵀ)²

The jet (h, J, K) is `(value, d1, d2)` in the code. h is `[..., 1, hidden_size]`, and J and K are
`[..., in_features, hidden_size]`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.fourier_features import fourier_features
from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


class Layers(NamedTuple):
    """The MLP's parameters, in the order in which the op takes them."""

    first_weight: Tensor
    first_bias: Tensor
    hidden_weight: Tensor  # the other hidden layers, stacked
    hidden_bias: Tensor
    last_weight: Tensor
    last_bias: Tensor


def fourier_derivatives(x: Tensor, b: Tensor, *layers_and_activation: Any) -> tuple[Tensor, ...]:
    """Also the fallback for networks too large to fuse, so it takes the features from the dispatched op."""
    return propagate_jets(x, b, *layers_and_activation, mixed=False)


@without_autocast
def propagate_jets(x: Tensor, b: Tensor, *layers_and_activation: Any, mixed: bool) -> tuple[Tensor, ...]:
    """u, du and d2u. With `mixed` partial derivatives, d2u has a column for every pair of input axes."""
    *layers, activation = layers_and_activation
    points, b, *layers = upcast_all(x, b, *layers)

    def square(d1: Tensor) -> Tensor:
        return (d1[..., None, :] * d1[..., None, :, :]).flatten(-3, -2) if mixed else d1 * d1

    value, d_phase, omega = _features(points, b)
    d1, d2 = omega * d_phase, -square(omega) * value
    for i, (weight, bias) in enumerate(linear_layers(layers)):
        if i:
            value, act_d1, act_d2, _ = _activate(value, activation)
            d1, d2 = act_d1 * d1, act_d1 * d2 + act_d2 * square(d1)
        value = F.linear(value, weight, bias)
        d1 = F.linear(d1, weight)
        d2 = F.linear(d2, weight)
    return tuple(result.to(x.dtype) for result in (value[..., 0, :], d1.mT, d2.mT))


@without_autocast
def gradients(
    grad_u: Tensor, grad_du: Tensor, grad_d2u: Tensor, x: Tensor, b: Tensor, *layers_and_options: Any
) -> tuple[Tensor, ...]:
    *layers, activation, needs_grad_features = layers_and_options
    inputs = (x, b, *layers)
    x, b, *layers = upcast_all(*inputs)
    features, d_phase, omega = _features(x, b)
    jet, saved = (features, omega * d_phase, -omega * omega * features), []
    for weight, bias in linear_layers(layers):
        value, d1, d2 = jet
        z, d1, d2 = F.linear(value, weight, bias), F.linear(d1, weight), F.linear(d2, weight)
        act, act_d1, act_d2, act_d3 = _activate(z, activation)
        saved.append((weight, jet, d1, d2, (act_d1, act_d2, act_d3)))
        jet = (act, act_d1 * d1, act_d1 * d2 + act_d2 * d1 * d1)

    _, grad_value, grad_d1, grad_d2 = upcast_all(x, grad_u[..., None, :], grad_du.mT, grad_d2u.mT)
    grad_weights: list[Tensor] = []
    grad_biases: list[Tensor] = []
    for i, (weight, jet, d1, d2, (act_d1, act_d2, act_d3)) in enumerate(reversed(saved)):
        if i:
            from_derivatives = act_d2 * (d1 * grad_d1 + d2 * grad_d2) + act_d3 * d1 * d1 * grad_d2
            grad_value = act_d1 * grad_value + from_derivatives.sum(-2, keepdim=True)
            grad_d1, grad_d2 = act_d1 * grad_d1 + 2 * act_d2 * d1 * grad_d2, act_d1 * grad_d2
        grad = as_matrix(torch.cat([grad_value, grad_d1, grad_d2], -2))
        grad_weights.insert(0, grad.T @ as_matrix(torch.cat(jet, -2)))
        grad_biases.insert(0, as_matrix(grad_value).sum(0))
        grad_value, grad_d1, grad_d2 = grad_value @ weight, grad_d1 @ weight, grad_d2 @ weight

    def sum_sin_cos(grad: Tensor) -> Tensor:
        return 2 * math.pi * grad.unflatten(-1, (2, b.shape[1])).sum(-2)

    from_derivatives = (omega * (grad_d1 * features + omega * grad_d2 * d_phase)).sum(-2, keepdim=True)
    grad_phase = sum_sin_cos(grad_value * d_phase - from_derivatives)[..., 0, :]
    grad_omega = sum_sin_cos(grad_d1 * d_phase - 2 * omega * grad_d2 * features)
    grad_omega = grad_omega.reshape(math.prod(x.shape[:-1]), *b.shape).sum(0)
    grad_x, grad_b = grad_phase @ b.T, as_matrix(x).T @ as_matrix(grad_phase) + grad_omega
    params, has_hidden = Layers(*layers), len(saved) > 2
    grad_layers = Layers(
        first_weight=grad_weights[0],
        first_bias=grad_biases[0],
        hidden_weight=torch.stack(grad_weights[1:-1]) if has_hidden else params.hidden_weight.clone(),
        hidden_bias=torch.stack(grad_biases[1:-1]) if has_hidden else params.hidden_bias.clone(),
        last_weight=grad_weights[-1],
        last_bias=grad_biases[-1],
    )
    return cast_grads_or_empty((grad_x, grad_b, *grad_layers), inputs, [needs_grad_features] * 2 + [True] * 6)


def _features(x: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The features, ∂features/∂phase, and omega = ∂phase/∂x."""
    value = fourier_features(x, b)[..., None, :]
    sin, cos = value.split(b.shape[1], -1)
    return value, torch.cat([cos, -sin], -1), 2 * math.pi * torch.cat([b, b], -1)


def linear_layers(layers: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """`Layers` as one (weight, bias) per linear layer."""
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, last_bias = layers
    hidden = zip(hidden_weight.unbind(), hidden_bias.unbind(), strict=True)
    return [(first_weight, first_bias), *hidden, (last_weight, last_bias)]


def _activate(z: Tensor, activation: str) -> tuple[Tensor, ...]:
    """The activation and its first three derivatives."""
    if activation == "sin":
        sin, cos = z.sin(), z.cos()
        return sin, cos, -sin, -cos
    tanh = z.tanh()
    d1 = 1 - tanh * tanh
    return tanh, d1, -2 * tanh * d1, d1 * (4 - 6 * d1)
