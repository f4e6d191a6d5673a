import math

import torch
from torch import Tensor

from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, b: Tensor, *layers: Tensor, hessian: bool = False) -> tuple[Tensor, ...]:
    """The recurrence as fast eager PyTorch: plain float32 phases, one GEMM per layer, and no pair twice."""
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, last_bias = layers
    omega, axes = 2 * math.pi * b, range(len(b))
    pairs = [(i, j) for i in axes for j in axes[i:]]

    def square(d1: Tensor) -> Tensor:
        return torch.stack([d1[i] * d1[j] for i, j in pairs]) if hessian else d1 * d1

    phases = (x[..., None] * omega).sum(-2)
    sin, cos, omega = phases.sin(), phases.cos(), torch.cat([omega, omega], -1)[:, None]
    h = torch.cat([sin, cos], -1)[None]
    d1, d2 = omega * torch.cat([cos, -sin], -1), -square(omega) * h
    for weight, bias in [(first_weight, first_bias), *zip(hidden_weight, hidden_bias, strict=True)]:
        z, d1, d2 = (torch.cat([h, d1, d2]) @ weight.T).split([1, len(d1), len(d2)])
        h = (z + bias).tanh()
        act_d1 = 1 - h * h
        d1, d2 = act_d1 * d1, act_d1 * d2 - 2 * h * act_d1 * square(d1)
    u = h[0] @ last_weight.T + last_bias
    du, d2u = (d1 @ last_weight.T).permute(1, 2, 0), (d2 @ last_weight.T).permute(1, 2, 0)
    if hessian:
        entries = [d2u[..., pairs.index((min(i, j), max(i, j)))] for i in axes for j in axes]
        d2u = torch.stack(entries, -1).unflatten(-1, (len(b), len(b)))
    return u, du, d2u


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
    dims=("points", "inputs", "frequencies", "hidden_size", "depth", "outputs"),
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
