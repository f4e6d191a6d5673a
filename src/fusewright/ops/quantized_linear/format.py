"""The one layout that every quantised weight is kept in.

    weight = scale · (code − zero) + offset

A row is a run of 32-bit words with four sections. Weights come in blocks of 32, or eight quads:

- Codes. With 8 bits, a word is a quad. With fewer, these are the low 4 bits: quad i is in the low halves of
  word i's bytes, and quad i + 4 in the high halves.
- High bits, for 5 and 6. Each byte of a word holds the high bits of one weight from eight or four quads.
- For each group, its scale and then any offset: float16, or if `nested`, int8.
- If `nested`, for each 256 weights, the two float16 numbers that those int8 are multiplied by.
"""

from typing import NamedTuple

from fusewright.runtime.layout import cdiv

BLOCK, SUPER = 32, 256


class Format(NamedTuple):
    bits: int
    group: int  # weights that share a scale: 16, or a multiple of 32
    zero: int = 0
    offsets: bool = False
    nested: bool = False

    @property
    def entry_bytes(self) -> int:
        """Of one group's scale and offset."""
        return (1 if self.nested else 2) * (1 + self.offsets)


class Layout(NamedTuple):
    """A format, and the word at which each section begins in a row of some width."""

    bits: int
    group: int
    zero: int
    offsets: bool
    nested: bool
    high: int
    scales: int
    supers: int
    words: int  # rows begin at multiples of 16 bytes

    @staticmethod
    def of(format: Format, width: int) -> "Layout":
        blocks = cdiv(width, BLOCK)
        high = blocks * (8 if format.bits == 8 else 4)
        scales = high + blocks * (format.bits % 4)
        supers = scales + cdiv(cdiv(blocks * BLOCK, format.group) * format.entry_bytes, 4)
        return Layout(
            *format, high, scales, supers, cdiv(supers + (cdiv(width, SUPER) if format.nested else 0), 4) * 4
        )


# For a kernel that takes unquantised matrices beside quantised ones.
DENSE = Layout(0, BLOCK, 0, False, False, 0, 0, 0, 0)
