from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.runtime.layout import upcast, upcast_all


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x_fp32 = upcast(x)
    xhat = x_fp32 * (x_fp32.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (xhat if weight is None else xhat * weight).to(x.dtype)


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    grad_residual: Tensor | None,
    eps: float,
    needs_grad_weight: bool,
) -> tuple[Tensor, Tensor]:
    x_fp32, grad = upcast_all(x, grad)
    rstd = (x_fp32.square().mean(-1, keepdim=True) + eps).rsqrt()
    xhat, wdy = x_fp32 * rstd, grad if weight is None else grad * weight
    grad_x = rstd * (wdy - xhat * (wdy * xhat).mean(-1, keepdim=True))
    grad_x = (grad_x if grad_residual is None else grad_x + grad_residual).to(x.dtype)
    if weight is None or not needs_grad_weight:
        return grad_x, x.new_empty(0)
    return grad_x, as_matrix(grad * xhat).sum(0).to(weight.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    residual_out = x + residual
    return rms_norm(residual_out, weight, eps), residual_out
