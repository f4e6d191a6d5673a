import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.short_conv import short_conv
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, batch: int, tokens: int, channels: int, taps: int) -> tuple[Tensor, ...]:
    x, pre_gate, post_gate = (random(batch, tokens, channels) for _ in range(3))
    return x, random.weight(channels, taps), random(channels), pre_gate, post_gate


def eager(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    pre_gate: Tensor,
    post_gate: Tensor,
    activation: str | None = None,
) -> Tensor:
    channels, width = weight.shape
    out = F.conv1d((pre_gate * x).mT, weight[:, None], bias, padding=width - 1, groups=channels)
    out = out[..., : x.shape[1]].mT
    return post_gate * (out if activation is None else F.silu(out))


def cost(itemsize: int, batch: int, tokens: int, channels: int, taps: int) -> tuple[int, int]:
    return itemsize * channels * (4 * batch * tokens + taps + 1), 0


SPEC = Spec(
    short_conv,
    dims=("batch", "seq_len", "channels", "kernel_size"),
    inputs=inputs,
    cases=((1, 1, 3, 1), (2, 33, 130, 4), (2, 5, 24, 3), (1, 70, 16, 8)),
    workloads=(Workload((1, 8192, 2048, 3)), Workload((1, 128, 2048, 3))),
    cost=cost,
    eager=eager,
    options={"activation": "silu"},
)
