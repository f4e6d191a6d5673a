import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.layout import upcast


def short_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, pre_gate: Tensor | None, post_gate: Tensor | None,
    activation: str | None,
) -> Tensor:  # fmt: skip
    gated = upcast(x) if pre_gate is None else upcast(x) * pre_gate
    out = convolve(F.pad(gated, (0, 0, weight.shape[1] - 1, 0)), weight, bias)
    out = out if activation is None else F.silu(out)
    return (out if post_gate is None else out * post_gate).to(x.dtype)


def convolve(padded: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`padded[..., tokens, channels]` begins with `width - 1` earlier tokens, which get no output."""
    taps = weight.T.contiguous().to(padded.dtype)
    count = padded.shape[-2] - len(taps) + 1
    out = padded[..., :count, :] * taps[0]
    for index in range(1, len(taps)):
        out = out.addcmul(padded[..., index : index + count, :], taps[index])
    return out if bias is None else out + bias
