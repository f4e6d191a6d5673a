"""The dropout mask is a hash of (seed, row, column), so any backend can regenerate it for backward."""

import math

import torch
from torch import Tensor

from fusewright.ops.common.hashing.reference import GOLDEN_RATIO, fmix32


def threshold_and_scale(p: float) -> tuple[int, float]:
    """An element is kept, and multiplied by the scale, if the top 24 bits of its hash are ≥ threshold."""
    return round(p * 2**24), 1 / (1 - p) if p < 1 else 0.0


def dropout_add(y: Tensor, residual: Tensor | None, seed: Tensor | None, p: float) -> Tensor:
    if seed is not None:
        rows = torch.arange(math.prod(y.shape[:-1]), device=y.device).view(*y.shape[:-1], 1)
        y = apply_dropout(y, seed, rows, torch.arange(y.shape[-1], device=y.device), p)
    elif residual is None:
        return y.clone()
    return y if residual is None else residual + y


def apply_dropout(y: Tensor, seed: Tensor, rows: Tensor, columns: Tensor, p: float) -> Tensor:
    """Dropout on `y`, given the global row and column indices of its elements."""
    threshold, scale = threshold_and_scale(p)
    keys = fmix32(fmix32(rows ^ seed) + (seed >> 32) + (rows >> 32))
    return torch.where(fmix32(keys + columns * GOLDEN_RATIO) >> 8 >= threshold, y * scale, 0)
