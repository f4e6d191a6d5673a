"""Attention in plain PyTorch, a strip of queries at a time, so that its memory is linear in the length."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusewright.ops.dropout_add.reference import drop
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.compat import is_transformed
from fusewright.runtime.layout import cast_grads_or_empty, upcast, upcast_all, without_autocast

SCORES = 2**26  # that exist at once, unless 16 queries have more


class Options(NamedTuple):
    """The op's arguments after its tensors."""

    causal: bool
    window: int | None
    scale: float
    softcap: float | None
    dropout_p: float
    backend: str  # that the forward pass was called under; empty in traced code

    @property
    def is_auto(self) -> bool:
        return (self.backend or requested_backend()) == "auto"

    def reach(self, queries: int, keys: int) -> tuple[int, int]:
        """How many keys before and after its own position a query sees."""
        far = queries + keys if self.window is None else min(self.window - 1, queries + keys)
        return far, 0 if self.causal else far


class Strip(NamedTuple):
    rows: slice
    columns: slice  # the keys that causality and the window leave to these rows

    def positions(self, device: torch.device) -> list[Tensor]:
        return [torch.arange(part.start, part.stop, device=device) for part in self]

    def cut(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
        parts = [q[:, :, self.rows], k[:, :, self.columns], v[:, :, self.columns]]
        if mask is not None:
            rows, columns = (slice(None) if n == 1 else s for s, n in zip(self, mask.shape[2:], strict=True))
            parts.append(mask[:, :, rows, columns])
        return parts


class Problem:
    def __init__(
        self, q: Tensor, k: Tensor, cu_seqlens: Tensor | None, seed: Tensor | None, *rest: Any
    ) -> None:
        self.options, self.seed = Options(*rest), seed
        self.batch, self.heads, self.queries, _ = q.shape
        self.keys = k.shape[2]
        self.before, self.after = self.options.reach(self.queries, self.keys)
        self.documents = self.sound = None
        if cu_seqlens is not None:
            tokens = torch.arange(self.keys, device=q.device)
            self.documents = torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True)
            self.sound = are_sound(cu_seqlens, self.keys)

    def strips(self, step: int | None = None) -> Iterator[Strip]:
        step = step or max(SCORES // max(self.batch * self.heads * self.keys, 1), 16)
        for first in range(0, max(self.queries, 1), step):
            last, shift = min(first + step, self.queries), self.keys - self.queries
            stop = min(max(last + shift + self.after, 0), self.keys)
            yield Strip(slice(first, last), slice(min(max(first + shift - self.before, 0), stop), stop))

    def visible(self, strip: Strip, device: torch.device) -> Tensor:
        """Which of the strip's keys causality, the window and the documents leave to each of its rows."""
        rows, columns = strip.positions(device)
        own = rows[:, None] + (self.keys - self.queries)
        visible = (columns >= own - self.before) & (columns <= own + self.after)
        if self.documents is None:
            return visible
        return visible & (self.documents[strip.rows, None] == self.documents[strip.columns])

    @without_autocast
    def attend(self, strip: Strip, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        """The strip's output, and for each row the highest score and log Σ exp(score − highest)."""
        q, k, v = upcast_all(q, k, v)
        groups, o = (k.shape[1], q.shape[1] // max(k.shape[1], 1)), self.options
        scores = torch.einsum("bhgqd,bhkd->bhgqk", q.unflatten(1, groups), k).flatten(1, 2) * o.scale
        if o.softcap is not None:
            scores = o.softcap * torch.tanh(scores / o.softcap)
        visible = self.visible(strip, q.device)
        if mask is not None and mask.is_floating_point():
            scores = scores + mask
        elif mask is not None:
            visible = visible & mask
        scores = torch.where(visible, scores, -math.inf)

        peak = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else scores.detach().sum(-1, True)
        weights = (scores - (peak := peak.masked_fill(peak == -math.inf, 0))).exp()
        total = weights.sum(-1, keepdim=True)
        weights = weights / (total := total.masked_fill(total == 0, 1))
        if self.seed is not None:
            rows, columns = strip.positions(q.device)
            heads = torch.arange(self.batch * self.heads, device=q.device).view(self.batch, self.heads, 1, 1)
            weights = drop(weights, self.seed, heads * self.queries + rows[:, None], columns, o.dropout_p)
        out = torch.einsum("bhgqk,bhkd->bhgqd", weights.unflatten(1, groups), v).flatten(1, 2)
        if self.sound is not None:
            out = torch.where(self.sound, out, math.nan)
        return out, torch.stack([peak, total.detach().log()])[..., 0]


def are_sound(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens[1:] >= cu_seqlens[:-1]).all()


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(q, k, *rest)
    strips, attend = list(problem.strips()), problem.attend
    if len(strips) > 1 and torch.is_grad_enabled() and not is_transformed():
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    wide = upcast_all(q, k, v)  # here, so that the strips' gradients are summed before they are rounded
    parts = [attend(strip, *strip.cut(wide[0], wide[1], wide[2], mask)) for strip in strips]
    outs, records = zip(*parts, strict=True)
    return torch.cat(outs, 2).to(q.dtype), torch.cat(records, 3)


def gradients(
    grad: Tensor,
    out: Tensor,
    record: Tensor,
    for_mask: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    *rest: Any,
) -> tuple[Tensor, ...]:
    problem, args = Problem(q, k, *rest), (q, k, v, mask if for_mask else q)
    wide = [upcast(arg) for arg in args]
    totals = [torch.zeros_like(arg) for arg in wide]
    for strip in problem.strips():
        parts, varied = strip.cut(wide[0], wide[1], wide[2], wide[3] if for_mask else mask), 3 + for_mask
        attend = partial(problem.attend, strip, **({"mask": parts[3]} if len(parts) > varied else {}))
        pull = torch.func.vjp(attend, *parts[:varied], has_aux=True)[1]
        places = strip.cut(totals[0], totals[1], totals[2], totals[3] if for_mask else None)
        for place, part in zip(places, pull(upcast(grad[:, :, strip.rows])), strict=True):
            place += part
    return cast_grads_or_empty(totals, args, (True, True, True, for_mask))
