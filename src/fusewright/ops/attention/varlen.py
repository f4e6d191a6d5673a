"""Expands `cu_seqlens` to `seq_bounds[total_tokens, 2]`: the start and stop of each token's sequence."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv

BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["num_seqs", "search_steps", "total_tokens"])
def seq_bounds_kernel(
    cu_seqlens: Pointer, seq_bounds: Pointer, num_seqs: Scalar, search_steps: Scalar, total_tokens: Scalar
) -> None:
    """Unless `cu_seqlens` is non-decreasing from 0 to `total_tokens`, every stop is -1."""
    invalid = tl.zeros((BLOCK,), tl.int1) | (tl.load(cu_seqlens) != 0)
    invalid |= tl.load(cu_seqlens + num_seqs) != total_tokens
    for start in range(0, num_seqs, BLOCK):
        seq = tl.minimum(start + tl.arange(0, BLOCK), num_seqs - 1)
        invalid |= tl.load(cu_seqlens + seq) > tl.load(cu_seqlens + seq + 1)
    valid = tl.max(invalid.to(tl.int32)) == 0

    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    low, high = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32) + num_seqs
    for _ in range(search_steps):  # binary search, with cu_seqlens[low] <= token < cu_seqlens[high]
        middle = low + (high - low) // 2
        go_right = tl.load(cu_seqlens + middle) <= token
        low, high = tl.where(go_right, middle, low), tl.where(go_right, high, middle)
    mask = token < total_tokens
    tl.store(seq_bounds + 2 * token, tl.where(valid, tl.load(cu_seqlens + low), 0), mask=mask)
    tl.store(seq_bounds + 2 * token + 1, tl.where(valid, tl.load(cu_seqlens + high), -1), mask=mask)


def plan_seq_bounds(cu_seqlens: Tensor | None, total_tokens: int) -> Callable[..., Tensor | None]:
    if cu_seqlens is None:
        return lambda _: None
    num_seqs, device = len(cu_seqlens) - 1, cu_seqlens.device
    sizes = {"num_seqs": num_seqs, "search_steps": num_seqs.bit_length(), "total_tokens": total_tokens}
    launch = Launch(seq_bounds_kernel, (cdiv(total_tokens, BLOCK.value),), device, **sizes)
    new_seq_bounds = allocator((total_tokens, 2), torch.int32, device)

    def run(cu_seqlens: Tensor) -> Tensor:
        launch(cu_seqlens.contiguous(), seq_bounds := new_seq_bounds())
        return seq_bounds

    return run
