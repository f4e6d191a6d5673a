"""Attention in plain PyTorch, chunked over queries so that memory is linear in the sequence length."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusewright.ops.dropout_add.reference import apply_dropout
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.compat import is_transformed
from fusewright.runtime.layout import cast_grads_or_empty, upcast, upcast_all, without_autocast

MAX_CHUNK_SCORES = 2**26  # but a chunk has at least 16 queries


class Options(NamedTuple):
    """The op's non-tensor arguments."""

    causal: bool
    window: int | None
    scale: float
    softcap: float | None
    dropout_p: float
    backend: str  # requested when the forward pass was called; empty in traced code

    @property
    def is_auto(self) -> bool:
        return (self.backend or requested_backend()) == "auto"

    def window_size(self, seqlen_q: int, seqlen_k: int) -> tuple[int, int]:
        """(window_left, window_right): how many keys before and after its own position a query attends to."""
        left = seqlen_q + seqlen_k if self.window is None else min(self.window - 1, seqlen_q + seqlen_k)
        return left, 0 if self.causal else left


class Chunk(NamedTuple):
    queries: slice
    keys: slice  # those inside the causal and sliding window of these queries

    def positions(self, device: torch.device) -> list[Tensor]:
        return [torch.arange(span.start, span.stop, device=device) for span in self]

    def slice_inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        """Views of q, k, v and, if there is one, the mask."""
        views = [q[:, :, self.queries], k[:, :, self.keys], v[:, :, self.keys]]
        return views if mask is None else [*views, self.slice_mask(mask)]

    def slice_mask(self, mask: Tensor) -> Tensor:
        rows, columns = (slice(None) if n == 1 else s for s, n in zip(self, mask.shape[2:], strict=True))
        return mask[:, :, rows, columns]


class Problem:
    def __init__(
        self, q: Tensor, k: Tensor, cu_seqlens: Tensor | None, seed: Tensor | None, options: Options
    ) -> None:
        self.options, self.seed = options, seed
        self.batch, self.num_heads, self.seqlen_q = q.shape[:3]
        self.seqlen_k = k.shape[2]
        self.window_left, self.window_right = options.window_size(self.seqlen_q, self.seqlen_k)
        self.seq_ids = self.cu_seqlens_valid = None
        if cu_seqlens is not None:
            positions = torch.arange(self.seqlen_k, device=q.device)
            self.seq_ids = torch.searchsorted(cu_seqlens.contiguous(), positions, right=True)
            self.cu_seqlens_valid = is_valid_cu_seqlens(cu_seqlens, self.seqlen_k)

    def chunks(self, size: int | None = None) -> Iterator[Chunk]:
        size = size or max(MAX_CHUNK_SCORES // max(self.batch * self.num_heads * self.seqlen_k, 1), 16)
        offset = self.seqlen_k - self.seqlen_q
        for q_start in range(0, max(self.seqlen_q, 1), size):
            q_stop = min(q_start + size, self.seqlen_q)
            k_stop = min(max(q_stop + offset + self.window_right, 0), self.seqlen_k)
            k_start = min(max(q_start + offset - self.window_left, 0), k_stop)
            yield Chunk(slice(q_start, q_stop), slice(k_start, k_stop))

    def position_mask(self, chunk: Chunk, device: torch.device) -> Tensor:
        """The chunk's causal, sliding-window and varlen masks, combined. True keeps."""
        rows, columns = chunk.positions(device)
        diagonal = rows[:, None] + (self.seqlen_k - self.seqlen_q)
        visible = (columns >= diagonal - self.window_left) & (columns <= diagonal + self.window_right)
        if self.seq_ids is None:
            return visible
        return visible & (self.seq_ids[chunk.queries, None] == self.seq_ids[chunk.keys])

    @without_autocast
    def attend(self, chunk: Chunk, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        """The chunk's `out` and `lse`."""
        q, k, v = upcast_all(q, k, v)
        groups, options = (k.shape[1], q.shape[1] // max(k.shape[1], 1)), self.options
        scores = torch.einsum("bhgqd,bhkd->bhgqk", q.unflatten(1, groups), k).flatten(1, 2) * options.scale
        if options.softcap is not None:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        visible = self.position_mask(chunk, q.device)
        if mask is not None and mask.is_floating_point():
            scores = scores + mask
        elif mask is not None:
            visible = visible & mask
        scores = torch.where(visible, scores, -math.inf)

        row_max = scores.detach().amax(-1, True) if scores.shape[-1] else scores.detach().sum(-1, True)
        row_max = row_max.masked_fill(row_max == -math.inf, 0)
        p = (scores - row_max).exp()
        row_sum = p.sum(-1, keepdim=True)
        row_sum = row_sum.masked_fill(row_sum == 0, 1)
        p = p / row_sum
        if self.seed is not None:
            rows, columns = chunk.positions(q.device)
            batch_head = torch.arange(self.batch * self.num_heads, device=q.device)
            first_row = batch_head.view(self.batch, self.num_heads, 1, 1) * self.seqlen_q
            p = apply_dropout(p, self.seed, first_row + rows[:, None], columns, options.dropout_p)
        out = torch.einsum("bhgqk,bhkd->bhgqd", p.unflatten(1, groups), v).flatten(1, 2)
        if self.cu_seqlens_valid is not None:
            out = torch.where(self.cu_seqlens_valid, out, math.nan)
        return out, torch.stack([row_max, row_sum.detach().log()])[..., 0]


def is_valid_cu_seqlens(cu_seqlens: Tensor, total_tokens: int) -> Tensor:
    return (cu_seqlens[0] == 0) & (cu_seqlens[-1] == total_tokens) & (cu_seqlens[1:] >= cu_seqlens[:-1]).all()


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, seed: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    problem, dtype = Problem(q, k, cu_seqlens, seed, Options(*options)), q.dtype
    chunks, attend = list(problem.chunks()), problem.attend
    if len(chunks) > 1 and torch.is_grad_enabled() and not is_transformed():
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    q, k, v = upcast_all(q, k, v)  # before chunking, so that the chunks' gradients are summed before rounding
    outs, lses = zip(*[attend(chunk, *chunk.slice_inputs(q, k, v, mask)) for chunk in chunks], strict=True)
    return torch.cat(outs, 2).to(dtype), torch.cat(lses, 3)


def gradients(
    dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    cu_seqlens: Tensor | None, seed: Tensor | None, *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    problem = Problem(q, k, cu_seqlens, seed, Options(*options))
    inputs = (q, k, v, mask if needs_dmask else q)  # q is a placeholder
    primals = [upcast(x) for x in inputs]
    grads = [torch.zeros_like(x) for x in primals]
    num_primals = 4 if needs_dmask else 3
    for chunk in problem.chunks():
        constants = {} if needs_dmask or mask is None else {"mask": chunk.slice_mask(mask)}
        attend = partial(problem.attend, chunk, **constants)
        vjp = torch.func.vjp(attend, *chunk.slice_inputs(*primals[:num_primals]), has_aux=True)[1]
        chunk_grads = vjp(upcast(dout[:, :, chunk.queries]))
        for acc, chunk_grad in zip(chunk.slice_inputs(*grads[:num_primals]), chunk_grads, strict=True):
            acc += chunk_grad
    return cast_grads_or_empty(grads, inputs, (True, True, True, needs_dmask))
