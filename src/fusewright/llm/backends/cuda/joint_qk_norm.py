"""The RMS norms of a token's whole q and k, in one launch. An attention program sees too few heads for them.

Everything is float32 until the store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import RMSNorm
from fusewright.runtime.language import Pointer, norm_scale, pdl_launch_dependents, pdl_wait
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import clamp, next_power_of_2


def launcher(q: Tensor, k: Tensor, norm: RMSNorm, use_pdl: bool) -> Launch:
    """For contiguous tensors, and two norms with the constants of this one."""
    block = next_power_of_2(q.shape[1])
    return Launch(
        joint_qk_norm_kernel, (len(q), 2), q.device, Q_SIZE=q.shape[1], K_SIZE=k.shape[1], BLOCK=block,
        EPS=norm.eps, OFFSET=norm.offset, USE_PDL=use_pdl, launch_pdl=use_pdl,
        num_warps=clamp(block // 256, 1, 16),
    )  # fmt: skip


@triton.jit
def joint_qk_norm_kernel(
    q: Pointer, k: Pointer, q_weight: Pointer, k_weight: Pointer, q_out: Pointer, k_out: Pointer,
    Q_SIZE: tl.constexpr, K_SIZE: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)  # attention loads its first keys and values meanwhile
    if tl.program_id(1) == 0:
        _norm_row(q, q_weight, q_out, Q_SIZE, BLOCK, EPS, OFFSET, USE_PDL)
    else:
        _norm_row(k, k_weight, k_out, K_SIZE, BLOCK, EPS, OFFSET, USE_PDL)


@triton.jit
def _norm_row(
    x: Pointer, weight: Pointer, out: Pointer, SIZE: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr,
    OFFSET: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    scale = norm_scale(tl.load(weight + n, mask=n < SIZE), OFFSET)
    pdl_wait(USE_PDL)
    y = tl.load(x + row + n, mask=n < SIZE, other=0.0).to(tl.float32)
    tl.store(out + row + n, y * tl.rsqrt(tl.sum(y * y) / SIZE + EPS) * scale, mask=n < SIZE)
