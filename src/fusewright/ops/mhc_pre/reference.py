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
    """post, comb, collapsed, and a record of each token for the backward pass: z, pre and 1 / rms."""
    n, dtype = x.shape[-2], x.dtype
    x, fn, scale, base = upcast_all(x, fn, scale, base)
    flat = x.flatten(-2)
    inverse_rms = (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    z = flat @ fn.T * inverse_rms
    for_pre, for_post, for_comb = (z * _per_column(scale, n) + base).split([n, n, n * n], -1)
    pre = for_pre.sigmoid() + eps
    comb = sinkhorn.sinkhorn(for_comb.unflatten(-1, (n, n)), iters, eps)
    collapsed = (pre[..., None] * x).sum(-2).to(dtype)
    return 2 * for_post.sigmoid(), comb, collapsed, torch.cat([z, pre, inverse_rms], -1).detach()


@without_autocast
def gradients(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    record: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
    grad_collapsed: Tensor,
    carried: Tensor | None,
    mixer: Tensor | None,
    iters: int,
    eps: float,
    for_x: bool,
    for_fn: bool,
) -> tuple[Tensor, ...]:
    args, n = (x, fn, scale, base), x.shape[-2]
    x, fn, scale, base, grad_collapsed = upcast_all(*args, grad_collapsed[..., None, :])
    z, pre, inverse_rms = record.split([n * (n + 2), n, 1], -1)
    gates, logits = (z * _per_column(scale, n) + base).split([2 * n, n * n], -1)
    grad_gates = (
        torch.cat([(x * grad_collapsed).sum(-1), 2 * grad_post], -1) * gates.sigmoid() * (-gates).sigmoid()
    )
    grad_logits = sinkhorn.gradient(grad_comb, logits.unflatten(-1, (n, n)), iters, eps)
    grad_sums = torch.cat([grad_gates, grad_logits.flatten(-2)], -1)
    grad_scale = torch.stack([part.sum() for part in (grad_sums * z).split([n, n, n * n], -1)])

    flat, slopes = x.flatten(-2), grad_sums * _per_column(scale, n) * inverse_rms
    pull = (slopes * z).sum(-1, keepdim=True) * inverse_rms / flat.shape[-1]
    grad_x = (slopes @ fn - pull * flat).view(x.shape) + pre[..., None] * grad_collapsed
    if carried is not None:
        grad_x = grad_x + (carried if mixer is None else mix(mixer, carried))
    found = (grad_x, as_matrix(slopes).T @ as_matrix(flat), grad_scale, as_matrix(grad_sums).sum(0))
    return cast_grads_or_empty(found, args, (for_x, for_fn, True, True))


def _per_column(scale: Tensor, n: int) -> Tensor:
    return torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)])
