"""The packed layout shared by every quantised format.

    weight = scale · (value(code) − zero) + offset

A row is a sequence of 32-bit words in four sections. Weights come in blocks of 32, and a block is eight quads
of four consecutive weights. Byte j of a word always belongs to weight j of a quad.

- The low L bits of the codes, where L is 2, 4 or 8. A block has L words, and quad i is in word i % L, from
  bit L · (i // L) of each byte.
- The other H bits, for 3, 5 and 6 bits. A block has H words, and quad i is in word i · H // 8, from bit
  i · H % 8 of each byte.
- An entry for each group: its scale, and then any offset or zero point. Both are of `scale_type`, or if
  `nested`, integers of that many bits: signed bytes, or unsigned nibbles with the scale in the low one.
- If `nested` (the K-quants), for each super-block of 256 weights, the two float16 factors of those integers.
"""

from typing import NamedTuple

from fusewright.runtime.layout import cdiv

BLOCK_SIZE, SUPER_BLOCK_SIZE = 32, 256
SCALE_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "e8m0": 8}  # e8m0 is 2^(byte − 127)


class Codebook(NamedTuple):
    """value(code) = levels[code] · step, where the levels fit int8 and the step is a power of two."""

    levels: tuple[int, ...]
    step: float = 1.0


def _symmetric(*magnitudes: int) -> tuple[int, ...]:
    return *magnitudes, *(-m for m in magnitudes)


CODEBOOKS = {
    "e2m1": Codebook(_symmetric(0, 1, 2, 3, 4, 6, 8, 12), 1 / 2),
    "iq4": Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    # ggml codes several weights of these types at once, but each takes one of a few values.
    "iq3_s": Codebook(_symmetric(1, 3, 5, 7, 9, 11, 13, 15)),
    "iq3_xxs": Codebook(_symmetric(2, 6, 10, 14, 18, 22, 26, 31), 1 / 2),
    "iq2": Codebook(_symmetric(8, 25, 43, 0), 1 / 8),
    "iq1": Codebook((-7, 1, 9, 0, -9, -1, 7, 0), 1 / 8),
}


class Format(NamedTuple):
    bits: int  # 2 to 6, or 8
    group: int  # weights that share a scale: 16, or a multiple of 32, which may be the whole row
    zero: int = 0
    offsets: bool = False
    nested: int = 0  # the bits of an integer scale: 8 or 4. Groups are then of 16 or 32
    values: str = "int"  # what a code means: itself, an "e4m3" float (never NaN), or a level of a codebook
    scale_type: str = "float16"
    zero_points: bool = False  # each group has its own `zero`, a whole number, in the place of an offset

    @property
    def low_bits(self) -> int:
        return 1 << self.bits.bit_length() - 1

    @property
    def entry_size(self) -> int:
        """The numbers in a group's entry."""
        return 1 + (self.offsets or self.zero_points)

    @property
    def entry_bytes(self) -> int:
        return self.entry_size * (self.nested or SCALE_BITS[self.scale_type]) // 8


class Layout(NamedTuple):
    """A format, what follows from it, and the word offset of each section within a row of a given length."""

    bits: int
    group: int
    zero: int
    offsets: bool
    nested: int
    code_type: str  # `Format.values`, a name that Triton's tuples keep for themselves
    scale_type: str
    zero_points: bool
    low_bits: int
    entry_bytes: int
    high: int  # the high bits
    scales: int
    supers: int  # the super-block scales
    words: int  # per row, padded to a multiple of 16 bytes

    @staticmethod
    def of(format: Format, in_features: int) -> "Layout":
        num_blocks = cdiv(in_features, BLOCK_SIZE)
        high, scales = num_blocks * format.low_bits, num_blocks * format.bits
        supers = scales + cdiv(cdiv(num_blocks * BLOCK_SIZE, format.group) * format.entry_bytes, 4)
        end = supers + (cdiv(in_features, SUPER_BLOCK_SIZE) if format.nested else 0)
        return Layout(*format, format.low_bits, format.entry_bytes, high, scales, supers, cdiv(end, 4) * 4)


# An unquantised weight, in a kernel that also takes quantised ones.
DENSE = Layout(*Format(0, BLOCK_SIZE), 0, 0, 0, 0, 0, 0)
