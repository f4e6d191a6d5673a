from torch import Tensor

GOLDEN_RATIO = 0x9E3779B9  # 2³²/φ
FMIX_C1, FMIX_C2 = 0x85EBCA6B, 0xC2B2AE35
_UINT32_MASK = 0xFFFFFFFF


def fmix32(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low half of int64 values."""
    bits = bits & _UINT32_MASK
    bits = (bits ^ (bits >> 16)) * FMIX_C1 & _UINT32_MASK
    bits = (bits ^ (bits >> 13)) * FMIX_C2 & _UINT32_MASK
    return bits ^ (bits >> 16)
