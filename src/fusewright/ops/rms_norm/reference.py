from torch import Tensor

from fusewright.runtime.layout import widened


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = widened(x)
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)
