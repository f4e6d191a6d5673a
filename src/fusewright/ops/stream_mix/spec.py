import torch
from torch import Tensor

from fusewright.ops.stream_mix import stream_mix
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, transformed: Tensor, h_res: Tensor, h_pre: Tensor, h_post: Tensor) -> Tensor:
    gathered = torch.einsum("ij,...ic->...jc", h_pre, transformed)
    return torch.einsum("im,...ic->...mc", h_res, x) + torch.einsum("jm,...jc->...mc", h_post, gathered)


def inputs(random: Random, num_tokens: int, n: int, hidden_size: int) -> tuple[Tensor, ...]:
    return (
        random(num_tokens, n, hidden_size),
        random(num_tokens, n, hidden_size),
        *[random.weight(n, n) for _ in range(3)],
    )


SMALL, LARGE = (16 * 128, 8, 64), (8 * 2048, 4, 1024)

SPEC = Spec(
    stream_mix,
    dims=("tokens", "streams", "hidden_size"),
    inputs=inputs,
    cases=((1, 1, 1), (5, 16, 24), (37, 3, 50), (3, 2, 1100), (200, 4, 128)),
    workloads=(
        Workload(SMALL, dtype=torch.float32),
        Workload(SMALL, dtype=torch.float32, backward=True),
        Workload(LARGE),
        Workload(LARGE, backward=True),
    ),
    cost=lambda itemsize, num_tokens, n, hidden_size: (3 * itemsize * num_tokens * n * hidden_size, 0),
    eager=eager,
    differentiable=True,
)
