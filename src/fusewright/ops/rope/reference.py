import torch
from torch import Tensor


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos[:, None], sin[:, None]), _rotated(k, cos[:, None], sin[:, None])


def gradients(grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The op is linear in q and k, so this is its transpose."""
    return rope(grad_q, grad_k, cos, -sin.roll(sin.shape[-1] // 2, -1))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    end = cos.shape[-1]
    turned = torch.cat((-x[..., end // 2 : end], x[..., : end // 2]), -1)
    rotated = (x[..., :end] * cos + turned * sin).to(x.dtype)
    return rotated if end == x.shape[-1] else torch.cat((rotated, x[..., end:]), -1)
