"""QK norm (an RMS norm of each head) fused with RoPE, as in Qwen3. Used by `patch` and the generator."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.qk_norm_rope import reference
from fusewright.ops.rms_norm import upcast_if_mixed
from fusewright.ops.rope import check_args, prepare_args
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("qk_norm_rope")


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `rope(rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps), cos, sin)`."""
    q, k, cos, sin = prepare_args(q, k, cos, sin)
    return _op(q, k, upcast_if_mixed(q_weight, q), upcast_if_mixed(k_weight, q), cos, sin, eps)


def _check(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> None:
    check_args(_checks, q, k, cos, sin)
    _checks.matching("q_weight", q_weight, q, (q.shape[-1],), or_float32=True)
    _checks.matching("k_weight", k_weight, q, (q.shape[-1],), or_float32=True)
    _checks.number("eps", eps, 0)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Any) -> tuple[Tensor | None, ...]:
    return mask_grads(gradients(*grads, *args), needs)


_ARGUMENTS = "Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, float eps"
_op = Op(
    f"qk_norm_rope({_ARGUMENTS}) -> (Tensor, Tensor)",
    check=_check,
    reference=reference.qk_norm_rope,
    backward=_backward,
)
gradients = Op(
    f"qk_norm_rope_gradients(Tensor grad_q, Tensor grad_k, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="qk_norm_rope.kernels:plan_backward",
)
