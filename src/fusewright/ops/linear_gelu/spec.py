import torch.nn.functional as F

from fusewright.ops.linear_gelu import linear_gelu
from fusewright.runtime.spec import Spec, Workload


def cost(itemsize: int, M: int, K: int, N: int) -> tuple[int, int]:
    return itemsize * (M * K + N * (K + 1 + M)), 2 * M * K * N


SPEC = Spec(
    linear_gelu,
    dims=("tokens", "in_features", "out_features"),
    inputs=lambda random, M, K, N: (random(M, K, scale=2.0), random.weight(N, K), random(N)),
    cases=((1, 600, 77), (16, 600, 77), (17, 100, 150), (1100, 64, 150)),
    workloads=(
        Workload((8192, 768, 3072)),
        Workload((8192, 768, 3072), backward=True, forced=False),
    ),
    cost=cost,
    eager=lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
    differentiable=True,
)
