import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import ops
from fusewright.ops.linear_gelu.reference import ACTIVATIONS
from fusewright.runtime.spec import Random, Spec, Workload


def ffn(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: str = "gelu") -> Tensor:
    return ops.ffn(x, w1, b1, w2, b2, residual=x, activation=activation)


def eager(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: str = "gelu") -> Tensor:
    return x + F.linear(ACTIVATIONS[activation](F.linear(x, w1, b1)), w2, b2)


def inputs(random: Random, num_tokens: int, hidden_size: int, intermediate_size: int) -> tuple[Tensor, ...]:
    return (
        random(num_tokens, hidden_size),
        random.weight(intermediate_size, hidden_size),
        random(intermediate_size),
        random.weight(hidden_size, intermediate_size),
        random(hidden_size),
    )


def cost(itemsize: int, num_tokens: int, hidden_size: int, intermediate_size: int) -> tuple[int, int]:
    num_bytes = 2 * itemsize * hidden_size * (num_tokens + intermediate_size)
    return num_bytes, 4 * num_tokens * hidden_size * intermediate_size


SMALL, LARGE = (512, 128, 512), (262_144, 128, 512)

SPEC = Spec(
    ffn,
    dims=("tokens", "hidden_size", "intermediate_size"),
    inputs=inputs,
    cases=((1, 1, 1), (37, 50, 70), (40, 128, 192), (20, 256, 40), (20, 257, 40), (300, 100, 130)),
    workloads=(
        *[
            Workload(SMALL, dtype=dtype, module=module)
            for dtype in (torch.bfloat16, torch.float32)
            for module in (False, True)
        ],
        Workload(SMALL, backward=True),
        Workload(SMALL, dtype=torch.float32, backward=True),
        Workload(LARGE, options={"activation": "gelu_tanh"}),
        Workload(LARGE),
        Workload(LARGE, dtype=torch.float32),
        Workload(LARGE, backward=True),
        Workload(LARGE, dtype=torch.float32, backward=True),
        *[
            Workload((8192, size, 4 * size), backward=backward, forced=False)
            for size in (768, 4096)
            for backward in (False, True)
        ],
    ),
    cost=cost,
    eager=eager,
    differentiable=True,
)
