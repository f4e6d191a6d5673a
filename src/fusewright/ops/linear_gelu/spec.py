import torch.nn.functional as F

from fusewright.ops.linear_gelu import linear_gelu
from fusewright.runtime.spec import Spec, Workload


def cost(size: int, rows: int, width: int, outputs: int) -> tuple[int, int]:
    return size * (rows * width + outputs * (width + 1 + rows)), 2 * rows * width * outputs


SPEC = Spec(
    linear_gelu,
    dims=("rows", "width", "outputs"),
    inputs=lambda random, rows, width, n: (
        random(rows, width, scale=2.0),
        random.weight(n, width),
        random(n),
    ),
    cases=((1, 600, 77), (16, 600, 77), (17, 100, 150), (1100, 64, 150)),
    workloads=(
        Workload((8192, 768, 3072), targets={"device": 1.0}),
        Workload((8192, 768, 3072), backward=True, forced=False),
    ),
    cost=cost,
    eager=lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
    differentiable=True,
)
