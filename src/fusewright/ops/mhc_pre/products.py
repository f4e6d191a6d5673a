"""What the products with `fn` share, forward and backward."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Block, Constants, Pointer
from fusewright.runtime.layout import clamp, next_power_of_2
from fusewright.runtime.target import target_of


class Sizes(NamedTuple):
    streams: int
    width: int
    length: int  # of a token's streams, end to end
    mixes: int  # rows of fn: 2n + n²
    chunk: int  # of those, how many a block takes at a time
    record: int  # the length of a token's record: z, pre and 1 / rms
    precision: str  # of float32 products

    @staticmethod
    def of(x: Tensor) -> "Sizes":
        n, width = x.shape[-2:]
        mixes, precision = n * (n + 2), target_of(x.device).float32_precision
        return Sizes(
            n, width, n * width, mixes, clamp(next_power_of_2(mixes), 16, 64), mixes + n + 1, precision
        )


@triton.jit
def load_fn(fn: Pointer, j: Block, k: Block, inside: Block, S: Constants) -> Block:
    """Rows `j` and columns `k` of `fn`, with zeros in the columns that are not `inside`."""
    place = fn + j[:, None].to(tl.int64) * S.length + k[None, :]
    return tl.load(place, mask=(j < S.mixes)[:, None] & inside[None, :], other=0.0)
