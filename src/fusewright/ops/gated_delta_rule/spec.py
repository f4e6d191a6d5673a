import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.gated_delta_rule import gated_delta_rule, reference
from fusewright.runtime.layout import upcast
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(
    random: Random, batch: int, tokens: int, k_heads: int, v_heads: int, k_dim: int, v_dim: int
) -> tuple[Tensor, ...]:
    return (
        random(batch, tokens, k_heads, k_dim),
        random(batch, tokens, k_heads, k_dim),
        random(batch, tokens, v_heads, v_dim),
        -F.softplus(upcast(random(batch, tokens, v_heads, mean=-4.0, scale=2.0))),
        random(batch, tokens, v_heads).sigmoid(),
        upcast(random(batch, v_heads, k_dim, v_dim)),
    )


def cost(
    itemsize: int, batch: int, tokens: int, k_heads: int, v_heads: int, k_dim: int, v_dim: int
) -> tuple[int, int]:
    """The FLOPs are the recurrence's: two reads of the state and one update for each token."""
    token_bytes = itemsize * (2 * k_heads * k_dim + v_heads * (2 * v_dim + 1)) + 4 * v_heads
    state = v_heads * k_dim * v_dim
    return batch * (tokens * token_bytes + 8 * state), 6 * batch * tokens * state


SPEC = Spec(
    gated_delta_rule,
    dims=("batch", "seq_len", "k_heads", "v_heads", "k_dim", "v_dim"),
    inputs=inputs,
    cases=((1, 1, 1, 1, 3, 5), (2, 33, 2, 4, 16, 8), (1, 20, 1, 2, 24, 20), (1, 131, 1, 1, 128, 128)),
    workloads=(Workload((1, 2048, 16, 32, 128, 128)), Workload((64, 128, 16, 16, 128, 128))),
    cost=cost,
    eager=reference.gated_delta_rule,
)
