from functools import partial

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attention import attention
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(
    random: Random, batch: int, num_heads: int, num_kv_heads: int, seqlen_q: int, seqlen_k: int, head_dim: int
) -> tuple[Tensor, ...]:
    sizes = ((seqlen_q, num_heads), (seqlen_k, num_kv_heads), (seqlen_k, num_kv_heads))
    return tuple(random(batch, seqlen, heads, head_dim).transpose(1, 2) for seqlen, heads in sizes)


def cost(
    itemsize: int, batch: int, num_heads: int, num_kv_heads: int, seqlen_q: int, seqlen_k: int, head_dim: int
) -> tuple[int, int]:
    unmasked_rows = min(seqlen_q, seqlen_k)
    num_scores = unmasked_rows * (2 * seqlen_k - unmasked_rows + 1) // 2  # under the causal mask
    nbytes = 2 * itemsize * batch * head_dim * (num_heads * seqlen_q + num_kv_heads * seqlen_k)
    return nbytes, 4 * batch * num_heads * head_dim * num_scores


def eager(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    attend = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    if q.shape[2] == k.shape[2]:
        return attend(is_causal=causal)
    return attend(q.new_ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool())


SPEC = Spec(
    attention,
    dims=("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim"),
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
