import math

import torch
from torch import Tensor

from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, b: Tensor, *layers: Tensor) -> tuple[Tensor, ...]:
    """The recurrence as fast eager PyTorch: plain float32 phases, and one GEMM per layer."""
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, last_bias = layers
    omega, in_features = 2 * math.pi * b, len(b)
    phases = (x[..., None] * omega).sum(-2)
    sin, cos, omega = phases.sin(), phases.cos(), torch.cat([omega, omega], -1)[:, None]
    h = torch.cat([sin, cos], -1)[None]
    d1, d2 = omega * torch.cat([cos, -sin], -1), -omega * omega * h
    for weight, bias in [(first_weight, first_bias), *zip(hidden_weight, hidden_bias, strict=True)]:
        z, d1, d2 = (torch.cat([h, d1, d2]) @ weight.T).split([1, in_features, in_features])
        h = (z + bias).tanh()
        act_d1 = 1 - h * h
        d1, d2 = act_d1 * d1, act_d1 * d2 - 2 * h * act_d1 * d1 * d1
    u = h[0] @ last_weight.T + last_bias
    return u, (d1 @ last_weight.T).permute(1, 2, 0), (d2 @ last_weight.T).permute(1, 2, 0)


def inputs(
    random: Random, rows: int, in_features: int, num_freqs: int, hidden_size: int, depth: int,
    out_features: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    return (
        random(rows, in_features),
        random(in_features, num_freqs, scale=0.3),
        random.weight(hidden_size, 2 * num_freqs),
        random(hidden_size, scale=0.3),
        random(depth - 1, hidden_size, hidden_size, scale=hidden_size**-0.5),
        random(depth - 1, hidden_size, scale=0.3),
        random.weight(out_features, hidden_size),
        random(out_features),
    )


def cost(
    itemsize: int,
    rows: int,
    in_features: int,
    num_freqs: int,
    hidden_size: int,
    depth: int,
    out_features: int,
) -> tuple[int, int]:
    num_weights = hidden_size * (2 * num_freqs + (depth - 1) * hidden_size + out_features)
    jet_size = 1 + 2 * in_features
    num_bytes = itemsize * (num_weights + rows * (in_features + out_features * jet_size))
    return num_bytes, 2 * rows * jet_size * num_weights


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
