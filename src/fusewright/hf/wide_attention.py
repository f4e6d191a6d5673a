"""Causal attention for heads too wide for FlashAttention's registers, such as Gemma 4's 512 channels.

At that width the GEMMs outweigh the scores' trip through memory. So cuBLAS computes float32 scores for one
chunk of queries at a time, against the keys that it can see, and the backward pass computes them again.
The heads that share keys are rows of one matrix, ordered by token and then by head.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.language import Block, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, without_autocast

CHUNK_SIZE = 512  # queries
MAX_CHUNK_SCORES = 2**26
KEY_ALIGNMENT = 16  # cuBLAS is several times slower on unaligned rows
BLOCK = 1024


@triton.jit(do_not_specialize=["first_position", "num_rows", "group_size", "num_kv_heads"])
def wide_softmax_kernel(
    mask: Pointer, scores: Pointer, probs: Pointer, grad_probs: Pointer, grad_scores: Pointer, scale: Scalar,
    first_position: Scalar, num_rows: Scalar, num_keys: Scalar, group_size: Scalar, num_kv_heads: Scalar,
    mask_strides: tl.tuple, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row's softmax, and its gradient unless `grad_probs` is None. A fully masked row gives 0."""
    row = tl.program_id(0).to(tl.int64)
    token, base = row % num_rows // group_size, row * num_keys
    num_visible = (first_position + token + 1).to(tl.int32)
    if mask is not None:
        mask += row // num_rows // num_kv_heads * mask_strides[0] + token * mask_strides[1]
    row_max, row_sum, delta = -1e38, 0.0, 0.0
    for start in range(0, num_visible, BLOCK):
        n = start + tl.arange(0, BLOCK)
        s = _load_scores(scores + base, mask, n, num_keys, num_visible, scale)
        new_max = tl.maximum(row_max, tl.max(s))
        p, alpha = tl.exp(s - new_max), tl.exp(row_max - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p)
        if grad_probs is not None:
            delta = delta * alpha + tl.sum(p * tl.load(grad_probs + base + n, mask=n < num_keys, other=0.0))
    inverse = 1 / tl.maximum(row_sum, 1.0)
    for start in range(0, num_keys, BLOCK):
        n = start + tl.arange(0, BLOCK)
        p = tl.exp(_load_scores(scores + base, mask, n, num_keys, num_visible, scale) - row_max) * inverse
        tl.store(probs + base + n, p, mask=n < num_keys)
        if grad_probs is not None:
            dp = tl.load(grad_probs + base + n, mask=n < num_keys, other=0.0)
            tl.store(grad_scores + base + n, p * (dp - delta * inverse) * scale, mask=n < num_keys)


@triton.jit
def _load_scores(
    scores: Pointer, mask: Pointer, n: Block, num_keys: Scalar, num_visible: Scalar, scale: Scalar
) -> Block:
    visible = n < num_visible
    if mask is not None:
        visible &= tl.load(mask + n, mask=visible, other=0) != 0
    return tl.where(visible, tl.load(scores + n, mask=n < num_keys) * scale, -float("inf"))


def wide_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`[B, T, H, D]` from `[B, H, T, D]`. `mask`, `[B or 1, 1, T, seqlen_k]`, adds to the causal one."""
    q, k, v = autocast_like_linear(q, k, v)
    (batch, num_heads, seqlen_q, head_dim), (num_kv_heads, seqlen_k) = q.shape, k.shape[1:3]
    grouped = q.unflatten(1, (num_kv_heads, -1)).transpose(2, 3)  # [B, kv head, T, head of the group, D]
    if padding := -seqlen_k % KEY_ALIGNMENT:
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, padding)) for x in (k, v))
    if mask is not None:
        mask = mask.contiguous().expand(batch, 1, seqlen_q, seqlen_k)[:, 0]
    layout = (seqlen_k - seqlen_q, num_heads // num_kv_heads, num_kv_heads, float(scale))
    rows = grouped.reshape(batch * num_kv_heads, -1, head_dim)
    out = _WideAttention.apply(rows, k.flatten(0, 1), v.flatten(0, 1), mask, layout)
    return out.view(grouped.shape).transpose(1, 2).flatten(2, 3)


class _WideAttention(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, layout: tuple[Any, ...]) -> Tensor:
        out = q.new_empty(q.shape)
        for rows, keys, softmax in _chunks(q, mask, *layout):
            scores = _bmm_fp32(q[:, rows], k[:, keys].mT)
            softmax(scores, probs := torch.empty_like(scores, dtype=q.dtype), None, None)
            torch.bmm(probs, v[:, keys], out=out[:, rows])
        ctx.layout = layout
        ctx.save_for_backward(q, k, v, mask)
        return out

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> Any:
        (q, k, v, mask), grad = ctx.saved_tensors, grad.contiguous()
        dq, (dk, dv) = q.new_empty(q.shape), k.new_zeros(2, *k.shape, dtype=torch.float32)
        for rows, keys, softmax in _chunks(q, mask, *ctx.layout):
            scores, grad_probs = _bmm_fp32(q[:, rows], k[:, keys].mT), _bmm_fp32(grad[:, rows], v[:, keys].mT)
            probs, grad_scores = q.new_empty(2, *scores.shape)
            softmax(scores, probs, grad_probs, grad_scores)
            torch.bmm(grad_scores, k[:, keys], out=dq[:, rows])
            dk[:, keys].add_(_bmm_fp32(grad_scores.mT, q[:, rows]))
            dv[:, keys].add_(_bmm_fp32(probs.mT, grad[:, rows]))
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None


def _chunks(
    q: Tensor, mask: Any, offset: int, group_size: int, num_kv_heads: int, scale: float
) -> Iterator[tuple[slice, slice, Any]]:
    """Each chunk's rows of `q`, the keys that it sees, and its launch of the kernel."""
    seqlen_q = q.shape[1] // group_size
    size = clamp(MAX_CHUNK_SCORES // (len(q) * group_size * (offset + seqlen_q)) // 16 * 16, 16, CHUNK_SIZE)
    for start in range(0, seqlen_q, size):
        end = min(start + size, seqlen_q)
        num_rows, num_keys = (end - start) * group_size, cdiv(offset + end, KEY_ALIGNMENT) * KEY_ALIGNMENT
        launch = Launch(
            wide_softmax_kernel,
            (len(q) * num_rows,),
            q.device,
            scale=scale,
            first_position=offset + start,
            num_rows=num_rows,
            num_keys=num_keys,
            group_size=group_size,
            num_kv_heads=num_kv_heads,
            mask_strides=(0, 0) if mask is None else mask.stride()[:2],
            BLOCK=BLOCK,
        )
        chunk_mask = None if mask is None else mask[:, start:]
        yield slice(start * group_size, end * group_size), slice(num_keys), partial(launch, chunk_mask)


def _bmm_fp32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and not torch.version.hip:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())
