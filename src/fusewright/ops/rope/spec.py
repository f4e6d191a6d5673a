from torch import Tensor

from fusewright.ops.rope import reference, rope
from fusewright.runtime.spec import Random, Spec, memory_bound


def inputs(
    random: Random, batch: int, heads: int, kv: int, tokens: int, d: int, r: int
) -> tuple[Tensor, ...]:
    angles = random(1, tokens, r, scale=3.0)
    q, k = (random(batch, tokens, count, d).transpose(1, 2) for count in (heads, kv))
    return q, k, angles.cos(), angles.sin()


def cost(size: int, batch: int, heads: int, kv: int, tokens: int, d: int, r: int) -> tuple[int, int]:
    return 2 * size * tokens * (batch * (heads + kv) * d + r), 0


SPEC = Spec(
    rope,
    dims=("batch", "heads", "kv_heads", "tokens", "channels", "rotated"),
    inputs=inputs,
    cases=((1, 1, 1, 1, 2, 2), (2, 19, 3, 5, 80, 80), (2, 4, 2, 3, 64, 24)),
    workloads=memory_bound(large=(8, 32, 8, 4096, 128, 128), small=(1, 32, 8, 512, 128, 128)),
    cost=cost,
    eager=reference.rope,
    differentiable=True,
    constants=(2, 3),
    with_backward=2,
)
