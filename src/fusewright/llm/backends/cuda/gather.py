"""The input of an act-order matrix, in the order of its packed columns, fused with any RMS norm."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import RMSNorm
from fusewright.runtime.language import Pointer, norm_scale, pdl_launch_dependents, pdl_wait
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import clamp, next_power_of_2


def gather(x: Tensor, norm: RMSNorm | None, order: Tensor, out: Tensor, use_pdl: bool) -> None:
    """`out = norm(x)[:, order]`, for contiguous tensors."""
    (rows, size), block = x.shape, next_power_of_2(x.shape[1])
    launch = Launch(
        gather_kernel, (rows,), x.device, SIZE=size, BLOCK=block, EPS=norm and norm.eps,
        OFFSET=norm and norm.offset, USE_PDL=use_pdl, launch_pdl=use_pdl,
        num_warps=clamp(block // 256, 1, 16),
    )  # fmt: skip
    launch(x, norm and norm.weight, order, out)


@triton.jit
def gather_kernel(
    x: Pointer, weight: Pointer, order: Pointer, out: Pointer, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    EPS: tl.constexpr, OFFSET: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    row, n = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    columns = tl.load(order + n, mask=n < SIZE, other=0)
    if weight is not None:
        scale = norm_scale(tl.load(weight + columns).to(tl.float32), OFFSET)
    pdl_wait(USE_PDL)
    y = tl.load(x + row + columns, mask=n < SIZE, other=0.0).to(tl.float32)
    if weight is not None:
        y = y * tl.rsqrt(tl.sum(y * y) / SIZE + EPS) * scale
    tl.store(out + row + n, y, mask=n < SIZE)
