import math

import torch
from torch import Tensor

from fusewright.ops.fourier_features import fourier_features
from fusewright.runtime.spec import Spec, Workload


def eager(x: Tensor, b: Tensor) -> Tensor:
    phases = x @ b * (2 * math.pi)
    return torch.cat([phases.sin(), phases.cos()], -1)


SPEC = Spec(
    fourier_features,
    dims=("points", "inputs", "frequencies"),
    inputs=lambda random, rows, d, frequencies: (random(rows, d), random(d, frequencies, scale=30.0)),
    cases=((1, 1, 1), (9, 17, 130), (37, 3, 50), (300, 2, 64)),
    workloads=(
        Workload((100, 1, 64), dtype=torch.float32),
        Workload((2**20, 1, 64), dtype=torch.float32),
        Workload((2**20, 3, 64), dtype=torch.float32),
    ),
    cost=lambda itemsize, rows, d, frequencies: (itemsize * rows * (d + 2 * frequencies), 0),
    eager=eager,
    differentiable=True,
)
