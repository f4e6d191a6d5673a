"""For kernels whose warps each take a slice of K, as a batch of `tl.dot`, and keep operands in registers."""

import triton
import triton.language as tl

from fusewright.runtime import launch
from fusewright.runtime.language import Block, Scalar

_INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def sum_warps(acc: Block) -> Block:
    """`tl.sum(acc, 0)` of `[num_warps, M, N]`, with one trip through shared memory and no shuffles."""
    return _sum_pairs(acc.permute(1, 2, 0))


@triton.jit
def _sum_pairs(values: Block) -> Block:
    """Over the last axis. A split makes Triton bring both halves into one thread."""
    if values.shape[2] == 1:
        return values.reshape(values.shape[0], values.shape[1])
    else:
        even, odd = values.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2).split()
        return _sum_pairs(even + odd)


@triton.jit
def schedule_barrier(non_negative: Scalar) -> None:
    """Keep the loads before this call ahead of the MMAs after it, so that all of them are in flight at once.

    ptxas would sink each load to its first use, and it optimises away any branch but a loop. This loop never
    runs, which it cannot know.
    """
    if not _INTERPRETED and tl.target_info.is_cuda():
        tl.inline_asm_elementwise(
            """{
            .reg .pred never;
            setp.lt.s32 never, $1, 0;
            again: @never nanosleep.u32 0;
            @never bra again;
            mov.u32 $0, 0;
            }""",
            "=r,r", [non_negative], tl.int32, False, 1,
        )  # fmt: skip
