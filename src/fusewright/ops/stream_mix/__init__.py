"""Hyper-connections whose mixing matrices are the same for every token."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.ops.common.stream_checks import check_streams, promote_streams
from fusewright.ops.rms_norm import upcast_if_mixed
from fusewright.ops.stream_mix import reference
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("stream_mix")


def stream_mix(x: Tensor, transformed: Tensor, h_res: Tensor, h_pre: Tensor, h_post: Tensor) -> Tensor:
    """Mix the streams `x[..., n, hidden_size]` and `transformed` by three `[n, n]` matrices.

        out[m] = Σ_i h_res[i, m]·x[i] + Σ_j h_post[j, m]·Σ_i h_pre[i, j]·transformed[i]

    The matrices may be float32 with 16-bit streams. Under autocast the result has the dtype of
    `x + transformed`, so a float32 residual stream is never rounded.
    """
    x = promote_streams(_checks, x, "transformed", transformed)
    if is_autocasting():
        h_res, h_pre, h_post = (upcast_if_mixed(matrix, x) for matrix in (h_res, h_pre, h_post))
    return _op(x, transformed, h_res, h_pre, h_post)


def _check(x: Tensor, transformed: Tensor, *matrices: Tensor) -> None:
    n = check_streams(_checks, "x", x)
    _checks.matching("transformed", transformed, x, tuple(x.shape), any_float=True)
    for name, matrix in zip(("h_res", "h_pre", "h_post"), matrices, strict=True):
        _checks.matching(name, matrix, x, (n, n), or_float32=True)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Tensor) -> tuple[Tensor | None, ...]:
    needs_grad_x, needs_grad_transformed, *needs_grad_matrices = needs
    grad_inputs = _gradients(grads[0], *args, needs_grad_x, needs_grad_transformed, any(needs_grad_matrices))
    return mask_grads(grad_inputs, needs)


_op = Op(
    "stream_mix(Tensor x, Tensor transformed, Tensor h_res, Tensor h_pre, Tensor h_post) -> Tensor",
    check=_check,
    reference=reference.stream_mix,
    backward=_backward,
)
# A gradient that is not needed is returned as an empty tensor.
_gradients = Op(
    "stream_mix_gradients(Tensor grad, Tensor x, Tensor transformed, Tensor h_res, Tensor h_pre,"
    " Tensor h_post, bool needs_grad_x, bool needs_grad_transformed, bool needs_grad_matrices)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="stream_mix.kernels:plan_backward",
)
