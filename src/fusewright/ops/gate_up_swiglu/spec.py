from torch import Tensor

from fusewright.ops.gate_up_swiglu import gate_up_swiglu, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, width: int, hidden: int) -> tuple[Tensor, ...]:
    return random(rows, width), random.weight(hidden, width), random.weight(hidden, width)


def cost(size: int, rows: int, width: int, hidden: int) -> tuple[int, int]:
    return size * (rows * width + hidden * (2 * width + rows)), 4 * rows * width * hidden


SPEC = Spec(
    gate_up_swiglu,
    dims=("rows", "width", "hidden"),
    inputs=inputs,
    cases=((1, 600, 77), (2, 600, 77), (16, 600, 77), (17, 100, 77), (131, 100, 77)),
    workloads=(Workload((1, 1536, 8960), targets={"loop": 1.5, "device": 1.0}), Workload((8, 1536, 8960))),
    cost=cost,
    eager=reference.gate_up_swiglu,
    differentiable=True,
)
