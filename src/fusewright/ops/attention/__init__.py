"""FlashAttention: exact attention in memory that is linear in the sequence length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.ops.attention import cpu, reference
from fusewright.ops.attention.checks import check, check_cu_seqlens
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
    """Return `dropout(softmax(softcap(scale · q kᵀ) + mask)) v`, for `[batch, num_heads, seqlen, head_dim]`.

    `k` and `v` may have fewer heads (GQA) and another length. The last query is aligned with the last key,
    and a fully masked query gives 0.

    Args:
        causal: whether a query attends only to keys up to its own position.
        window: a query attends only to keys at a distance below this, on both sides unless `causal`.
        mask: boolean (True keeps) or additive. It broadcasts to `[batch, num_heads, seqlen_q, seqlen_k]`.
        scale: by default 1/√head_dim.
        softcap: makes the scaled scores `softcap·tanh(scores / softcap)`.
        dropout_p: applies whenever it is above 0.
        cu_seqlens: the cumulative lengths of sequences packed into a batch of 1. They must be non-decreasing
            from 0 to `seqlen`; other values raise on the CPU, and give NaN on a GPU.
    """
    if is_autocasting():
        q, k, v = autocast_like_linear(q, k, v)
    seed = None
    # Invalid arguments pass through here, for `check` to report.
    if (type(dropout_p) is not float or dropout_p) and isinstance(q, Tensor):
        seed = None if isinstance(dropout_p, Tensor) or not dropout_p else new_seed(q.device)
    if mask is not None and isinstance(mask, Tensor) and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    args = (q, k, v, mask, cu_seqlens, seed, causal, window, scale, softcap, dropout_p, None)
    if cu_seqlens is not None and isinstance(cu_seqlens, Tensor) and cu_seqlens.is_cpu and not is_compiling():
        check(*_normalize_args(*args))
        check_cu_seqlens(cu_seqlens, q.shape[2])
    return attention_with_lse(*args)[0]


def _normalize_args(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, seed: Tensor | None,
    causal: bool, window: int | None, scale: float | None, softcap: float | None, dropout_p: float,
    backend: str | None,
) -> tuple[Any, ...]:  # fmt: skip
    if scale is None and isinstance(q, Tensor) and q.ndim == 4:
        scale = max(q.shape[3], 1) ** -0.5
    if backend is None:
        backend = "" if is_compiling() else requested_backend()
    return q, k, v, mask, cu_seqlens, seed, causal, window, scale, softcap, dropout_p, backend


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> tuple[Tensor | None, ...]:
    *args, out, lse = saved
    needs_dmask = needs[3]
    return mask_grads(gradients(grads[0], out, lse, needs_dmask, *args), needs)


def _forward_meta(q: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return empty_like(q), q.new_empty((2, *q.shape[:3]), dtype=torch.promote_types(q.dtype, torch.float32))


def _backward_meta(
    dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    *_: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    dmask = mask.new_empty(mask.shape) if needs_dmask else q.new_empty(0)
    return empty_like(q), empty_like(k), empty_like(v), dmask


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? cu_seqlens, Tensor? seed, bool causal,"
    " SymInt? window, float scale, float? softcap, float dropout_p, str backend"
)
# The second output is `lse`, `[2, batch, num_heads, seqlen_q]`: each row's logsumexp as two terms, row_max
# and log_sum = log Σ exp(scores − row_max). Under a mask of -1e9, adding them would round log_sum away.
# A call that autograd records may leave it out.
attention_with_lse = Op(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    normalize_args=_normalize_args,
    check=check,
    reference=reference.attention,
    backward=_backward,
    saved_outputs=(0, 1),
    meta_impl=_forward_meta,
    cpu_impl=cpu.plan,
)
gradients = Op(
    f"attention_gradients(Tensor dout, Tensor out, Tensor lse, bool needs_dmask, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="attention.kernels:plan_backward",
    meta_impl=_backward_meta,
    cpu_impl=cpu.plan_backward,
)
