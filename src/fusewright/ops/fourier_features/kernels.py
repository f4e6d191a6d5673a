"""out = cat(sin(scale·x @ b), cos(scale·x @ b))

The only large memory traffic is one write of the features; PyTorch moves five times as much.
`common/angles.py` keeps the phases exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.angles import sin_cos_of_dot, split_over_pi
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import RowView, cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of

TILE_ELEMENTS = 1024


@triton.jit(do_not_specialize=["M"])
def fourier_features_kernel(
    x: Pointer, b: Pointer, out: Pointer, M: Scalar, scale_hi: Scalar, scale_lo: Scalar, x_strides: Strides,
    b_strides: Strides, out_strides: Strides, K: tl.constexpr, N: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """M points of K coordinates, and N frequencies."""
    NUM_N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    stride_xm, stride_xk = x_strides
    stride_bk, stride_bn = b_strides
    stride_om, stride_on = out_strides
    offs_m = block_indices(tl.program_id(0) // NUM_N_TILES, BLOCK_M)[:, None]
    offs_n = block_indices(tl.program_id(0) % NUM_N_TILES, BLOCK_N)[None, :]
    mask_m, mask_n = offs_m < M, offs_n < N
    x, b = x + offs_m * stride_xm, b + offs_n * stride_bn
    sin, cos = sin_cos_of_dot(x, stride_xk, mask_m, b, stride_bk, mask_n, scale_hi, scale_lo, K)
    out += offs_m * stride_om
    tl.store(out + offs_n * stride_on, sin, mask=mask_m & mask_n)
    tl.store(out + (offs_n + N) * stride_on, cos, mask=mask_m & mask_n)


def plan(x: Tensor, b: Tensor, scale: float, out: Tensor | None) -> Function:
    x_rows, num_freqs, (scale_hi, scale_lo) = RowView(x), b.shape[1], split_over_pi(scale)
    out_rows = None if out is None else RowView(out)
    in_place = out_rows is not None and not out_rows.copies
    tile_elements = 16 * TILE_ELEMENTS if target_of(x.device) == INTERPRETER else TILE_ELEMENTS
    block_n = clamp(next_power_of_2(num_freqs), 1, 128)
    block_m = tile_elements // block_n
    launch = Launch(
        fourier_features_kernel,
        (cdiv(x_rows.count, block_m) * cdiv(num_freqs, block_n),),
        x.device,
        M=x_rows.count,
        scale_hi=scale_hi,
        scale_lo=scale_lo,
        x_strides=x_rows.strides,
        b_strides=b.stride(),
        out_strides=out_rows.strides if out_rows and in_place else (2 * num_freqs, 1),
        K=x_rows.width,
        N=num_freqs,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    new_out = allocator((*x_rows.leading, 2 * num_freqs), x.dtype, x.device)

    def run(x: Tensor, b: Tensor, scale: float, out: Tensor | None) -> Tensor:
        if out is not None and in_place:
            torch.autograd.graph.increment_version(out)
            launch(x_rows(x), b, out)
            return out
        result = new_out()
        launch(x_rows(x), b, result)
        return result if out is None else out.copy_(result)

    return run
