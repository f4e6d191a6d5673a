import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.swiglu_mlp import swiglu_mlp
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, num_tokens: int, hidden_size: int, intermediate_size: int) -> tuple[Tensor, ...]:
    weights = (
        random.weight(intermediate_size, hidden_size),
        random.weight(intermediate_size, hidden_size),
        random.weight(hidden_size, intermediate_size),
    )
    return random(num_tokens, hidden_size), *weights


SPEC = Spec(
    swiglu_mlp,
    dims=("tokens", "hidden_size", "intermediate_size"),
    inputs=inputs,
    cases=((2, 4, 5), (37, 50, 70), (70, 40, 200), (5, 136, 72)),
    workloads=(Workload((8192, 1536, 8960), backward=True),),
    cost=lambda itemsize, num_tokens, hidden_size, intermediate_size: (
        itemsize * hidden_size * (2 * num_tokens + 3 * intermediate_size),
        6 * num_tokens * hidden_size * intermediate_size,
    ),
    eager=lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
    differentiable=True,
)
