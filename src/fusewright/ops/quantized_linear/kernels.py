"""out = rms_norm(x) @ w.T + bias + residual, for several packed weights in one grid; or a GLU of two.

Weights are read only in their packed form. A program takes one row of x (`gemv`), or in 16 bits a whole small
batch (`skinny_gemm`). For larger M the weight is dequantised to memory, and cuBLAS runs the GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.projection import NO_FUSION, Fusion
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
    x: Pointer, norm_weight: Pointer, residual: Pointer, weights: tl.tuple, biases: tl.tuple, outs: tl.tuple,
    M: Scalar, out_features: tl.tuple, FUSION: Constants, K: tl.constexpr, SKINNY_GEMM: tl.constexpr,
    LAYOUTS: tl.tuple, TILE: Constants,
) -> None:  # fmt: skip
    """Each weight has its own output (QKV), or two weights (gate and up) share one."""
    project: tl.constexpr = skinny_gemm.project if SKINNY_GEMM else gemv.project
    if SKINNY_GEMM:  # it takes the number of rows as `m`, and the GEMV takes the index of one
        m, pid_n, block_n = M, tl.program_id(0), skinny_gemm.BLOCK_N
    else:
        m, pid_n = (tl.program_id(0) % M).to(tl.int64), tl.program_id(0) // M
        block_n = TILE.num_groups * TILE.rows_per_group
    if len(weights) > len(outs):
        project(
            x, norm_weight, weights[0], biases[0], weights[1], biases[1], None, outs[0], m, pid_n,
            out_features[0], FUSION, K, LAYOUTS[0], LAYOUTS[1], TILE,
        )  # fmt: skip
    else:
        for i in tl.static_range(len(weights)):
            if len(weights) == 1 or (pid_n >= 0) & (pid_n < tl.cdiv(out_features[i], block_n)):
                project(
                    x, norm_weight, weights[i], biases[i], None, None, residual, outs[i], m, pid_n,
                    out_features[i], FUSION, K, LAYOUTS[i], LAYOUTS[i], TILE,
                )  # fmt: skip
            pid_n -= tl.cdiv(out_features[i], block_n)


def uses_skinny_gemm(M: int, dtype: torch.dtype, formats: Sequence[Format | None]) -> bool:
    """Whether a launch takes the skinny GEMM, which cannot fuse the RMS norm."""
    return MIN_SKINNY_GEMM_M <= M <= skinny_gemm.MAX_M and dtype.itemsize == 2 and all(formats)


def launcher(
    x: Tensor,
    out_features: Sequence[int],
    formats: Sequence[Format | None],
    *,
    fusion: Fusion = NO_FUSION,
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
        FUSION=fusion,
        K=K,
        SKINNY_GEMM=is_skinny_gemm,
        LAYOUTS=tuple(layouts),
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
        launch(x, None, None, (data.contiguous(),), (bias,), (out,))
        return out

    return run
