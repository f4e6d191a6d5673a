"""Matrices in the forms that PyTorch multiplies fastest on a CPU, where decoding is bound by reading them.

PyTorch's packed int8 and int4 kernels cannot hold our formats: the first has no groups, and both are
vectorised only for bfloat16 scales and activations. FBGEMM's float16 kernel is as fast as either.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime import compat

MAX_SPLIT_ROWS, NUM_PARTS = 16, 16
MIN_SPLIT_WEIGHTS = 2**16


class StackedMatrix(NamedTuple):
    """The matrices of linear layers that share their input, as one GEMM. It is the `weight` of each."""

    gemm: Callable[[Tensor], Tensor]
    sizes: Sequence[int]  # each layer's out_features
    nbytes: int
    is_float16: bool = False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On AMD's processors MKL runs few rows on one thread, but spreads a `bmm` over all."""
    M, (N, K) = x.shape[0], weight.shape
    if M > MAX_SPLIT_ROWS or x.dtype != torch.float32 or N * K < MIN_SPLIT_WEIGHTS or N % NUM_PARTS:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.expand(NUM_PARTS, M, K), weight.view(NUM_PARTS, -1, K).mT).transpose(0, 1).reshape(M, N)
    return y if bias is None else y.add_(bias)


def stack(weight: Tensor, sizes: Sequence[int], *, as_float16: bool) -> StackedMatrix:
    """With `as_float16`, float32 `weight` is overwritten. Activations and sums stay in float32.

    A power of two takes the largest weight to the top of float16's range, which then holds every bfloat16
    down to 2⁻³¹ of it exactly.
    """
    largest = max(abs(float(bound)) for bound in weight.aminmax()) if as_float16 else math.nan
    if not 2**-100 < largest < math.inf:  # FBGEMM would clamp an infinity, and so hide it
        return StackedMatrix(lambda x: linear(x, weight), sizes, weight.nbytes)
    assert compat.FLOAT16_GEMM is not None
    prepack, gemm = compat.FLOAT16_GEMM
    scale = weight.new_tensor(2.0 ** math.ceil(math.log2(largest / torch.finfo(torch.float16).max)))
    packed = prepack(weight.div_(scale), None)
    return StackedMatrix(lambda x: gemm(x, packed).mul_(scale), sizes, weight.nbytes // 2, is_float16=True)
