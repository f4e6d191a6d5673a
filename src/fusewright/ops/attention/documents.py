"""From `cu_seqlens` to where each token's document starts and stops."""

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


@triton.jit(do_not_specialize=["documents", "halvings", "tokens"])
def find_documents_kernel(
    borders: Pointer, table: Pointer, documents: Scalar, halvings: Scalar, tokens: Scalar
) -> None:
    """If the borders do not climb from 0 to `tokens`, every document stops at -1."""
    faults = tl.zeros((BLOCK,), tl.int1) | (tl.load(borders) != 0) | (tl.load(borders + documents) != tokens)
    for first in range(0, documents, BLOCK):
        n = tl.minimum(first + tl.arange(0, BLOCK), documents - 1)
        faults |= tl.load(borders + n) > tl.load(borders + n + 1)
    sound = tl.max(faults.to(tl.int32)) == 0

    t = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    low, high = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32) + documents
    for _ in range(halvings):  # borders[low] <= t < borders[high]
        middle = low + (high - low) // 2
        reached = tl.load(borders + middle) <= t
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    tl.store(table + 2 * t, tl.where(sound, tl.load(borders + low), 0), mask=t < tokens)
    tl.store(table + 2 * t + 1, tl.where(sound, tl.load(borders + high), -1), mask=t < tokens)


def finder(cu_seqlens: Tensor | None, tokens: int) -> Callable[..., Tensor | None]:
    if cu_seqlens is None:
        return lambda _: None
    documents, device = len(cu_seqlens) - 1, cu_seqlens.device
    sizes = {"documents": documents, "halvings": documents.bit_length(), "tokens": tokens}
    launch = Launch(find_documents_kernel, (cdiv(tokens, BLOCK.value),), device, **sizes)
    new_table = allocator((tokens, 2), torch.int32, device)

    def find(cu_seqlens: Tensor) -> Tensor:
        launch(cu_seqlens.contiguous(), table := new_table())
        return table

    return find
