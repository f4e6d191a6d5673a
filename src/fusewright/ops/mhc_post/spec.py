from torch import Tensor

from fusewright.ops.mhc_post import mhc_post
from fusewright.runtime.layout import upcast
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    # Multiply and sum, which torch.compile fuses. It would send this thin matmul to cuBLAS.
    mixed = (comb[..., None] * x[..., None, :]).sum(-3)
    return (mixed + post[..., None] * y[..., None, :]).to(x.dtype)


def inputs(random: Random, num_tokens: int, n: int, hidden_size: int) -> tuple[Tensor, ...]:
    post, comb = upcast(random(num_tokens, n)), upcast(random(num_tokens, n, n))
    return random(num_tokens, n, hidden_size), random(num_tokens, hidden_size), post, comb


SPEC = Spec(
    mhc_post,
    dims=("tokens", "streams", "hidden_size"),
    inputs=inputs,
    cases=((1, 1, 1), (5, 16, 24), (37, 3, 50), (3, 2, 1100), (70, 4, 128)),
    workloads=(Workload((8192, 4, 4096)),),
    cost=lambda itemsize, num_tokens, n, hidden_size: (itemsize * num_tokens * (2 * n + 1) * hidden_size, 0),
    eager=eager,
    differentiable=True,
)
