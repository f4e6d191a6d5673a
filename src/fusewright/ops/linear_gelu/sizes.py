"""The sizes at which a layer changes its path, by measurements on an H100.

Rows of an awkward length are loaded an element at a time, so those have lower limits.
"""

import torch
from torch import Tensor

from fusewright.runtime.layout import matrix_shape


def product_wins(x: Tensor, weight: Tensor) -> bool:
    """Whether our forward kernel beats cuBLAS and a separate activation."""
    rows, width = matrix_shape(x)
    if x.dtype == torch.float32:
        return rows == 1
    # Past that width, cuBLAS gains more than the fusion saves.
    return rows <= 16 or (width <= 1536 and _is_aligned(weight))


def is_small(x: Tensor, weight: Tensor) -> bool:
    """Whether our backward products keep up with cuBLAS's, which take longer to launch."""
    rows, outputs, weights = matrix_shape(x)[0], weight.shape[0], weight.numel()
    if x.dtype.itemsize != 2:
        return False
    if _is_aligned(weight):  # a block walks all the rows, or all the outputs
        return rows <= 6144 and outputs <= 6144 and weights <= 2**23 and rows * weights <= 2**34
    return rows <= 512 and outputs <= 3072 and weights <= 2**21


def is_light(x: Tensor, weight: Tensor) -> bool:
    """Whether the GPU has too little work to hide cuBLAS's launches from a backward pass in Python."""
    return matrix_shape(x)[0] * weight.numel() < 2**36 and not is_small(x, weight)


def _is_aligned(weight: Tensor) -> bool:
    return weight.shape[0] % 16 == 0 and weight.shape[1] % 16 == 0
