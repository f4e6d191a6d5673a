from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.runtime.layout import upcast, upcast_all


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = upcast(x)
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, carried: Tensor | None, eps: float, for_weight: bool
) -> tuple[Tensor, Tensor]:
    wide, grad = upcast_all(x, grad)
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed, weighted = wide * scale, grad if weight is None else grad * weight
    grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    grad_x = (grad_x if carried is None else grad_x + carried).to(x.dtype)
    if weight is None or not for_weight:
        return grad_x, x.new_empty(0)
    return grad_x, as_matrix(grad * normed).sum(0).to(weight.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total
