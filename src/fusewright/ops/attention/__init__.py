"""Attention in memory that is linear in the length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.ops.attention import cpu, reference
from fusewright.ops.attention.checks import check, check_borders
from fusewright.ops.attention.layout import empty_like
from fusewright.ops.dropout_add import new_seed
from fusewright.runtime.autocast import autocast_like_linear, is_autocasting
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Return `dropout(softmax(cap(scale · q kᵀ) + mask)) v`, for tensors `[batch, heads, tokens, channels]`.

    `k` and `v` may have fewer heads and another length. The last query lines up with the last key, and
    a query that is left no key gives 0.

    Args:
        causal: whether a query sees only keys up to its own position.
        window: a query sees only keys at a distance below this, on both sides unless `causal`.
        mask: boolean (True keeps) or additive. It broadcasts to `[batch, heads, queries, keys]`.
        scale: by default 1/√channels.
        softcap: makes the scaled scores `softcap·tanh(scores / softcap)`.
        dropout_p: applies whenever it is above 0.
        cu_seqlens: `[0, ..., tokens]`, the borders of documents packed into a batch of 1. Borders that
            do not climb so raise on the CPU, and give NaN on a GPU.
    """
    if is_autocasting():
        q, k, v = autocast_like_linear(q, k, v)
    seed = None
    if (type(dropout_p) is not float or dropout_p) and isinstance(q, Tensor):  # or else the checks name it
        seed = None if isinstance(dropout_p, Tensor) or not dropout_p else new_seed(q.device)
    if mask is not None and isinstance(mask, Tensor) and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    args = (q, k, v, mask, cu_seqlens, seed, causal, window, scale, softcap, dropout_p, None)
    if cu_seqlens is not None and isinstance(cu_seqlens, Tensor) and cu_seqlens.is_cpu and not is_compiling():
        check(*_normalize_args(*args))
        check_borders(cu_seqlens, q.shape[2])
    return _op(*args)[0]


def _normalize_args(q: Tensor, *args: Any) -> tuple[Any, ...]:
    *others, scale, softcap, dropout_p, backend = args
    if scale is None and isinstance(q, Tensor) and q.ndim == 4:
        scale = max(q.shape[3], 1) ** -0.5
    if backend is None:
        backend = "" if is_compiling() else requested_backend()
    return q, *others, scale, softcap, dropout_p, backend


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> tuple[Tensor | None, ...]:
    *args, out, record = saved
    return mask_grads(_gradients(grads[0], out, record, needs[3], *args), needs)


def _results(q: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return empty_like(q), q.new_empty((2, *q.shape[:3]), dtype=torch.promote_types(q.dtype, torch.float32))


def _gradient_results(*args: Any) -> tuple[Tensor, ...]:
    for_mask, q, k, v, mask = args[3:8]
    return (
        empty_like(q),
        empty_like(k),
        empty_like(v),
        mask.new_empty(mask.shape) if for_mask else q.new_empty(0),
    )


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? cu_seqlens, Tensor? seed, bool causal,"
    " SymInt? window, float scale, float? softcap, float dropout_p, str backend"
)
# The second result is each row's highest score, and log Σ exp(scores − highest).
_op = Op(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    normalize_args=_normalize_args,
    check=check,
    reference=reference.attention,
    backward=_backward,
    saved_outputs=(0, 1),
    meta_impl=_results,
    cpu_impl=cpu.plan,
)
_gradients = Op(
    f"attention_gradients(Tensor grad, Tensor out, Tensor record, bool for_mask, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="attention.kernels:plan_backward",
    meta_impl=_gradient_results,
    cpu_impl=cpu.plan_backward,
)
