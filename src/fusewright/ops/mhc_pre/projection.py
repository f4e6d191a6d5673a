"""The problem shape and the loads that the forward and backward GEMMs share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime import launch
from fusewright.runtime.language import Block, Constants, Pointer
from fusewright.runtime.layout import clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, target_of

_INTERPRETED = tl.constexpr(launch.INTERPRETED)

MIN_SINGLE_PASS_BYTES = 64 << 20  # of the streams. At half of it, two more launches save only 12 µs.


class ProblemShape(NamedTuple):
    """Of the projection `x.flatten(-2) @ fn.T`, where `fn` is `[N, K]`."""

    num_streams: int
    hidden_size: int
    K: int  # num_streams · hidden_size
    N: int  # 2 · num_streams + num_streams²
    block_n: int
    stats_size: int  # values saved per token for backward: z, pre and rstd = 1 / rms
    precision: str  # `input_precision` for float32

    @staticmethod
    def of(x: Tensor) -> "ProblemShape":
        num_streams, hidden_size = x.shape[-2:]
        N = num_streams * (num_streams + 2)
        return ProblemShape(
            num_streams=num_streams,
            hidden_size=hidden_size,
            K=num_streams * hidden_size,
            N=N,
            block_n=clamp(next_power_of_2(N), 16, 64),
            stats_size=N + num_streams + 1,
            precision=target_of(x.device).float32_precision,
        )


def takes_single_pass(x: Tensor, fn: Tensor) -> bool:
    """Whether the backward kernel that reads the streams from DRAM only once applies, and is the faster."""
    (num_streams, hidden_size), target = x.shape[-2:], target_of(x.device)
    has_tiles = num_streams == 4 and hidden_size % 1024 == 0 and x.dtype == fn.dtype == torch.bfloat16
    if target == INTERPRETER:
        return has_tiles
    # A group has up to one program for each 64 columns, and must fit on the GPU.
    fits = target.name == "sm_90" and hidden_size // 64 <= target.num_sms
    return has_tiles and fits and x.nbytes >= MIN_SINGLE_PASS_BYTES


@triton.jit
def load_fn(fn: Pointer, offs_n: Block, offs_k: Block, mask_k: Block, SHAPE: Constants) -> Block:
    ptrs = fn + offs_n[:, None].to(tl.int64) * SHAPE.K + offs_k[None, :]
    return tl.load(ptrs, mask=(offs_n < SHAPE.N)[:, None] & mask_k[None, :], other=0.0)


@triton.jit
def load_grad_proj(
    grad_proj: Pointer, offs_m: Block, mask_m: Block, offs_n: Block, SHAPE: Constants
) -> Block:
    mask = mask_m & (offs_n < SHAPE.N)[None, :]
    return tl.load(grad_proj + offs_m * SHAPE.N + offs_n[None, :], mask=mask, other=0.0)


@triton.jit
def to_float32(x: Block) -> Block:
    """For NVIDIA. A pair of bfloat16 takes two instructions, where Triton's cast takes three."""
    if not _INTERPRETED and x.dtype == tl.bfloat16:
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(unpack, "=&r,=r,r", [x], tl.float32, True, 2)
    else:
        return x.to(tl.float32)
