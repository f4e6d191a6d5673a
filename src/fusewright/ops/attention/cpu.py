"""The cases that `auto` hands to PyTorch's flash attention for CPUs, which is quicker than the reference.

That knows only a mask, or causality from the first key on. Anything else reaches it a strip of queries at a
time, each with a mask of its own, so memory stays linear in the length. It works in float32, and keeps the
kernels' record.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention.reference import Options, Problem, Strip
from fusewright.runtime import compat
from fusewright.runtime.layout import without_autocast
from fusewright.runtime.op import Function, can_read_values

ROWS = 256  # of a strip
_LANES = 16  # of the widest vector of float32

_forward: Any
_backward: Any
_forward, _backward = compat.CPU_FLASH_ATTENTION or (None, None)


def plan(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Function | None:
    return forward if _suits(q, k, mask, Options(*rest[2:])) else None


def plan_backward(*args: Any) -> Function | None:
    return backward if plan(*args[4:]) else None


def _suits(q: Tensor, k: Tensor, mask: Tensor | None, options: Options) -> bool:
    return (
        compat.CPU_FLASH_ATTENTION is not None
        and q.dtype != torch.float64
        and q.numel() * k.numel() > 0
        and (mask is None or mask.dtype == torch.bool)  # its record cannot hold a row that is all −1e38
        and options.softcap is None
        and options.dropout_p == 0
        and options.scale > 0
    )


@without_autocast
def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    problem, dtype = Problem(q, k, *rest), q.dtype
    q, k, v = map(_as_operand, (q, k, v))
    out, record = None, q.new_zeros(2, *q.shape[:3])
    for strip, options in _calls(problem, q, k, v, mask):
        operands = strip.cut(q, k, v, None)
        part, record[0, :, :, strip.rows] = _forward(*operands, **options)
        if operands[1].shape[2] < _LANES:
            part = _with_nan_of(part, *operands[:2])
        out = _added(out, q, strip.rows, part)
    out = torch.zeros_like(q) if out is None else out
    return (out if problem.sound is None else torch.where(problem.sound, out, math.nan)).to(dtype), record


@without_autocast
def backward(grad: Tensor, out: Tensor, record: Tensor, _: bool, *args: Any) -> tuple[Tensor, ...]:
    (q, k, v, mask), dtype = args[:4], out.dtype
    problem, log_sum = Problem(q, k, *args[4:]), record.sum(0)
    grad, out, q, k, v = map(_as_operand, (grad, out, q, k, v))
    dq = dk = dv = None
    for strip, options in _calls(problem, q, k, v, mask):
        upstream, *saved = (x[:, :, strip.rows] for x in (grad, out, log_sum))
        parts = _backward(upstream, *strip.cut(q, k, v, None), *saved, **options)
        dq = _added(dq, q, strip.rows, parts[0])
        dk, dv = _added(dk, k, strip.columns, parts[1]), _added(dv, v, strip.columns, parts[2])
    grads = [torch.zeros_like(x) if total is None else total for total, x in ((dq, q), (dk, k), (dv, v))]
    return *[total.to(dtype) for total in grads], q.new_empty(0, dtype=dtype)


def _calls(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Iterator[tuple[Strip, dict[str, Any]]]:
    """The strips that have keys, each with the options that PyTorch needs for it."""
    queries, keys, options = problem.queries, problem.keys, problem.options
    shared = {"dropout_p": 0.0, "is_causal": False, "scale": options.scale}
    plain = mask is None and problem.documents is None and problem.before >= max(queries, keys) - 1
    if plain and (not options.causal or queries in (1, keys)):
        whole = Strip(slice(0, queries), slice(0, keys))
        yield whole, {**shared, "is_causal": options.causal and queries > 1}
        return
    for strip in problem.strips(ROWS):
        if problem.documents is not None and can_read_values(q):
            strip = _within_documents(strip, problem.documents)
        if strip.columns.start < strip.columns.stop:
            visible = problem.visible(strip, q.device)
            visible = visible if mask is None else visible & strip.cut(q, k, v, mask)[3]
            yield strip, {**shared, "attn_mask": q.new_full((), -math.inf).where(~visible, 0)}


def _with_nan_of(out: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """With fewer keys than fill a vector, PyTorch takes a row of NaN scores for a masked one, and gives 0."""
    spoilt = k.isnan().any((2, 3), keepdim=True).repeat_interleave(q.shape[1] // k.shape[1], 1)
    return out.masked_fill(spoilt | q.isnan().any(3, keepdim=True), math.nan)


def _within_documents(strip: Strip, documents: Tensor) -> Strip:
    """Without the keys of documents that none of its queries is in."""
    rows, columns = strip
    start = int(torch.searchsorted(documents, documents[rows.start]))
    stop = int(torch.searchsorted(documents, documents[rows.stop - 1], right=True))
    return Strip(rows, slice(max(columns.start, start), min(columns.stop, stop)))


def _added(total: Tensor | None, like: Tensor, tokens: slice, part: Tensor) -> Tensor:
    """`total` with `part` added at `tokens`. None stands for zeros, which saves a lone part its copy."""
    if total is None:
        if part.shape == like.shape:
            return part
        total = part.new_zeros(like.shape)
    total[:, :, tokens] += part
    return total


def _as_operand(x: Tensor) -> Tensor:
    """PyTorch takes for granted that channels are adjacent, and that tokens do not overlap."""
    x = x.float()
    if x.stride(3) == 1 and x.stride(2) >= x.shape[3]:
        return x
    return x.clone(memory_format=torch.contiguous_format)
