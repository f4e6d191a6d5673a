"""The packed layout shared by every quantised format.

    weight = scale · (code − zero) + offset

A row is a sequence of 32-bit words in four sections. Weights come in blocks of 32, and a block is eight quads
of four consecutive weights:

- Codes. With 8 bits, a word is a quad. With fewer, these are the low 4 bits: quad i is in the low nibbles of
  word i, and quad i + 4 in the high nibbles.
- High bits, for 5 and 6 bits. Each byte of a word holds the high bits of one weight from eight or four quads.
- For each group, its scale and then any offset: float16, or if `nested`, int8.
- If `nested` (the K-quants), for each super-block of 256 weights, the two float16 factors of those int8.
"""

from typing import NamedTuple

from fusewright.runtime.layout import cdiv

BLOCK_SIZE, SUPER_BLOCK_SIZE = 32, 256


class Format(NamedTuple):
    bits: int
    group: int  # weights that share a scale: 16, or a multiple of 32
    zero: int = 0
    offsets: bool = False
    nested: bool = False

    @property
    def entry_bytes(self) -> int:
        """The size of one group's scale and offset."""
        return (1 if self.nested else 2) * (1 + self.offsets)


class Layout(NamedTuple):
    """A format, and the word offset of each section within a row of a given length."""

    bits: int
    group: int
    zero: int
    offsets: bool
    nested: bool
    high: int  # the high bits
    scales: int
    supers: int  # the super-block scales
    words: int  # per row, padded to a multiple of 16 bytes

    @staticmethod
    def of(format: Format, in_features: int) -> "Layout":
        num_blocks = cdiv(in_features, BLOCK_SIZE)
        high = num_blocks * (8 if format.bits == 8 else 4)
        scales = high + num_blocks * (format.bits % 4)
        supers = scales + cdiv(cdiv(num_blocks * BLOCK_SIZE, format.group) * format.entry_bytes, 4)
        end = supers + (cdiv(in_features, SUPER_BLOCK_SIZE) if format.nested else 0)
        return Layout(*format, high, scales, supers, cdiv(end, 4) * 4)


# An unquantised weight, in a kernel that also takes quantised ones.
DENSE = Layout(0, BLOCK_SIZE, 0, False, False, 0, 0, 0, 0)
