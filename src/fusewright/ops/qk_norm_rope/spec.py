import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.rope import spec as rope
from fusewright.runtime.spec import Random, Spec, Workload


def eager(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    q, k = F.rms_norm(q, q_weight.shape, q_weight, 1e-6), F.rms_norm(k, k_weight.shape, k_weight, 1e-6)
    return rope.SPEC.eager(q, k, cos, sin)


def inputs(random: Random, *shape: int) -> tuple[Tensor, ...]:
    q, k, cos, sin = rope.inputs(random, *shape)
    return q, k, *[random(q.shape[-1], mean=1.0, scale=0.3) for _ in range(2)], cos, sin


SPEC = Spec(
    qk_norm_rope,
    dims=rope.SPEC.dims,
    inputs=inputs,
    cases=((1, 1, 1, 1, 8, 8), *rope.SPEC.cases[1:]),
    workloads=tuple(Workload((4, 16, 8, 2048, 128, 128), backward=backward) for backward in (False, True)),
    cost=rope.cost,
    eager=eager,
    differentiable=True,
    constants=(4, 5),
    with_backward=5 / 2,
)
