from torch import Tensor

STEP, FIRST, SECOND = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35  # 2³²/φ, and the multipliers of MurmurHash3
_WORD = 0xFFFFFFFF


def mix(bits: Tensor) -> Tensor:
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * FIRST & _WORD
    bits = (bits ^ (bits >> 13)) * SECOND & _WORD
    return bits ^ (bits >> 16)
