"""The problem shape and the load of `fn`, shared by the forward and backward GEMMs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Block, Constants, Pointer
from fusewright.runtime.layout import clamp, next_power_of_2
from fusewright.runtime.target import target_of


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


@triton.jit
def load_fn(fn: Pointer, offs_n: Block, offs_k: Block, mask_k: Block, SHAPE: Constants) -> Block:
    ptrs = fn + offs_n[:, None].to(tl.int64) * SHAPE.K + offs_k[None, :]
    return tl.load(ptrs, mask=(offs_n < SHAPE.N)[:, None] & mask_k[None, :], other=0.0)
