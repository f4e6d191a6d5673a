from torch import Tensor

from fusewright.ops.sinkhorn import sinkhorn
from fusewright.runtime.spec import Spec, Workload


def eager(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    matrix = logits.softmax(-1) + eps
    matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


SPEC = Spec(
    sinkhorn,
    dims=("matrices", "streams"),
    inputs=lambda random, matrices, n: (random(matrices, n, n, scale=2.0),),
    cases=((3, 1), (1, 8), (7, 3), (17, 16), (70, 4)),
    workloads=(Workload((8192, 4)), Workload((8192, 4), backward=True)),
    cost=lambda itemsize, matrices, n: (2 * itemsize * matrices * n * n, 0),
    eager=eager,
    differentiable=True,
)
