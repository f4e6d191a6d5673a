from torch import Tensor

from fusewright.ops.rope import reference, rope
from fusewright.runtime.spec import Random, Spec, forward_and_backward


def inputs(
    random: Random,
    batch: int,
    num_heads: int,
    num_kv_heads: int,
    seq_len: int,
    head_dim: int,
    rotary_dim: int,
) -> tuple[Tensor, ...]:
    angles = random(1, seq_len, rotary_dim, scale=3.0)
    q, k = (random(batch, seq_len, heads, head_dim).transpose(1, 2) for heads in (num_heads, num_kv_heads))
    return q, k, angles.cos(), angles.sin()


def cost(
    itemsize: int, batch: int, num_heads: int, num_kv_heads: int, seq_len: int, head_dim: int, rotary_dim: int
) -> tuple[int, int]:
    return 2 * itemsize * seq_len * (batch * (num_heads + num_kv_heads) * head_dim + rotary_dim), 0


SPEC = Spec(
    rope,
    dims=("batch", "heads", "kv_heads", "seq_len", "head_dim", "rotary_dim"),
    inputs=inputs,
    cases=((1, 1, 1, 1, 2, 2), (2, 19, 3, 5, 80, 80), (2, 4, 2, 3, 64, 24)),
    workloads=forward_and_backward((8, 32, 8, 4096, 128, 128), (1, 32, 8, 512, 128, 128)),
    cost=cost,
    eager=reference.rope,
    differentiable=True,
    constants=(2, 3),
    with_backward=2,
)
