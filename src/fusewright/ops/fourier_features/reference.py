from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.runtime.layout import upcast_all, without_autocast


def fourier_features(x: Tensor, b: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
    device = "cpu" if x.device.type == "mps" else x.device  # Apple's GPUs have no float64
    phases = x.to(device).double() @ b.to(device).double() * scale
    result = torch.cat([phases.sin(), phases.cos()], -1).to(x.dtype).to(x.device)
    return result if out is None else out.copy_(result)


@without_autocast
def gradients(
    needs: Sequence[bool], grad: Tensor, x: Tensor, b: Tensor, scale: float, features: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and b. Since sin′ = cos and cos′ = −sin, no order of derivative needs the phases."""
    features, grad, x_upcast, b_upcast = upcast_all(features, grad, x, b)
    (sin, cos), (grad_sin, grad_cos) = _split_sin_cos(features), _split_sin_cos(grad)
    grad_phases = grad_sin * cos - grad_cos * sin
    return (
        (grad_phases @ b_upcast.T * scale).to(x.dtype) if needs[0] else None,
        (as_matrix(x_upcast).T @ as_matrix(grad_phases) * scale).to(b.dtype) if needs[1] else None,
    )


@without_autocast
def attach_derivatives(features: Tensor, x: Tensor, b: Tensor, scale: float) -> Tensor:
    """Make detached `features` differentiable, by rotating them through `phases - phases.detach()`."""
    features_upcast, x, b = upcast_all(features, x, b)
    phases = x @ b * scale
    delta, (sin, cos) = phases - phases.detach(), _split_sin_cos(features_upcast)
    cos_delta, sin_delta = delta.cos(), delta.sin()
    rotated = [sin * cos_delta + cos * sin_delta, cos * cos_delta - sin * sin_delta]
    return torch.cat(rotated, -1).to(features.dtype)


def _split_sin_cos(features: Tensor) -> tuple[Tensor, ...]:
    return features.view(*features.shape[:-1], 2, features.shape[-1] // 2).unbind(-2)
