import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.swiglu_mlp import swiglu_mlp
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, width: int, hidden: int) -> tuple[Tensor, ...]:
    weights = random.weight(hidden, width), random.weight(hidden, width), random.weight(width, hidden)
    return random(rows, width), *weights


SPEC = Spec(
    swiglu_mlp,
    dims=("rows", "width", "hidden"),
    inputs=inputs,
    cases=((2, 4, 5), (37, 50, 70), (70, 40, 200), (5, 136, 72)),
    workloads=(Workload((8192, 1536, 8960), backward=True),),
    cost=lambda size, rows, width, hidden: (
        size * width * (2 * rows + 3 * hidden),
        6 * rows * width * hidden,
    ),
    eager=lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
    differentiable=True,
)
