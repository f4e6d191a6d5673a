"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.rope import reference
from fusewright.runtime.autocast import is_autocasting, promote_pair
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.layout import upcast
from fusewright.runtime.op import Op

_checks = Checks("rope")


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k`, both `[batch, num_heads, seq_len, head_dim]`. `k` may have fewer heads.

    `cos` and `sin` are `[batch or 1, seq_len, rotary_dim]`, and get no gradient. Element i pairs with element
    i + rotary_dim / 2 (NeoX style), and those from `rotary_dim` on pass through.
    """
    return _op(*prepare_args(q, k, cos, sin))


def prepare_args(q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    if not (isinstance(q, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return q, k, cos, sin  # `check_args` reports it
    if cos.requires_grad or sin.requires_grad:
        cos, sin = cos.detach(), sin.detach()
    if is_autocasting():
        q, k = promote_pair(q, k)
        if cos.dtype != q.dtype and cos.is_floating_point():
            cos, sin = upcast(cos), upcast(sin)
    return q, k, cos, sin


def check_args(checks: Checks, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    checks.float_tensor("q", q)
    checks.shape("q", q.shape, ("batch", "heads", "tokens", "channels"))
    batch, _, seq_len, head_dim = q.shape
    checks.matching("k", k, q, (batch, "heads", seq_len, head_dim))
    checks.matching("cos", cos, q, ("batch or 1", seq_len, "rotated"), or_float32=True)
    checks.matching("sin", sin, cos, tuple(cos.shape))
    if cos.shape[0] != 1 and cos.shape[0] != batch:
        checks.fail("cos", f"have a batch of 1 or {batch}", cos.shape[0])
    if cos.shape[2] % 2 or cos.shape[2] > head_dim:
        checks.fail("cos", f"have an even number of channels, at most {head_dim}", cos.shape[2])


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], q: None, k: None, cos: Tensor, sin: Tensor
) -> tuple[Tensor | None, ...]:
    return mask_grads(gradients(*grads, cos, sin), needs)


_op = Op(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    check=lambda *args: check_args(_checks, *args),
    reference=reference.rope,
    backward=_backward,
    unsaved_args=(0, 1),
)
gradients = Op(
    "rope_gradients(Tensor grad_q, Tensor grad_k, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    reference=reference.gradients,
    plan="rope.kernels:plan_backward",
)
