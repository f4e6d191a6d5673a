"""The first half of a per-token hyper-connection: each token's mixing weights, and the branch's input."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.common.stream_checks import check_streams
from fusewright.ops.mhc_post.deferred import factors
from fusewright.ops.mhc_pre import reference
from fusewright.ops.sinkhorn import check_steps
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
    """Return `(post, comb, collapsed, streams)` for the streams `x[..., n, width]`.

    With v a token's streams laid end to end, z = (v @ fn.T) / sqrt(mean(v²) + norm_eps) is split into
    n, n and n² columns, and `base` likewise:

        pre = sigmoid(scale[0]·z₀ + base₀) + eps          collapsed = Σ_i pre[i]·x[i]
        post = 2·sigmoid(scale[1]·z₁ + base₁)             comb = sinkhorn(scale[2]·z₂ + base₂)

    `post` and `comb` are at least float32. `streams` is `x` passed through: give that to `mhc_post`,
    and the streams' gradient is written once instead of being summed from two.
    """
    post, comb, collapsed, _, *passed = _op(x, fn, scale, base, iters, eps, norm_eps)
    return post, comb, collapsed, passed[0] if passed else x


def _check(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> None:
    n = check_streams(_checks, "x", x)
    _checks.matching("fn", fn, x, (n * (n + 2), n * x.shape[-1]), or_float32=True)
    _checks.matching("scale", scale, x, (3,), or_float32=True)
    _checks.matching("base", base, x, (n * (n + 2),), or_float32=True)
    check_steps(_checks, iters, eps)
    _checks.number("norm_eps", norm_eps, 0)


def _backward(
    needs: Sequence[bool], grads: Sequence[Any], x: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    *parameters, iters, eps, _, record = rest
    leading, (n, width) = x.shape[:-2], x.shape[-2:]
    results = ((record, (n,)), (record, (n, n)), (x, (width,)))
    upstream = [
        like.new_zeros(*leading, *shape) if grad is None else grad
        for grad, (like, shape) in zip(grads, results, strict=False)
    ]
    carried = factors(grads[4] if len(grads) > 4 and needs[0] else None)
    return mask_grads(_gradients(x, *parameters, record, *upstream, *carried, iters, eps, *needs[:2]), needs)


# The fourth result is the `record` that `reference.mhc_pre` describes.
_op = Op(
    "mhc_pre(Tensor x, Tensor fn, Tensor scale, Tensor base, int iters, float eps, float norm_eps)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.mhc_pre,
    backward=_backward,
    saved_outputs=(3,),
    returns_input=True,
)
# The streams' gradient from later on is `carried`, or `mixer @ carried` if there is a mixer.
_gradients = Op(
    "mhc_pre_gradients(Tensor x, Tensor fn, Tensor scale, Tensor base, Tensor record, Tensor grad_post,"
    " Tensor grad_comb, Tensor grad_collapsed, Tensor? carried, Tensor? mixer, int iters, float eps,"
    " bool for_x, bool for_fn) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="mhc_pre.backward:plan",
)
