from typing import Any

import torch
import torch.nn.functional as F

from fusewright.ops.dropout_add import dropout_add
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, width: int) -> tuple[Any, ...]:
    return random(rows, width), random(rows, width), torch.tensor(2**61 + 12_345, device=random.device), 0.25


SPEC = Spec(
    dropout_add,
    dims=("tokens", "hidden_size"),
    inputs=inputs,
    cases=((1, 1), (70, 77), (9, 600)),
    workloads=(Workload((8192, 4096)),),
    cost=lambda itemsize, rows, width: (3 * itemsize * rows * width, 0),
    eager=lambda y, residual, seed, p: residual + F.dropout(y, p),
    differentiable=True,
)
