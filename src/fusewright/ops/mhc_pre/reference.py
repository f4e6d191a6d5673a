import torch
from torch import Tensor

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.mhc_post.reference import mix
from fusewright.ops.sinkhorn import reference as sinkhorn
from fusewright.runtime.layout import cast_grads_or_empty, upcast_all, without_autocast


@without_autocast
def mhc_pre(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, ...]:
    """post, comb, collapsed, and the per-token `stats` saved for backward: z, pre and rstd = 1 / rms."""
    n, dtype = x.shape[-2], x.dtype
    x, fn, scale, base = upcast_all(x, fn, scale, base)
    flat = x.flatten(-2)
    rstd = (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    z = flat @ fn.T * rstd
    pre_logits, post_logits, comb_logits = (z * _expand_scale(scale, n) + base).split([n, n, n * n], -1)
    pre = pre_logits.sigmoid() + eps
    comb = sinkhorn.sinkhorn(comb_logits.unflatten(-1, (n, n)), iters, eps)
    collapsed = (pre[..., None] * x).sum(-2).to(dtype)
    return 2 * post_logits.sigmoid(), comb, collapsed, torch.cat([z, pre, rstd], -1).detach()


@without_autocast
def gradients(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    stats: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
    grad_collapsed: Tensor,
    grad_residual: Tensor | None,
    residual_comb: Tensor | None,
    iters: int,
    eps: float,
    needs_grad_x: bool,
    needs_grad_fn: bool,
) -> tuple[Tensor, ...]:
    inputs, n = (x, fn, scale, base), x.shape[-2]
    x, fn, scale, base, grad_collapsed = upcast_all(*inputs, grad_collapsed[..., None, :])
    z, pre, rstd = stats.split([n * (n + 2), n, 1], -1)
    gate_logits, comb_logits = (z * _expand_scale(scale, n) + base).split([2 * n, n * n], -1)
    grad_gates = torch.cat([(x * grad_collapsed).sum(-1), 2 * grad_post], -1)
    grad_gate_logits = grad_gates * gate_logits.sigmoid() * (-gate_logits).sigmoid()
    grad_comb_logits = sinkhorn.gradient(grad_comb, comb_logits.unflatten(-1, (n, n)), iters, eps)
    grad_logits = torch.cat([grad_gate_logits, grad_comb_logits.flatten(-2)], -1)
    grad_scale = torch.stack([section.sum() for section in (grad_logits * z).split([n, n, n * n], -1)])

    flat, grad_proj = x.flatten(-2), grad_logits * _expand_scale(scale, n) * rstd
    norm_coef = (grad_proj * z).sum(-1, keepdim=True) * rstd / flat.shape[-1]
    grad_x = (grad_proj @ fn - norm_coef * flat).view(x.shape) + pre[..., None] * grad_collapsed
    if grad_residual is not None:
        grad_x = grad_x + (grad_residual if residual_comb is None else mix(residual_comb, grad_residual))
    grads = (grad_x, as_matrix(grad_proj).T @ as_matrix(flat), grad_scale, as_matrix(grad_logits).sum(0))
    return cast_grads_or_empty(grads, inputs, (needs_grad_x, needs_grad_fn, True, True))


def _expand_scale(scale: Tensor, n: int) -> Tensor:
    return torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)])
