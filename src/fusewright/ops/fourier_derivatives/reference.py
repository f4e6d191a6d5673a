"""Taylor-mode differentiation. Through a layer z = h Aᵀ + bias and an activation s, for input axes i and j:

    h' = s(z)          Jᵢ' = s′·(Jᵢ Aᵀ)          Kᵢⱼ' = s′·(Kᵢⱼ Aᵀ) + s″·(Jᵢ Aᵀ)·(Jⱼ Aᵀ)

The jet (h, J, K) is `(value, d1, d2)` in the code, each `[..., rows, hidden_size]`. h has one row, and J one
per axis. K has one per axis, with j = i, or for the Hessian one per pair.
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

Jet = tuple[Tensor, Tensor, Tensor]


class Layers(NamedTuple):
    """The MLP's parameters, in the order in which the op takes them."""

    first_weight: Tensor
    first_bias: Tensor
    hidden_weight: Tensor  # the other hidden layers, stacked
    hidden_bias: Tensor
    last_weight: Tensor
    last_bias: Tensor


@without_autocast
def fourier_derivatives(x: Tensor, b: Tensor, *layers_and_options: Any) -> tuple[Tensor, ...]:
    """Also the fallback for networks too large to fuse, so it takes the features from the dispatched op."""
    *layers, activation, hessian = layers_and_options
    points, b, *layers = upcast_all(x, b, *layers)
    value, d1, d2 = _input_jet(points, b, hessian)
    for i, (weight, bias) in enumerate(linear_layers(layers)):
        if i:
            value, act_d1, act_d2, _ = _activate(value, activation)
            d1, d2 = act_d1 * d1, act_d1 * d2 + act_d2 * _square(d1, hessian)
        value, d1, d2 = F.linear(value, weight, bias), F.linear(d1, weight), F.linear(d2, weight)
    d2u = d2.mT.unflatten(-1, (len(b), len(b))) if hessian else d2.mT
    return tuple(result.to(x.dtype) for result in (value[..., 0, :], d1.mT, d2u))


@without_autocast
def gradients(
    grad_u: Tensor, grad_du: Tensor, grad_d2u: Tensor, x: Tensor, b: Tensor, *layers_and_options: Any
) -> tuple[Tensor, ...]:
    *layers, activation, hessian, needs_grad_features = layers_and_options
    inputs = (x, b, *layers)
    x, b, *layers = upcast_all(*inputs)
    jet = input_jet = _input_jet(x, b, hessian)
    saved = []
    for weight, bias in linear_layers(layers):
        value, d1, d2 = jet
        z, d1, d2 = F.linear(value, weight, bias), F.linear(d1, weight), F.linear(d2, weight)
        act, act_d1, act_d2, act_d3 = _activate(z, activation)
        saved.append((weight, jet, d1, d2, (act_d1, act_d2, act_d3)))
        jet = (act, act_d1 * d1, act_d1 * d2 + act_d2 * _square(d1, hessian))

    grad_d2u = grad_d2u.flatten(-2) if hessian else grad_d2u
    _, grad_value, grad_d1, grad_d2 = upcast_all(x, grad_u[..., None, :], grad_du.mT, grad_d2u.mT)
    grad_weights: list[Tensor] = []
    grad_biases: list[Tensor] = []
    for i, (weight, jet, d1, d2, (act_d1, act_d2, act_d3)) in enumerate(reversed(saved)):
        if i:
            from_d2 = (act_d2 * d2 + act_d3 * _square(d1, hessian)) * grad_d2
            grad_value = act_d1 * grad_value + _sum_rows(act_d2 * d1 * grad_d1) + _sum_rows(from_d2)
            grad_d1 = act_d1 * grad_d1 + act_d2 * _square_backward(grad_d2, d1, hessian)
            grad_d2 = act_d1 * grad_d2
        grad = as_matrix(torch.cat([grad_value, grad_d1, grad_d2], -2))
        grad_weights.insert(0, grad.T @ as_matrix(torch.cat(jet, -2)))
        grad_biases.insert(0, as_matrix(grad_value).sum(0))
        grad_value, grad_d1, grad_d2 = grad_value @ weight, grad_d1 @ weight, grad_d2 @ weight

    grad_x, grad_b = _input_jet_backward((grad_value, grad_d1, grad_d2), input_jet, x, b, hessian)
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


def _input_jet(x: Tensor, b: Tensor, hessian: bool) -> Jet:
    """The jet of the features, or without frequencies that of `x` itself."""
    if b.shape[1] == 0:
        d1 = torch.eye(len(b), dtype=x.dtype, device=x.device).expand(*x.shape, len(b))
        return x[..., None, :], d1, torch.zeros_like(_square(d1, hessian))
    value, omega = fourier_features(x, b)[..., None, :], _omega(b)
    return value, omega * _by_phase(value), -_square(omega, hessian) * value


def _input_jet_backward(grad: Jet, jet: Jet, x: Tensor, b: Tensor, hessian: bool) -> tuple[Tensor, Tensor]:
    """The gradients of x and b."""
    grad_value, grad_d1, grad_d2 = grad
    if b.shape[1] == 0:
        return grad_value[..., 0, :], torch.zeros_like(b)

    def sum_sin_cos(grad: Tensor) -> Tensor:
        return 2 * math.pi * grad.unflatten(-1, (2, b.shape[1])).sum(-2)

    grad_phase = sum_sin_cos((torch.cat(grad, -2) * _by_phase(torch.cat(jet, -2))).sum(-2))
    grad_omega = grad_d1 * _by_phase(jet[0]) - jet[0] * _square_backward(grad_d2, _omega(b), hessian)
    grad_omega = sum_sin_cos(grad_omega).reshape(math.prod(x.shape[:-1]), *b.shape).sum(0)
    return grad_phase @ b.T, as_matrix(x).T @ as_matrix(grad_phase) + grad_omega


def _omega(b: Tensor) -> Tensor:
    """∂phase/∂x of each feature."""
    return 2 * math.pi * torch.cat([b, b], -1)


def _by_phase(features: Tensor) -> Tensor:
    """∂features/∂phase."""
    sin, cos = features.chunk(2, -1)
    return torch.cat([cos, -sin], -1)


def _square(d1: Tensor, hessian: bool) -> Tensor:
    """Jᵢ·Jⱼ, with the rows of K."""
    return (d1[..., None, :] * d1[..., None, :, :]).flatten(-3, -2) if hessian else d1 * d1


def _square_backward(grad: Tensor, d1: Tensor, hessian: bool) -> Tensor:
    if not hessian:
        return 2 * d1 * grad
    grad = grad.unflatten(-2, (d1.shape[-2], d1.shape[-2]))
    return ((grad + grad.transpose(-3, -2)) * d1[..., None, :, :]).sum(-2)


def _sum_rows(x: Tensor) -> Tensor:
    return x.sum(-2, keepdim=True)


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
    if activation == "silu":
        gate = z.sigmoid()
        slope, skew = gate * (-z).sigmoid(), 1 - 2 * gate
        return z * gate, gate + z * slope, slope * (2 + z * skew), slope * (3 * skew + z * (1 - 6 * slope))
    tanh = z.tanh()
    d1 = 1 - tanh * tanh
    return tanh, d1, -2 * tanh * d1, d1 * (4 - 6 * d1)
