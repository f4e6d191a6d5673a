import triton
import triton.language as tl

from fusewright.ops.common.hashing import reference
from fusewright.runtime.language import Block

GOLDEN_RATIO, _FMIX_C1, _FMIX_C2 = map(
    tl.constexpr, (reference.GOLDEN_RATIO, reference.FMIX_C1, reference.FMIX_C2)
)


@triton.jit
def fmix32(bits: Block) -> Block:
    bits = (bits ^ (bits >> 16)) * _FMIX_C1
    bits = (bits ^ (bits >> 13)) * _FMIX_C2
    return bits ^ (bits >> 16)
