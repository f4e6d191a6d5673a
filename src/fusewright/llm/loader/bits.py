"""Reading fields out of packed bytes."""

import torch
from torch import Tensor


def reinterpret(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes along the last axis, which need not be aligned, as little-endian numbers."""
    return raw.clone(memory_format=torch.contiguous_format).view(-1).view(dtype).view(*raw.shape[:-1], -1)


def unpack_bits(raw: Tensor, bits: int, run: int = 1) -> Tensor:
    """The `bits`-bit fields of the bytes along the last axis.

    Each `run` of bytes holds several runs of fields, the first in the lowest bits.
    """
    runs = raw.unflatten(-1, (-1, run))
    return torch.stack([(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -2).flatten(-3)
