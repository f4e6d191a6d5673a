"""The second half of a per-token hyper-connection: mix the streams, and add the branch's output."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.ops.common.stream_checks import check_streams, promote_streams
from fusewright.ops.mhc_post import reference
from fusewright.ops.mhc_post.deferred import DeferredMix, can_defer
from fusewright.ops.rms_norm import upcast_if_mixed
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("mhc_post")


def mhc_post(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Return `out[m] = Σ_i comb[i, m]·x[i] + post[m]·y` for each token.

    `x[..., n, hidden_size]` are the streams, ideally as `mhc_pre` returned them, and `y[..., hidden_size]` is
    the branch's output. `post[..., n]` and `comb[..., n, n]` may be float32 with 16-bit streams.
    """
    x = promote_streams(_checks, x, "y", y)
    if is_autocasting():
        post, comb = upcast_if_mixed(post, x), upcast_if_mixed(comb, x)
    return _op(x, y, post, comb)


def _check(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> None:
    n, leading = check_streams(_checks, "x", x), x.shape[:-2]
    _checks.matching("y", y, x, (*leading, x.shape[-1]), any_float=True)
    _checks.matching("post", post, x, (*leading, n), or_float32=True)
    _checks.matching("comb", comb, x, (*leading, n, n), or_float32=True)


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, y: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor | None, ...]:
    needs_grad_x, grad = needs[0], grads[0]
    defer = needs_grad_x and can_defer(x, grad)
    grad_x, grad_y, grad_post, grad_comb = _gradients(grad, x, y, post, comb, needs_grad_x and not defer)
    return mask_grads((DeferredMix(comb, grad) if defer else grad_x, grad_y, grad_post, grad_comb), needs)


_op = Op(
    "mhc_post(Tensor x, Tensor y, Tensor post, Tensor comb) -> Tensor",
    check=_check,
    reference=reference.mhc_post,
    backward=_backward,
)
_gradients = Op(
    "mhc_post_gradients(Tensor grad, Tensor x, Tensor y, Tensor post, Tensor comb, bool needs_grad_x)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="mhc_post.kernels:plan_backward",
)
