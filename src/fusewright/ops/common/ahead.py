"""Reading some of a later kernel's weights into L2, for the moments when a decode step leaves memory idle.

The pieces are spread through the matrix. A run of them would be used up at once, with memory idle again;
spread, they make each wave of blocks a little quicker while memory stays busy with the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Constants, Pointer, Scalar, prefetch_l2

PIECE = 3072  # bytes. Much smaller ones cost more to ask for than they save.


class Ahead(NamedTuple):
    """Where the pieces lie in a matrix, in bytes."""

    first: int = 0
    pieces: int = 0
    stride: int = 0
    size: int = PIECE

    @staticmethod
    def of(weight: Tensor, skipped: int, wanted: int) -> "Ahead":
        """Up to `wanted` bytes, or a quarter, of what follows the `skipped` that are fetched early anyway."""
        rest = max(weight.nbytes - skipped, 0)
        pieces = min(wanted, rest // 4) // PIECE
        return Ahead(skipped, pieces, rest // max(pieces, 1) // 128 * 128)


NOTHING_AHEAD = Ahead()


@triton.jit
def read_ahead(weight: Pointer, block: Scalar, blocks: Scalar, AHEAD: Constants) -> None:
    """This block's share of the pieces."""
    if AHEAD.pieces > 0:
        for i in range(block, AHEAD.pieces, blocks):
            prefetch_l2(weight.to(tl.int64) + AHEAD.first + tl.cast(i, tl.int64) * AHEAD.stride, AHEAD.size)
