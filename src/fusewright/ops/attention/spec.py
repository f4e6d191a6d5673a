from functools import partial

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attention import attention
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(
    random: Random, batch: int, heads: int, kv: int, queries: int, keys: int, d: int
) -> tuple[Tensor, ...]:
    sizes = ((queries, heads), (keys, kv), (keys, kv))
    return tuple(random(batch, tokens, count, d).transpose(1, 2) for tokens, count in sizes)


def cost(size: int, batch: int, heads: int, kv: int, queries: int, keys: int, d: int) -> tuple[int, int]:
    pairs = (seen := min(queries, keys)) * (2 * keys - seen + 1) // 2
    return 2 * size * batch * d * (heads * queries + kv * keys), 4 * batch * heads * d * pairs


def eager(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    attend = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    if q.shape[2] == k.shape[2]:
        return attend(is_causal=causal)
    return attend(q.new_ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool())


SPEC = Spec(
    attention,
    dims=("batch", "heads", "kv_heads", "queries", "keys", "channels"),
    inputs=inputs,
    cases=(
        (1, 1, 1, 1, 2, 16),
        (1, 2, 1, 150, 70, 80),
        (2, 2, 1, 19, 40, 64),
        (1, 1, 1, 70, 70, 256),
        (1, 8, 1, 190, 70, 16),
    ),
    workloads=(Workload((1, 32, 8, 512, 512, 128), forced=False),),
    cost=cost,
    eager=eager,
    options={"causal": True},
    differentiable=True,
    with_backward=3.5,
)
