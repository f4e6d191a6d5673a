import torch
from torch import Tensor


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotate(q, cos[:, None], sin[:, None]), _rotate(k, cos[:, None], sin[:, None])


def gradients(grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The op is linear in q and k, so this is its transpose."""
    return rope(grad_q, grad_k, cos, -sin.roll(sin.shape[-1] // 2, -1))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotary_dim = cos.shape[-1]
    rotate_half = torch.cat((-x[..., rotary_dim // 2 : rotary_dim], x[..., : rotary_dim // 2]), -1)
    rotated = (x[..., :rotary_dim] * cos + rotate_half * sin).to(x.dtype)
    return rotated if rotary_dim == x.shape[-1] else torch.cat((rotated, x[..., rotary_dim:]), -1)
