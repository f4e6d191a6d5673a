"""An RMS norm that writes its rows in the order in which the skinny GEMM's warps read them.

Fused into that GEMM, the norm is repeated by each program, and one load of a row-major x touches 16 cache
lines where this order needs 4. With long rows, that costs more than a launch does.

The order is `[K / 128, 4, M, 4, 8]`: a warp's step, a quarter of a block, the row, the block, the element.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common.projection import Fusion
from fusewright.ops.quantized_linear.fragments import SHORT_K, WARP_K
from fusewright.ops.quantized_linear.packed import unbind4
from fusewright.runtime.language import Block, Constants, Pointer, norm_scale, pdl_launch_dependents, pdl_wait
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import next_power_of_2


def is_profitable(M: int, K: int) -> bool:
    return M in (8, 16) and K > SHORT_K and K % WARP_K == 0


def launcher(x: Tensor, fusion: Fusion, use_pdl: bool) -> Launch:
    M, K = x.shape
    return Launch(
        ordered_norm_kernel, (M,), x.device, FUSION=Fusion(fusion.eps, fusion.norm_offset), M=M, K=K,
        BLOCK_K=next_power_of_2(K), USE_PDL=use_pdl, num_warps=8, launch_pdl=use_pdl,
    )  # fmt: skip


@triton.jit
def ordered_norm_kernel(
    x: Pointer, weight: Pointer, out: Pointer, FUSION: Constants, M: tl.constexpr, K: tl.constexpr,
    BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    m, eighth = tl.program_id(0), tl.arange(0, BLOCK_K // 8)[:, None]
    element, mask = tl.arange(0, 8)[None, :], eighth < K // 8
    scale = norm_scale(tl.load(weight + 8 * eighth + element, mask=mask), FUSION.norm_offset)
    pdl_wait(USE_PDL)
    values = tl.load(x + m * K + 8 * eighth + element, mask=mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(values * values) / K + FUSION.eps)
    tl.store(out + 8 * _position(m, eighth >> 2, eighth & 3, M) + element, values * rstd * scale, mask=mask)


@triton.jit
def load_pairs(
    x: Pointer, m: Block, block: Block, M: tl.constexpr, K: tl.constexpr, IS_MASKED: tl.constexpr
) -> tl.tuple:
    """As `fragments.load_pairs`, of row `m`."""
    words: tl.tuple = ()
    for i in tl.static_range(4):
        offsets = 4 * _position(m, block, i, M)[:, None] + tl.arange(0, 4)[None, :]
        pointers, mask = x.to(tl.pointer_type(tl.uint32)) + offsets, (block < K // 32)[:, None]
        words += unbind4(tl.load(pointers, mask=mask, other=0) if IS_MASKED else tl.load(pointers))
    return words


@triton.jit
def _position(m: Block, block: Block, quarter: Block, M: tl.constexpr) -> Block:
    """In units of eight elements."""
    return (block & -4) * 4 * M + 4 * m + (block & 3) + quarter * 4 * M
