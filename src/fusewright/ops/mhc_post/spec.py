from torch import Tensor

from fusewright.ops.mhc_post import mhc_post
from fusewright.runtime.layout import upcast
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    # As a sum of products, which torch.compile fuses. It leaves a matrix product this thin to cuBLAS.
    mixed = (comb[..., None] * x[..., None, :]).sum(-3)
    return (mixed + post[..., None] * y[..., None, :]).to(x.dtype)


def inputs(random: Random, tokens: int, n: int, width: int) -> tuple[Tensor, ...]:
    weights = upcast(random(tokens, n)), upcast(random(tokens, n, n))
    return random(tokens, n, width), random(tokens, width), *weights


SPEC = Spec(
    mhc_post,
    dims=("tokens", "streams", "width"),
    inputs=inputs,
    cases=((1, 1, 1), (5, 16, 24), (37, 3, 50), (3, 2, 1100), (70, 4, 128)),
    workloads=(Workload((8192, 4, 4096)),),
    cost=lambda size, tokens, n, width: (size * tokens * (2 * n + 1) * width, 0),
    eager=eager,
    differentiable=True,
)
