import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.mhc_pre import mhc_pre
from fusewright.ops.sinkhorn.spec import eager as sinkhorn
from fusewright.runtime.layout import upcast
from fusewright.runtime.spec import Random, Spec, Workload


def eager(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6) -> tuple[Tensor, ...]:
    # The GEMM is in fn's dtype. With a 16-bit fn that is faster, and less accurate than the op.
    n, flat = x.shape[-2], x.flatten(-2)
    z = F.linear(flat.to(fn.dtype), fn).float() * (flat.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    pre = (z[..., :n] * scale[0] + base[:n]).sigmoid() + eps
    post = 2 * (z[..., n : 2 * n] * scale[1] + base[n : 2 * n]).sigmoid()
    comb = sinkhorn((z[..., 2 * n :] * scale[2] + base[2 * n :]).unflatten(-1, (n, n)))
    return post, comb, (pre[..., None] * x).sum(-2).to(x.dtype), x


def inputs(random: Random, num_tokens: int, n: int, hidden_size: int) -> tuple[Tensor, ...]:
    num_logits = n * (n + 2)
    scale, base = upcast(random(3, scale=0.2, mean=1.0)), upcast(random(num_logits))
    return (
        random(num_tokens, n, hidden_size, scale=2.0),
        random.weight(num_logits, n * hidden_size),
        scale,
        base,
    )


def cost(itemsize: int, num_tokens: int, n: int, hidden_size: int) -> tuple[int, int]:
    return itemsize * num_tokens * (n + 1) * hidden_size, 2 * num_tokens * n * hidden_size * n * (n + 2)


SPEC = Spec(
    mhc_pre,
    dims=("tokens", "streams", "hidden_size"),
    inputs=inputs,
    cases=((2, 1, 3), (5, 9, 24), (37, 3, 50), (3, 2, 600), (70, 4, 64)),
    workloads=(Workload((8192, 4, 4096)),),
    cost=cost,
    eager=eager,
    differentiable=True,
)
