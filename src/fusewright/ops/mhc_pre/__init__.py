"""The first half of a per-token hyper-connection: each token's mixing weights, and the branch's input."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.common.stream_checks import check_streams
from fusewright.ops.mhc_post.deferred import unpack_deferred
from fusewright.ops.mhc_pre import reference
from fusewright.ops.rms_norm import upcast_if_mixed
from fusewright.ops.sinkhorn import check_iters_and_eps
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("mhc_pre")


def mhc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `(post, comb, collapsed, streams)` for the streams `x[..., n, hidden_size]`.

    With v a token's flattened streams, z = (v @ fn.T) / sqrt(mean(v²) + norm_eps) is split into
    n, n and n² columns, and `base` likewise:

        pre = sigmoid(scale[0]·z₀ + base₀) + eps          collapsed = Σ_i pre[i]·x[i]
        post = 2·sigmoid(scale[1]·z₁ + base₁)             comb = sinkhorn(scale[2]·z₂ + base₂)

    `post` and `comb` are at least float32. `streams` is `x` passed through: pass it to `mhc_post`,
    and the streams' gradient is written once instead of being accumulated from two tensors.
    """
    if is_autocasting():
        fn, scale, base = (upcast_if_mixed(parameter, x) for parameter in (fn, scale, base))
    post, comb, collapsed, _, *streams = _op(x, fn, scale, base, iters, eps, norm_eps)
    return post, comb, collapsed, streams[0] if streams else x


def _check(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> None:
    n = check_streams(_checks, "x", x)
    _checks.matching("fn", fn, x, (n * (n + 2), n * x.shape[-1]), or_float32=True)
    _checks.matching("scale", scale, x, (3,), or_float32=True)
    _checks.matching("base", base, x, (n * (n + 2),), or_float32=True)
    check_iters_and_eps(_checks, iters, eps)
    _checks.number("norm_eps", norm_eps, 0)


def _backward(
    needs: Sequence[bool], grads: Sequence[Any], x: Tensor, fn: Tensor, scale: Tensor, base: Tensor,
    iters: int, eps: float, norm_eps: float, stats: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    needs_grad_x, needs_grad_fn = needs[:2]
    grad_post, grad_comb, grad_collapsed, _, *grad_streams = grads  # only eager calls return the streams
    leading, (n, hidden_size) = x.shape[:-2], x.shape[-2:]
    grad_outputs = (
        stats.new_zeros(*leading, n) if grad_post is None else grad_post,
        stats.new_zeros(*leading, n, n) if grad_comb is None else grad_comb,
        x.new_zeros(*leading, hidden_size) if grad_collapsed is None else grad_collapsed,
    )
    grad_residual, residual_comb = unpack_deferred(grad_streams[0] if grad_streams and needs_grad_x else None)
    options = iters, eps, needs_grad_x, needs_grad_fn
    grad_inputs = _gradients(x, fn, scale, base, stats, *grad_outputs, grad_residual, residual_comb, *options)
    return mask_grads(grad_inputs, needs)


# The fourth output is `stats`; see `reference.mhc_pre`.
_op = Op(
    "mhc_pre(Tensor x, Tensor fn, Tensor scale, Tensor base, int iters, float eps, float norm_eps)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.mhc_pre,
    backward=_backward,
    saved_outputs=(3,),
    returns_input=True,
)
# Later ops' gradient of the streams is `grad_residual`, or `residual_comb @ grad_residual` if deferred.
_gradients = Op(
    "mhc_pre_gradients(Tensor x, Tensor fn, Tensor scale, Tensor base, Tensor stats, Tensor grad_post,"
    " Tensor grad_comb, Tensor grad_collapsed, Tensor? grad_residual, Tensor? residual_comb, int iters,"
    " float eps, bool needs_grad_x, bool needs_grad_fn) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="mhc_pre.backward_plan:plan",
)
