"""L2 prefetch of part of a later kernel's weights, while a decode step leaves memory bandwidth unused.

The prefetched chunks are strided through the matrix. A contiguous range would be consumed at once and leave
DRAM idle again. Strided, they speed up every wave of CTAs a little while DRAM stays busy with the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Constants, Pointer, Scalar, prefetch_l2

CHUNK_BYTES = 3072  # much smaller requests cost more to issue than they save


class L2Prefetch(NamedTuple):
    """Which chunks of a weight to prefetch. Offsets and sizes are in bytes."""

    offset: int = 0
    num_chunks: int = 0
    stride: int = 0
    chunk_bytes: int = CHUNK_BYTES

    @staticmethod
    def of(weight: Tensor, skip_bytes: int, max_bytes: int) -> "L2Prefetch":
        """Skip the `skip_bytes` that PDL loads early anyway, and take up to a quarter of the rest."""
        remaining = max(weight.nbytes - skip_bytes, 0)
        num_chunks = min(max_bytes, remaining // 4) // CHUNK_BYTES
        return L2Prefetch(skip_bytes, num_chunks, remaining // max(num_chunks, 1) // 128 * 128)


NO_PREFETCH = L2Prefetch()


@triton.jit
def prefetch_weight(weight: Pointer, pid: Scalar, num_programs: Scalar, PREFETCH: Constants) -> None:
    """Prefetch this program's share of the chunks."""
    if PREFETCH.num_chunks > 0:
        for i in range(pid, PREFETCH.num_chunks, num_programs):
            address = weight.to(tl.int64) + PREFETCH.offset + tl.cast(i, tl.int64) * PREFETCH.stride
            prefetch_l2(address, PREFETCH.chunk_bytes)
