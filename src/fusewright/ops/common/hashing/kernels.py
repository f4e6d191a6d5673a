import triton
import triton.language as tl

from fusewright.ops.common.hashing import reference
from fusewright.runtime.language import Block

STEP, _FIRST, _SECOND = map(tl.constexpr, (reference.STEP, reference.FIRST, reference.SECOND))


@triton.jit
def mix(bits: Block) -> Block:
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND
    return bits ^ (bits >> 16)
