import torch
from torch import Tensor

from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


@without_autocast
def stream_mix(x: Tensor, transformed: Tensor, h_res: Tensor, h_pre: Tensor, h_post: Tensor) -> Tensor:
    dtype = x.dtype
    x, transformed, h_res, h_pre, h_post = upcast_all(x, transformed, h_res, h_pre, h_post)
    return (h_res.T @ x + (h_pre @ h_post).T @ transformed).to(dtype)


@without_autocast
def gradients(
    grad: Tensor, x: Tensor, transformed: Tensor, h_res: Tensor, h_pre: Tensor, h_post: Tensor,
    needs_grad_x: bool, needs_grad_transformed: bool, needs_grad_matrices: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    inputs = x, transformed, h_res, h_pre, h_post
    grad, x, transformed, h_res, h_pre, h_post = upcast_all(grad, *inputs)
    grad_res, grad_pre_post = (torch.einsum("...ic,...mc->im", streams, grad) for streams in (x, transformed))
    grads = (h_res @ grad, h_pre @ h_post @ grad, grad_res, grad_pre_post @ h_post.T, h_pre.T @ grad_pre_post)
    needs = (needs_grad_x, needs_grad_transformed, *[needs_grad_matrices] * 3)
    return cast_grads_or_empty(grads, inputs, needs)
