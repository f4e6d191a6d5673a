import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.linear_cross_entropy import linear_cross_entropy
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, num_tokens: int, hidden_size: int, vocab_size: int) -> tuple[Tensor, ...]:
    return (
        random(num_tokens, hidden_size),
        random.weight(vocab_size, hidden_size),
        random.labels(num_tokens, vocab_size),
    )


SPEC = Spec(
    linear_cross_entropy,
    dims=("tokens", "hidden_size", "vocab_size"),
    inputs=inputs,
    cases=((2, 3, 2), (300, 24, 10), (7, 50, 333), (3, 16, 9000)),
    workloads=(Workload((8192, 1536, 151_936), backward=True),),
    cost=lambda itemsize, num_tokens, hidden_size, vocab_size: (
        itemsize * hidden_size * (num_tokens + vocab_size),
        2 * num_tokens * hidden_size * vocab_size,
    ),
    eager=lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
    differentiable=True,
)
