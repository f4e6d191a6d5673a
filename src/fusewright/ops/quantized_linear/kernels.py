"""out = rms_norm(x) @ w.T + bias + residual, for several packed weights in one grid; or a GLU of two.

Weights are read only in their packed form. Tensor cores take one row of x in bfloat16 (`mma_gemv`), or a
small batch in 16 bits (`skinny_gemm`). Otherwise each row has its own programs (`gemv`). For larger M the
weight is dequantised to memory, and cuBLAS runs the GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.pacing import NO_PACING, Pacing, wait_for_turn
from fusewright.ops.common.prefetch import NO_PREFETCH, L2Prefetch
from fusewright.ops.common.projection import NO_FUSION, Fusion, find_weight, pick
from fusewright.ops.quantized_linear import dequant, gemv, mma_gemv, skinny_gemm
from fusewright.ops.quantized_linear.format import DENSE, Format, Layout
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, pdl_launch_dependents
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import aligned, cdiv, matrix_shape, without_autocast
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of

MAX_GEMV_M = 8  # with more rows, dequantising for cuBLAS is faster than a GEMV per row
MAX_K = 2**16  # the longest row that a program's registers hold


@triton.jit(do_not_specialize=["M"])
def quantized_linear_kernel(
    x: Pointer, norm_weight: Pointer, residual: Pointer, weights: tl.tuple, biases: tl.tuple, outs: tl.tuple,
    next_weight: Pointer, M: Scalar, out_features: tl.tuple, FUSION: Constants, K: tl.constexpr,
    METHOD: tl.constexpr, LAYOUTS: tl.tuple, FIRST_ALIKE: tl.tuple, TILE: Constants, PREFETCH: Constants,
    PACING: Constants,
) -> None:  # fmt: skip
    """Each weight has its own output (QKV), or two weights (gate and up) share one.

    LAYOUTS has a tuple for each output. Those with equal layouts run the code of the first of them, which
    FIRST_ALIKE names. All weights have a bias, or none has.
    """
    if PACING.num_programs > 0:
        pdl_launch_dependents(TILE.use_pdl)
        wait_for_turn(PACING)
    project: tl.constexpr = (
        gemv.project
        if METHOD == "gemv"
        else mma_gemv.project
        if METHOD == "mma_gemv"
        else skinny_gemm.project
    )
    if METHOD == "gemv":  # it takes the index of a row as `m`, and the others take the number of rows
        m, pid = (tl.program_id(0) % M).to(tl.int64), tl.program_id(0) // M
        index, pid_n = find_weight(pid, out_features, TILE.num_groups * TILE.rows_per_group)
    else:
        m = M
        index, pid_n = find_weight(tl.program_id(0), out_features, TILE.block_n)
    out, N = pick(outs, index), pick(out_features, index)
    if len(outs) == 1:
        project(
            x, norm_weight, weights, biases, residual, out, next_weight, m, pid_n, N, FUSION, K, LAYOUTS[0],
            TILE, PREFETCH,
        )  # fmt: skip
    else:
        bias = (None,) if biases[0] is None else (pick(biases, index),)
        for i in tl.static_range(len(outs)):
            if FIRST_ALIKE[i] == i:
                w, is_alike = weights[i], index == i
                for j in tl.static_range(i + 1, len(outs)):
                    if FIRST_ALIKE[j] == i:
                        w, is_alike = tl.where(index == j, weights[j], w), is_alike | (index == j)
                if is_alike:
                    project(
                        x, norm_weight, (w,), bias, None, out, next_weight, m, pid_n, N, FUSION, K,
                        LAYOUTS[i], TILE, PREFETCH,
                    )  # fmt: skip


def method(x: Tensor, formats: Sequence[Format | None]) -> str:
    """The name of the module that multiplies these rows."""
    (M, K), target = matrix_shape(x), target_of(x.device)
    if x.itemsize != 2 or K % 8 or not all(formats) or M > skinny_gemm.MAX_M:
        return "gemv"
    if M > 1:
        return "skinny_gemm"
    has_subnormal_mma = target.is_nvidia or target.name == INTERPRETER.name
    return "mma_gemv" if x.dtype == torch.bfloat16 and has_subnormal_mma else "gemv"


def fuses_norm(x: Tensor, formats: Sequence[Format | None]) -> bool:
    return x.dtype == torch.bfloat16 or method(x, formats) == "gemv"


def block_registers(layouts: Sequence[Layout]) -> int:
    """The most that a block takes beside its entry: one for each bit of a code, and one for a super-block."""
    return max((layout.bits or 32) + (layout.nested > 0) for layout in layouts)


def launcher(
    x: Tensor,
    out_features: Sequence[int],
    formats: Sequence[Format | None],
    *,
    fusion: Fusion = NO_FUSION,
    use_pdl: bool = False,
    prefetch: L2Prefetch = NO_PREFETCH,
    pacing: Pacing = NO_PACING,
    is_x_ordered: bool = False,
) -> Launch:
    """For contiguous tensors. `out_features` has an entry per output, and a format of None is unquantised."""
    (M, K), name, num_weights = matrix_shape(x), method(x, formats), len(formats) // len(out_features)
    target = target_of(x.device)
    layouts = [DENSE if format is None else Layout.of(format, K) for format in formats]
    if (
        name == "mma_gemv"
        and use_pdl
        and len(formats) == 1
        and skinny_gemm.is_small(out_features[0], K, target)
    ):
        name = "skinny_gemm"  # which has less left to do after its wait
    module: Any = {"gemv": gemv, "mma_gemv": mma_gemv, "skinny_gemm": skinny_gemm}[name]
    max_bits = block_registers(layouts)
    tile = module.config(M, sum(out_features), K, num_weights, max_bits, target)
    tile = tile._replace(use_pdl=use_pdl)
    if module is not gemv:
        is_whole = all(N % tile.block_n == 0 for N in out_features)
        tile = tile._replace(is_whole=is_whole, is_x_ordered=is_x_ordered)
    num_tiles = sum(cdiv(N, tile.block_n) for N in out_features)
    return Launch(
        quantized_linear_kernel,
        (num_tiles * (M if module is gemv else 1),),
        x.device,
        M=M,
        out_features=tuple(out_features),
        FUSION=fusion,
        K=K,
        METHOD=name,
        LAYOUTS=tuple((layout,) for layout in layouts) if num_weights == 1 else (tuple(layouts),),
        FIRST_ALIKE=tuple(tl.constexpr(layouts.index(layout)) for layout in layouts),
        TILE=tile,
        PREFETCH=prefetch,
        PACING=pacing,
        num_warps=tile.num_warps,
        num_stages=1,
        launch_pdl=use_pdl,
        **({"maxnreg": tile.max_registers} if tile.max_registers and target.is_nvidia else {}),
    )


def plan(x: Tensor, data: Tensor, bias: Tensor | None, in_features: int, *format: Any) -> Function:
    M, formats = matrix_shape(x)[0], [Format(*format)]
    if not (0 < in_features <= MAX_K and (M <= MAX_GEMV_M or method(x, formats) != "gemv")):
        dequantize = dequant.plan(x, data, None, in_features, *format)
        linear = without_autocast(torch.nn.functional.linear)
        return lambda x, data, bias, *options: linear(x, dequantize(x, data, None), bias)
    launch = launcher(x, [len(data)], formats)
    new_out = allocator((*x.shape[:-1], len(data)), x.dtype, x.device)

    def run(x: Tensor, data: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        bias, out = None if bias is None else bias.contiguous(), new_out()
        launch(aligned(x), None, None, (data.contiguous(),), (bias,), (out,), None)
        return out

    return run
