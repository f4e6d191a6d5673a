"""The cases that `auto` dispatches to PyTorch's CPU flash attention, which is faster than the reference.

That kernel supports only an explicit mask or top-left causal masking. Other patterns are chunked over
queries, with a mask per chunk, so memory stays linear in the sequence length. It computes in float32, and
returns `lse` in the same layout as the Triton kernels.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.reference import Chunk, Options, Problem
from fusewright.runtime import compat
from fusewright.runtime.layout import without_autocast
from fusewright.runtime.op import Function, can_read_values

CHUNK_SIZE = 256  # queries
_MAX_SIMD_LANES = 16  # of float32

_forward: Any
_backward: Any
_forward, _backward = compat.CPU_FLASH_ATTENTION or (None, None)


def plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Any, seed: Any, *options: Any
) -> Function | None:
    return forward if _is_supported(q, k, mask, Options(*options)) else None


def plan_backward(dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, *args: Any) -> Function | None:
    return backward if plan(*args) else None


def _is_supported(q: Tensor, k: Tensor, mask: Tensor | None, options: Options) -> bool:
    return (
        compat.CPU_FLASH_ATTENTION is not None
        and q.dtype != torch.float64
        and q.numel() * k.numel() > 0
        and (mask is None or mask.dtype == torch.bool)  # its one-term lse cannot represent a row of −1e38
        and options.softcap is None
        and options.dropout_p == 0
        and options.scale > 0
    )


@without_autocast
def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Any, seed: Any, *options: Any
) -> tuple[Tensor, Tensor]:
    problem, dtype = Problem(q, k, cu_seqlens, seed, Options(*options)), q.dtype
    q, k, v = map(_as_operand, (q, k, v))
    out, lse = None, q.new_zeros(2, *q.shape[:3])
    for chunk, kwargs in _chunks_with_kwargs(problem, q, mask):
        q_chunk, k_chunk, v_chunk = chunk.slice_inputs(q, k, v)
        out_chunk, lse[0, :, :, chunk.queries] = _forward(q_chunk, k_chunk, v_chunk, **kwargs)
        if k_chunk.shape[2] < _MAX_SIMD_LANES:
            out_chunk = _propagate_nan(out_chunk, q_chunk, k_chunk)
        out = _accumulate(out, q, chunk.queries, out_chunk)
    out = torch.zeros_like(q) if out is None else out
    if problem.cu_seqlens_valid is not None:
        out = torch.where(problem.cu_seqlens_valid, out, math.nan)
    return out.to(dtype), lse


@without_autocast
def backward(
    dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, q: Tensor, k: Tensor, v: Tensor,
    mask: Tensor | None, cu_seqlens: Any, seed: Any, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    problem, dtype, lse = Problem(q, k, cu_seqlens, seed, Options(*options)), out.dtype, lse.sum(0)
    dout, out, q, k, v = map(_as_operand, (dout, out, q, k, v))
    dq = dk = dv = None
    for chunk, kwargs in _chunks_with_kwargs(problem, q, mask):
        dout_chunk, out_chunk, lse_chunk = (x[:, :, chunk.queries] for x in (dout, out, lse))
        dq_chunk, dk_chunk, dv_chunk = _backward(
            dout_chunk, *chunk.slice_inputs(q, k, v), out_chunk, lse_chunk, **kwargs
        )
        dq = _accumulate(dq, q, chunk.queries, dq_chunk)
        dk, dv = _accumulate(dk, k, chunk.keys, dk_chunk), _accumulate(dv, v, chunk.keys, dv_chunk)
    grads = [torch.zeros_like(x) if grad is None else grad for grad, x in ((dq, q), (dk, k), (dv, v))]
    return *[grad.to(dtype) for grad in grads], q.new_empty(0, dtype=dtype)


def _chunks_with_kwargs(
    problem: Problem, q: Tensor, mask: Tensor | None
) -> Iterator[tuple[Chunk, dict[str, Any]]]:
    """Each chunk that has keys, with the keyword arguments for PyTorch's kernel."""
    seqlen_q, seqlen_k, options = problem.seqlen_q, problem.seqlen_k, problem.options
    kwargs = {"dropout_p": 0.0, "is_causal": False, "scale": options.scale}
    plain = mask is None and problem.seq_ids is None and problem.window_left >= max(seqlen_q, seqlen_k) - 1
    if plain and (not options.causal or seqlen_q in (1, seqlen_k)):
        whole = Chunk(slice(0, seqlen_q), slice(0, seqlen_k))
        yield whole, {**kwargs, "is_causal": options.causal and seqlen_q > 1}
        return
    for chunk in problem.chunks(CHUNK_SIZE):
        if problem.seq_ids is not None and can_read_values(q):
            chunk = _trim_keys(chunk, problem.seq_ids)
        if chunk.keys.start < chunk.keys.stop:
            visible = problem.position_mask(chunk, q.device)
            visible = visible if mask is None else visible & chunk.slice_mask(mask)
            yield chunk, {**kwargs, "attn_mask": q.new_full((), -math.inf).where(~visible, 0)}


def _propagate_nan(out: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """With fewer keys than SIMD lanes, PyTorch treats a row of NaN scores as fully masked, and gives 0."""
    k_has_nan = k.isnan().any((2, 3), keepdim=True).repeat_interleave(q.shape[1] // k.shape[1], 1)
    return out.masked_fill(k_has_nan | q.isnan().any(3, keepdim=True), math.nan)


def _trim_keys(chunk: Chunk, seq_ids: Tensor) -> Chunk:
    """Drop the keys of sequences that have no query in this chunk."""
    queries, keys = chunk
    start = int(torch.searchsorted(seq_ids, seq_ids[queries.start]))
    stop = int(torch.searchsorted(seq_ids, seq_ids[queries.stop - 1], right=True))
    return Chunk(queries, slice(max(keys.start, start), min(keys.stop, stop)))


def _accumulate(acc: Tensor | None, like: Tensor, tokens: slice, update: Tensor) -> Tensor:
    """`acc[:, :, tokens] += update`. None stands for zeros, which saves a copy if there is only one chunk."""
    if acc is None:
        if update.shape == like.shape:
            return update
        acc = update.new_zeros(like.shape)
    acc[:, :, tokens] += update
    return acc


def _as_operand(x: Tensor) -> Tensor:
    """PyTorch's kernel assumes a contiguous last dimension, and tokens that do not overlap in memory."""
    x = x.float()
    if x.stride(3) == 1 and x.stride(2) >= x.shape[3]:
        return x
    return x.clone(memory_format=torch.contiguous_format)
