import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.add_rms_norm import add_rms_norm
from fusewright.runtime.spec import Random, Spec, forward_and_backward


def eager(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual_out = x + residual
    return F.rms_norm(residual_out, weight.shape, weight, eps), residual_out


def inputs(random: Random, rows: int, width: int) -> tuple[Tensor, Tensor, Tensor, float]:
    return random(rows, width), random(rows, width), random(width, mean=1.0, scale=0.3), 1e-6


SPEC = Spec(
    add_rms_norm,
    dims=("tokens", "hidden_size"),
    inputs=inputs,
    cases=((1, 2), (300, 80), (3, 1536), (2, 16_385), (2, 8192)),
    workloads=forward_and_backward((32_768, 4096), (512, 4096)),
    cost=lambda itemsize, rows, width: (4 * itemsize * rows * width, 0),
    eager=eager,
    differentiable=True,
    with_backward=2,
)
