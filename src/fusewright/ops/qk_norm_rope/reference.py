from torch import Tensor

from fusewright.ops.rms_norm.reference import gradients as norm_gradients
from fusewright.ops.rms_norm.reference import rms_norm
from fusewright.ops.rope.reference import gradients as rope_gradients
from fusewright.ops.rope.reference import rope


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return rope(rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps), cos, sin)


def gradients(
    grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    grad_q, grad_k = rope_gradients(grad_q, grad_k, cos, sin)
    grad_q, grad_q_weight = norm_gradients(grad_q, q, q_weight, None, eps, True)
    grad_k, grad_k_weight = norm_gradients(grad_k, k, k_weight, None, eps, True)
    return grad_q, grad_k, grad_q_weight, grad_k_weight
