"""out = rms_norm(x) @ w.T + bias + residual, for up to three packed weights in one grid; or SwiGLU of two.

Weights are read only in their packed form. A program takes one row of x (`gemv`), or in 16 bits a whole small
batch (`skinny_gemm`). For larger M the weight is dequantised to memory, and cuBLAS runs the GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.quantized_linear import dequant, gemv, skinny_gemm
from fusewright.ops.quantized_linear.format import DENSE, Format, Layout
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, matrix_shape, without_autocast
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

MAX_GEMV_M = 8  # with more rows, dequantising for cuBLAS is faster than a GEMV per row
MIN_SKINNY_GEMM_M = 3  # two rows are faster as two GEMVs
MAX_K = 2**16  # the longest row that a program's registers hold


@triton.jit(do_not_specialize=["M"])
def quantized_linear_kernel(
    x: Pointer, norm_weight: Pointer, residual: Pointer, w0: Pointer, w1: Pointer, w2: Pointer,
    b0: Pointer, b1: Pointer, b2: Pointer, out0: Pointer, out1: Pointer, out2: Pointer,
    M: Scalar, out_features: tl.tuple, eps: Scalar, K: tl.constexpr, SKINNY_GEMM: tl.constexpr,
    L0: Constants, L1: Constants, L2: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """One weight and one output; three of each (QKV); or two weights (gate and up) and one output.

    L0, L1 and L2 are the `Layout`s of the weights.
    """
    project: tl.constexpr = skinny_gemm.project if SKINNY_GEMM else gemv.project
    if SKINNY_GEMM:  # it takes the number of rows as `m`, and the GEMV takes the index of one
        m, pid_n, block_n = M, tl.program_id(0), skinny_gemm.BLOCK_N
    else:
        m, pid_n = (tl.program_id(0) % M).to(tl.int64), tl.program_id(0) // M
        block_n = TILE.num_groups * TILE.rows_per_group
    if out1 is None:
        N = out_features[0]
        project(x, norm_weight, w0, b0, w1, b1, residual, out0, m, pid_n, N, eps, K, L0, L1, TILE)
    else:
        N0, N1, N2 = out_features
        start1 = tl.cdiv(N0, block_n)
        start2 = start1 + tl.cdiv(N1, block_n)
        if pid_n < start1:
            project(x, norm_weight, w0, b0, None, None, None, out0, m, pid_n, N0, eps, K, L0, L0, TILE)
        elif pid_n < start2:
            pid_n -= start1
            project(x, norm_weight, w1, b1, None, None, None, out1, m, pid_n, N1, eps, K, L1, L1, TILE)
        else:
            pid_n -= start2
            project(x, norm_weight, w2, b2, None, None, None, out2, m, pid_n, N2, eps, K, L2, L2, TILE)


def uses_skinny_gemm(M: int, dtype: torch.dtype, formats: Sequence[Format | None]) -> bool:
    """Whether a launch takes the skinny GEMM, which cannot fuse the RMS norm."""
    return MIN_SKINNY_GEMM_M <= M <= skinny_gemm.MAX_M and dtype.itemsize == 2 and all(formats)


def launcher(
    x: Tensor,
    out_features: Sequence[int],
    formats: Sequence[Format | None],
    *,
    eps: float = 0.0,
    use_pdl: bool = False,
) -> Launch:
    """For contiguous tensors. `out_features` has an entry per output, and a format of None is unquantised."""
    (M, K), target = matrix_shape(x), target_of(x.device)
    layouts = [DENSE if format is None else Layout.of(format, K) for format in formats]
    tile: Any
    if is_skinny_gemm := uses_skinny_gemm(M, x.dtype, formats):
        tile = skinny_gemm.config(M, sum(out_features), K, target)
        num_programs = sum(cdiv(N, skinny_gemm.BLOCK_N.value) for N in out_features)
    else:
        max_bits = max(layout.bits or 32 for layout in layouts)
        tile = gemv.config(sum(out_features), K, len(formats) // len(out_features), max_bits, target)
        num_programs = M * sum(cdiv(N, tile.num_groups * tile.rows_per_group) for N in out_features)
    return Launch(
        quantized_linear_kernel,
        (num_programs,),
        x.device,
        M=M,
        out_features=tuple(out_features),
        eps=eps,
        K=K,
        SKINNY_GEMM=is_skinny_gemm,
        **dict(zip(("L0", "L1", "L2"), [*layouts, DENSE, DENSE], strict=False)),
        TILE=tile._replace(use_pdl=use_pdl),
        num_warps=tile.num_warps,
        num_stages=1,
        launch_pdl=use_pdl,
    )


def plan(x: Tensor, data: Tensor, bias: Tensor | None, in_features: int, *format: Any) -> Function:
    M, formats = matrix_shape(x)[0], [Format(*format)]
    if not (0 < in_features <= MAX_K and (M <= MAX_GEMV_M or uses_skinny_gemm(M, x.dtype, formats))):
        dequantize = dequant.plan(x, data, None, in_features, *format)
        linear = without_autocast(torch.nn.functional.linear)
        return lambda x, data, bias, *options: linear(x, dequantize(x, data, None), bias)
    launch = launcher(x, [len(data)], formats)
    new_out = allocator((*x.shape[:-1], len(data)), x.dtype, x.device)

    def run(x: Tensor, data: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        bias, out = None if bias is None else bias.contiguous(), new_out()
        x = x.contiguous()
        x = x.clone() if x.data_ptr() % 16 else x  # the kernel reads it as 32-bit words
        launch(x, None, None, data.contiguous(), None, None, bias, None, None, out, None, None)
        return out

    return run
