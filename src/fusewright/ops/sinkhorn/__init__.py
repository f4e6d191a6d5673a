"""Sinkhorn-Knopp normalisation: from logits to a nearly doubly stochastic matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.common.stream_checks import MAX_STREAMS
from fusewright.ops.sinkhorn import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import upcast
from fusewright.runtime.op import Op

MAX_ITERS = 1000  # the backward pass recomputes iterations, so its time is quadratic in `iters`

_checks = Checks("sinkhorn")


def sinkhorn(logits: Tensor, *, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Normalise `logits[..., n, n]` alternately by rows and by columns, `iters` times each.

    The first step is a softmax over each row, plus `eps`. Every later one divides by a sum plus `eps`.
    The gradient is that of the unrolled iterations, whether or not they have converged.
    """
    if torch.is_autocast_enabled("cuda") and isinstance(logits, Tensor) and logits.is_cuda:
        _checks.float_tensor("logits", logits)
        logits = upcast(logits)  # as autocast does for softmax
    return _op(logits, iters, eps)


def check_iters_and_eps(checks: Checks, iters: Any, eps: Any) -> None:
    checks.integer("iters", iters, 1, MAX_ITERS)
    checks.number("eps", eps, 0)


def _check(logits: Tensor, iters: int, eps: float) -> None:
    _checks.float_tensor("logits", logits)
    if logits.ndim < 2 or logits.shape[-2] != logits.shape[-1] or not 1 <= logits.shape[-1] <= MAX_STREAMS:
        _checks.fail("logits", f"have shape [..., n, n] with n from 1 to {MAX_STREAMS}", list(logits.shape))
    check_iters_and_eps(_checks, iters, eps)


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], logits: Tensor, iters: int, eps: float
) -> tuple[Tensor | None, ...]:
    return _gradient(grads[0], logits, iters, eps), None, None


_op = Op(
    "sinkhorn(Tensor logits, int iters, float eps) -> Tensor",
    check=_check,
    reference=reference.sinkhorn,
    backward=_backward,
)
_gradient = Op(
    "sinkhorn_gradient(Tensor grad, Tensor logits, int iters, float eps) -> Tensor",
    reference=reference.gradient,
    plan="sinkhorn.kernels:plan_backward",
)
