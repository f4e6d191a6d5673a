"""The sizes at which a layer changes its path, by measurements on an H100."""

import torch
from torch import Tensor

from fusewright.ops.common.linear import is_aligned
from fusewright.runtime.layout import matrix_shape


def product_wins(x: Tensor, weight: Tensor) -> bool:
    """Whether our forward kernel beats cuBLAS and a separate activation."""
    rows, width = matrix_shape(x)
    if rows == 1 or x.dtype == torch.float32:
        return rows == 1
    return rows <= 16 or (width <= 1536 and is_aligned(weight))  # or cuBLAS gains more than the fusion saves


def is_light(x: Tensor, weight: Tensor) -> bool:
    """Whether the GPU has too little work to hide cuBLAS's launches from a backward pass in Python."""
    return matrix_shape(x)[0] * weight.numel() < 2**36
