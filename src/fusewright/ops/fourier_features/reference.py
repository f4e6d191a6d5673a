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
    """For x and b. The features are each other's slopes, so no phase is needed, at any order."""
    features, grad, wide_x, wide_b = upcast_all(features, grad, x, b)
    (sin, cos), (for_sin, for_cos) = _halves(features), _halves(grad)
    for_phases = for_sin * cos - for_cos * sin
    return (
        (for_phases @ wide_b.T * scale).to(x.dtype) if needs[0] else None,
        (as_matrix(wide_x).T @ as_matrix(for_phases) * scale).to(b.dtype) if needs[1] else None,
    )


@without_autocast
def rotated(features: Tensor, x: Tensor, b: Tensor, scale: float) -> Tensor:
    """Give detached `features` their derivatives, by turning them through an angle whose value is 0."""
    wide, x, b = upcast_all(features, x, b)
    phases = x @ b * scale
    angle, (sin, cos) = phases - phases.detach(), _halves(wide)
    along, across = angle.cos(), angle.sin()
    return torch.cat([sin * along + cos * across, cos * along - sin * across], -1).to(features.dtype)


def _halves(features: Tensor) -> tuple[Tensor, ...]:
    return features.unflatten(-1, (2, features.shape[-1] // 2)).unbind(-2)
