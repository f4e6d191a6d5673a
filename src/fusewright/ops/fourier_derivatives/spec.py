import math

import torch
from torch import Tensor

from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, b: Tensor, *layers: Tensor) -> tuple[Tensor, ...]:
    """The recurrence as one would write it for speed: plain float32 phases, and one product a layer."""
    first, first_bias, hidden, hidden_bias, last, last_bias = layers
    rates, d = 2 * math.pi * b, len(b)
    phases = (x[..., None] * rates).sum(-2)
    sin, cos, rates = phases.sin(), phases.cos(), torch.cat([rates, rates], -1)[:, None]
    h = torch.cat([sin, cos], -1)[None]
    j, k = rates * torch.cat([cos, -sin], -1), -rates * rates * h
    for weight, bias in [(first, first_bias), *zip(hidden, hidden_bias, strict=True)]:
        z, j, k = (torch.cat([h, j, k]) @ weight.T).split([1, d, d])
        h = (z + bias).tanh()
        slope = 1 - h * h
        j, k = slope * j, slope * k - 2 * h * slope * j * j
    return h[0] @ last.T + last_bias, (j @ last.T).permute(1, 2, 0), (k @ last.T).permute(1, 2, 0)


def inputs(
    random: Random, rows: int, d: int, frequencies: int, width: int, depth: int, outputs: int
) -> tuple[Tensor, ...]:
    return (
        random(rows, d),
        random(d, frequencies, scale=0.3),
        random.weight(width, 2 * frequencies),
        random(width, scale=0.3),
        random(depth - 1, width, width, scale=width**-0.5),
        random(depth - 1, width, scale=0.3),
        random.weight(outputs, width),
        random(outputs),
    )


def cost(
    size: int, rows: int, d: int, frequencies: int, width: int, depth: int, outputs: int
) -> tuple[int, int]:
    weights = width * (2 * frequencies + (depth - 1) * width + outputs)
    return size * (weights + rows * (d + outputs * (1 + 2 * d))), 2 * rows * (1 + 2 * d) * weights


SPEC = Spec(
    fourier_derivatives,
    dims=("rows", "inputs", "frequencies", "width", "depth", "outputs"),
    inputs=inputs,
    cases=((9, 1, 3, 12, 1, 1), (300, 1, 64, 64, 4, 2), (37, 2, 5, 20, 2, 3), (20, 4, 40, 128, 8, 1)),
    workloads=tuple(
        Workload(shape, dtype=torch.float32)
        for shape in ((65_536, 1, 64, 64, 4, 2), (16_384, 4, 64, 128, 8, 2))
    ),
    cost=cost,
    eager=eager,
    differentiable=True,
)
