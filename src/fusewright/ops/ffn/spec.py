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


def inputs(random: Random, rows: int, width: int, hidden: int) -> tuple[Tensor, ...]:
    return (
        random(rows, width),
        random.weight(hidden, width),
        random(hidden),
        random.weight(width, hidden),
        random(width),
    )


def cost(size: int, rows: int, width: int, hidden: int) -> tuple[int, int]:
    return 2 * size * width * (rows + hidden), 4 * rows * width * hidden


SMALL, LARGE = (512, 128, 512), (262_144, 128, 512)

SPEC = Spec(
    ffn,
    dims=("rows", "width", "hidden"),
    inputs=inputs,
    cases=((1, 1, 1), (37, 50, 70), (40, 128, 192), (20, 256, 40), (20, 257, 40), (300, 100, 130)),
    workloads=(
        *[
            Workload(SMALL, dtype=dtype, module=module, targets={"loop": 4.0, "device": 1.0})
            for dtype in (torch.bfloat16, torch.float32)
            for module in (False, True)
        ],
        Workload(SMALL, backward=True),
        Workload(LARGE, options={"activation": "gelu_tanh"}, targets={"device": 3.0}),
        Workload(LARGE, targets={"device": 2.2}),
        Workload(LARGE, backward=True, targets={"device": 1.6, "memory": 2.0}),
        *[
            Workload((8192, width, 4 * width), backward=backward, forced=False, targets={"device": 0.97})
            for width in (768, 4096)
            for backward in (False, True)
        ],
    ),
    cost=cost,
    eager=eager,
    differentiable=True,
)
