"""Derivatives carried forward. Through a layer z = h Aᵀ + bias and an activation s, for each input:

    h' = s(z)          J' = s′·(J Aᵀ)          K' = s′·(K Aᵀ) + s″·(J Aᵀ)²

h is `[..., 1, units]`, and J and K are `[..., inputs, units]`. Together they are a jet.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.fourier_features import fourier_features
from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


def fourier_derivatives(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Also for networks too large to fuse, so the features come from their op, on whichever path."""
    return carry_forward(x, *rest, mixed=False)


@without_autocast
def carry_forward(x: Tensor, *rest: Any, mixed: bool) -> tuple[Tensor, ...]:
    """u, du and d2u. If `mixed`, d2u has a column for every pair of inputs."""
    (points, b, *layers), activation = upcast_all(x, *rest[:-1]), rest[-1]

    def paired(first: Tensor) -> Tensor:
        return (first[..., None, :] * first[..., None, :, :]).flatten(-3, -2) if mixed else first * first

    value, turned, rates = _features(points, b)
    first, second = rates * turned, -paired(rates) * value
    for i, (weight, bias) in enumerate(pairs(layers)):
        if i:
            value, slope, curve, _ = _activate(value, activation)
            first, second = slope * first, slope * second + curve * paired(first)
        value = F.linear(value, weight, bias)
        first = F.linear(first, weight)
        second = F.linear(second, weight)
    return tuple(result.to(x.dtype) for result in (value[..., 0, :], first.mT, second.mT))


@without_autocast
def gradients(grad_u: Tensor, grad_du: Tensor, grad_d2u: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *args, activation, for_features = rest
    x, b, *layers = upcast_all(*args)
    value, turned, rates = _features(x, b)
    jet, steps = (value, rates * turned, -rates * rates * value), []
    for weight, bias in pairs(layers):
        z, j, k = F.linear(jet[0], weight, bias), F.linear(jet[1], weight), F.linear(jet[2], weight)
        after, *slopes = _activate(z, activation)
        steps.append((weight, jet, j, k, slopes))
        jet = (after, slopes[0] * j, slopes[0] * k + slopes[1] * j * j)

    _, gh, gj, gk = upcast_all(x, grad_u[..., None, :], grad_du.mT, grad_d2u.mT)
    found: list[Tensor] = []
    for i, (weight, jet, j, k, (slope, curve, third)) in enumerate(reversed(steps)):
        if i:
            gh = slope * gh + (curve * (j * gj + k * gk) + third * j * j * gk).sum(-2, keepdim=True)
            gj, gk = slope * gj + 2 * curve * j * gk, slope * gk
        grad, inputs = as_matrix(torch.cat([gh, gj, gk], -2)), as_matrix(torch.cat(jet, -2))
        found = [grad.T @ inputs, as_matrix(gh).sum(0), *found]
        gh, gj, gk = gh @ weight, gj @ weight, gk @ weight

    def both_halves(grad: Tensor) -> Tensor:
        return 2 * math.pi * grad.unflatten(-1, (2, b.shape[1])).sum(-2)

    through_derivatives = (rates * (gj * value + rates * gk * turned)).sum(-2, keepdim=True)
    for_phases = both_halves(gh * turned - through_derivatives)[..., 0, :]
    for_rates = both_halves(gj * turned - 2 * rates * gk * value)
    for_rates = for_rates.reshape(math.prod(x.shape[:-1]), *b.shape).sum(0)
    hidden = [torch.stack(found[i:-2:2]) if len(found) > 4 else layers[i].clone() for i in (2, 3)]
    found = [
        for_phases @ b.T,
        as_matrix(x).T @ as_matrix(for_phases) + for_rates,
        *found[:2],
        *hidden,
        *found[-2:],
    ]
    return cast_grads_or_empty(found, args, [for_features] * 2 + [True] * 6)


def _features(x: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The features, their derivatives by the phase, and the phases' by each input."""
    value = fourier_features(x, b)[..., None, :]
    sin, cos = value.split(b.shape[1], -1)
    return value, torch.cat([cos, -sin], -1), 2 * math.pi * torch.cat([b, b], -1)


def pairs(layers: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    first, first_bias, hidden, hidden_bias, last, last_bias = layers
    return [(first, first_bias), *zip(hidden.unbind(), hidden_bias.unbind(), strict=True), (last, last_bias)]


def _activate(z: Tensor, activation: str) -> tuple[Tensor, ...]:
    """The activation and its first three derivatives."""
    if activation == "sin":
        sin, cos = z.sin(), z.cos()
        return sin, cos, -sin, -cos
    tanh = z.tanh()
    slope = 1 - tanh * tanh
    return tanh, slope, -2 * tanh * slope, slope * (4 - 6 * slope)
