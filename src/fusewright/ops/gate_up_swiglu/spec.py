from torch import Tensor

from fusewright.ops.gate_up_swiglu import gate_up_swiglu, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, hidden_size: int, intermediate_size: int) -> tuple[Tensor, ...]:
    return (
        random(rows, hidden_size),
        random.weight(intermediate_size, hidden_size),
        random.weight(intermediate_size, hidden_size),
    )


def cost(itemsize: int, rows: int, hidden_size: int, intermediate_size: int) -> tuple[int, int]:
    return itemsize * (
        rows * hidden_size + intermediate_size * (2 * hidden_size + rows)
    ), 4 * rows * hidden_size * intermediate_size


SPEC = Spec(
    gate_up_swiglu,
    dims=("tokens", "hidden_size", "intermediate_size"),
    inputs=inputs,
    cases=((1, 600, 77), (2, 600, 77), (16, 600, 77), (17, 100, 77), (131, 100, 77)),
    workloads=(Workload((1, 1536, 8960)), Workload((8, 1536, 8960))),
    cost=cost,
    eager=reference.gate_up_swiglu,
    differentiable=True,
)
