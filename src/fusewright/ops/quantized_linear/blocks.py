"""Device functions that load a block of 32 packed weights and decode it.

A thread reads one block with a few vector loads, and decodes it in registers. So a tensor here has one
element per thread, and a block's words are a tuple of such tensors. With loads of any other shape, the
assignment of elements to threads would depend on the Triton version.
"""

import triton
import triton.language as tl

from fusewright.ops.quantized_linear.format import CODEBOOKS
from fusewright.ops.quantized_linear.packed import fma2, permute_bytes, signed_byte, splat, stack, unbind4
from fusewright.runtime.language import Block, Constants, Pointer

_LEVEL_BIAS = tl.constexpr(128)  # added to a codebook's levels, so that they are unsigned like codes


@triton.jit
def load_block(data: Pointer, rows: Block, block: Block, LAYOUT: Constants) -> tl.tuple:
    return load_codes(data, rows, block, LAYOUT) + load_entries(data, rows, block, LAYOUT, False)


@triton.jit
def load_codes(data: Pointer, rows: Block, block: Block, LAYOUT: Constants) -> tl.tuple:
    """The first `bits` of a block's words."""
    row = data.to(tl.pointer_type(tl.uint32)) + rows * LAYOUT.words
    codes = (row + block * LAYOUT.low_bits)[:, None]
    words: tl.tuple = ()
    if LAYOUT.low_bits == 2:
        first, second = tl.split(tl.load(codes + tl.arange(0, 2)[None, :], eviction_policy="evict_first"))
        words += (first, second)
    for i in tl.static_range(LAYOUT.low_bits // 4):
        words += unbind4(tl.load(codes + (4 * i + tl.arange(0, 4))[None, :], eviction_policy="evict_first"))
    if LAYOUT.bits - LAYOUT.low_bits == 2:
        high = (row + (LAYOUT.high + 2 * block))[:, None]
        first, second = tl.split(tl.load(high + tl.arange(0, 2)[None, :]))
        words += (first, second)
    elif LAYOUT.bits > LAYOUT.low_bits:
        words += (tl.load(row + (LAYOUT.high + block)),)
    return words


@triton.jit
def load_entries(
    data: Pointer, rows: Block, block: Block, LAYOUT: Constants, WHOLE_WORDS: tl.constexpr,
    WITH_NEXT: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """The rest of its words: the entries of its one or two groups, and then any super-block's.

    WHOLE_WORDS is for a loop that Triton pipelines, which it cannot do with a narrower load. WITH_NEXT is
    for an even block, in a format that `shares_entries`.
    """
    row = data.to(tl.pointer_type(tl.uint32)) + rows * LAYOUT.words
    SPAN: tl.constexpr = max(LAYOUT.group, 64 if WITH_NEXT else 32)  # in weights
    BYTES: tl.constexpr = LAYOUT.entry_bytes * (SPAN // LAYOUT.group)
    entry = (block.to(tl.uint32) // (SPAN // 32)).to(tl.int32)
    words: tl.tuple = ()
    if BYTES < 4 and WHOLE_WORDS:
        words += (tl.load(row + (LAYOUT.scales + (entry * BYTES >> 2))) >> (entry * BYTES * 8 & 31),)
    elif BYTES < 4:
        entries = (row + LAYOUT.scales).to(tl.pointer_type(tl.uint8 if BYTES == 1 else tl.uint16))
        words += (tl.load(entries + entry).to(tl.uint32),)
    for i in tl.static_range(BYTES // 4):
        words += (tl.load(row + (LAYOUT.scales + i + entry * (BYTES // 4))),)
    if LAYOUT.nested:
        words += (tl.load(row + (LAYOUT.supers + (block >> 3))),)
    return words


@triton.constexpr_function
def shares_entries(group: int, entry_bytes: int) -> bool:
    """Whether two adjacent blocks have one entry, or entries that fit one word."""
    return group % 64 == 0 or (group <= 32 and 64 // group * entry_bytes <= 4)


@triton.jit
def next_entries(words: tl.tuple, LAYOUT: Constants) -> tl.tuple:
    """Those of the next block, from a block that was loaded WITH_NEXT."""
    SHIFT: tl.constexpr = 32 // LAYOUT.group * LAYOUT.entry_bytes * 8
    entries: tl.tuple = ()
    for i in tl.static_range(LAYOUT.bits, len(words)):
        entries += (words[i] >> SHIFT if i == LAYOUT.bits else words[i],)
    return entries


@triton.jit
def low_half(word: Block) -> Block:
    """The float16 in the low 16 bits, as float32."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _entry_number(words: tl.tuple, INDEX: tl.constexpr, LAYOUT: Constants) -> Block:
    """One of the numbers in a block's entries, as float32."""
    BITS: tl.constexpr = 8 * LAYOUT.entry_bytes // (2 if LAYOUT.offsets or LAYOUT.zero_points else 1)
    field = words[LAYOUT.bits + INDEX * BITS // 32] >> (INDEX * BITS % 32)
    if LAYOUT.nested == 4:
        return (field & 15).to(tl.float32)
    elif LAYOUT.nested == 8:
        return signed_byte(words[LAYOUT.bits], INDEX)
    elif LAYOUT.scale_type == "float16":
        return low_half(field)
    elif LAYOUT.scale_type == "e8m0":
        return tl.maximum((field & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return (field << (32 - BITS)).to(tl.float32, bitcast=True)


@triton.jit
def qparams(words: tl.tuple, HALF: tl.constexpr, LAYOUT: Constants) -> tl.tuple:
    """Of one half of a block, in float32: `weight = scale · (code − zero) + offset`.

    With a codebook, the code is what `quad_codes` makes of it.
    """
    GROUP: tl.constexpr = HALF if LAYOUT.group == 16 else 0
    scale = _entry_number(words, GROUP * (2 if LAYOUT.offsets or LAYOUT.zero_points else 1), LAYOUT)
    zero = _entry_number(words, 2 * GROUP + 1, LAYOUT) if LAYOUT.zero_points else LAYOUT.zero * 1.0
    offset = _entry_number(words, 2 * GROUP + 1, LAYOUT) if LAYOUT.offsets else 0.0
    if LAYOUT.nested:
        scale *= low_half(words[len(words) - 1])
        if LAYOUT.offsets:
            offset *= low_half(words[len(words) - 1] >> 16)
    if LAYOUT.code_type != "int" and LAYOUT.code_type != "e4m3":
        scale, zero = scale * _step(LAYOUT.code_type), _LEVEL_BIAS * 1.0
    return scale, zero, offset


@triton.jit
def nibbles(words: tl.tuple, INDEX: tl.constexpr, LAYOUT: Constants) -> Block:
    """For up to 4 bits: quad INDEX in the low nibbles, and quad INDEX + 4 in the high ones."""
    if LAYOUT.bits == 4:
        return words[INDEX]
    else:
        codes = (words[INDEX % 2] >> (INDEX // 2 * 2)) & 0x33333333
        return codes | ((words[2] >> INDEX) << 2) & 0x44444444 if LAYOUT.bits == 3 else codes


@triton.constexpr_function
def _levels(codebook: str, first: int) -> int:
    """Four levels, as the bytes of a word."""
    levels = CODEBOOKS[codebook].levels[first : first + 4]
    return int.from_bytes(bytes(level + _LEVEL_BIAS.value for level in levels), "little")


@triton.constexpr_function
def _step(codebook: str) -> float:
    return CODEBOOKS[codebook].step


@triton.jit
def _look_up(codes: Block, SHIFT: tl.constexpr, LAYOUT: Constants) -> Block:
    """The levels of the four nibbles from bit SHIFT on. A byte permutation is a table of eight entries."""
    index = (codes & 0x77777777) >> SHIFT
    levels = permute_bytes(_levels(LAYOUT.code_type, 0), _levels(LAYOUT.code_type, 4), index)
    if LAYOUT.bits == 4:
        upper = permute_bytes(_levels(LAYOUT.code_type, 8), _levels(LAYOUT.code_type, 12), index)
        levels = permute_bytes(levels, upper, (codes >> 1 & 0x44444444 | 0x32103210) >> SHIFT)
    return levels


@triton.jit
def quad_codes(words: tl.tuple, QUAD: tl.constexpr, LAYOUT: Constants) -> Block:
    """A byte for each of four consecutive weights: its code, or with a codebook its biased level."""
    if LAYOUT.bits == 8:
        return words[QUAD]
    elif LAYOUT.bits > 4:
        HIGH_BITS: tl.constexpr = LAYOUT.bits - 4
        high = (words[4 + QUAD * HIGH_BITS // 8] >> (QUAD * HIGH_BITS % 8)) << 4
        return (words[QUAD % 4] >> (QUAD // 4 * 4)) & 0x0F0F0F0F | high & (0x10101010 * (2 * HIGH_BITS - 1))
    elif LAYOUT.code_type == "int":
        return (nibbles(words, QUAD % 4, LAYOUT) >> (QUAD // 4 * 4)) & 0x0F0F0F0F
    else:
        codes = nibbles(words, QUAD % 4, LAYOUT)
        return permute_bytes(
            _look_up(codes, 0, LAYOUT), _look_up(codes, 16, LAYOUT), 0x6420 + QUAD // 4 * 0x1111
        )


@triton.constexpr_function
def stays_in_nibbles(bits: int, code_type: str) -> bool:
    """Whether codes are masked in place, which leaves a block's second half 16 times too large."""
    return bits <= 4 and code_type == "int"


@triton.jit
def half_codes(words: tl.tuple, HALF: tl.constexpr, LAYOUT: Constants) -> Block:
    """The four words `[threads, 4]` whose bytes, or else nibbles, are the codes of half a block."""
    quads: tl.tuple = ()
    for i in tl.static_range(4):
        if stays_in_nibbles(LAYOUT.bits, LAYOUT.code_type):
            quads += (nibbles(words, i, LAYOUT),)
        else:
            quads += (quad_codes(words, 4 * HALF + i, LAYOUT),)
    return stack(quads)


@triton.jit
def code_less_zero(quad: Block, BYTE: tl.constexpr, zero: Block, LAYOUT: Constants) -> Block:
    """Exactly, in float32. The bits are moved into place, which is several times faster than a conversion."""
    if LAYOUT.code_type == "e4m3":
        signed = (quad << (24 - 8 * BYTE)).to(tl.int32, bitcast=True)
        return (signed >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    else:
        SHIFT: tl.constexpr = BYTE % 2 * 8
        bits = (quad >> (BYTE // 2 * 16)) & (255 << SHIFT) | ((150 - SHIFT) << 23)
        return bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - SHIFT) + zero)


@triton.jit
def e4m3_pair(codes: Block, LOW: tl.constexpr, HIGH: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """Two bytes of each word as 16-bit floats, whose exponent is too small by a constant."""
    sign_extended = permute_bytes(codes, 0, 0x8080 + 0x11 * LOW + 0x1100 * HIGH)
    return sign_extended << 4 & 0x87F087F0 if DTYPE == tl.bfloat16 else sign_extended << 7 & 0xBF80BF80


@triton.jit
def dequantize8(words: tl.tuple, QUARTER: tl.constexpr, LAYOUT: Constants) -> Block:
    """A quarter of a block, as float32 `[threads, 8]`."""
    scale, zero, offset = qparams(words, QUARTER // 2, LAYOUT)
    weights: tl.tuple = ()
    for i in tl.static_range(2):
        quad = quad_codes(words, 2 * QUARTER + i, LAYOUT)
        for byte in tl.static_range(4):
            weight = scale * code_less_zero(quad, byte, zero, LAYOUT)
            weights += (weight + offset if LAYOUT.offsets else weight,)
    return stack(weights)


@triton.jit
def dequantize_pairs(words: tl.tuple, HALF: tl.constexpr, LAYOUT: Constants, DTYPE: tl.constexpr) -> Block:
    """Half of a block, as words `[threads, 8]` that each hold two 16-bit floats.

    A byte is the low half of a float: of 1024 + byte in float16, and of the subnormal byte · 2⁻¹³³ in
    bfloat16. One packed FMA turns that into the exact difference from a centre, and a second applies the
    scale and offset, which are rounded to DTYPE. Centring keeps both of those roundings small.
    """
    IS_BF16: tl.constexpr = DTYPE == tl.bfloat16
    codes = half_codes(words, HALF, LAYOUT)
    scale, centre, offset = qparams(words, HALF, LAYOUT)
    if LAYOUT.code_type == "e4m3":
        pairs = tl.join(e4m3_pair(codes, 0, 1, DTYPE), e4m3_pair(codes, 2, 3, DTYPE))
        if IS_BF16:
            pairs = fma2(pairs, splat(2.0**120, DTYPE), splat(0.0, DTYPE), DTYPE)
        else:
            scale *= 2.0**8
    else:
        FILL: tl.constexpr = 0 if IS_BF16 else 0x64
        IN_NIBBLES: tl.constexpr = stays_in_nibbles(LAYOUT.bits, LAYOUT.code_type)
        UNIT: tl.constexpr = 1 / 16 if IN_NIBBLES and HALF == 1 else 1.0
        pairs = tl.join(permute_bytes(codes, FILL, 0x4140), permute_bytes(codes, FILL, 0x4342))
        if IN_NIBBLES:
            pairs &= 0xFFF0FFF0 if HALF == 1 else 0xFF0FFF0F
        if LAYOUT.offsets:
            centre = 2.0 ** (LAYOUT.bits - 1)
            offset = (offset + scale * centre)[:, None]
        if LAYOUT.zero_points:
            centre = centre[:, None, None]
        if IS_BF16:  # whose largest power of two leaves a factor of 64 to the scale
            pairs = fma2(pairs, splat(UNIT * 2.0**127, DTYPE), splat(centre * (-1 / 64), DTYPE), DTYPE)
            scale *= 64
        else:
            pairs = fma2(pairs, splat(UNIT, DTYPE), splat(-1024 * UNIT - centre, DTYPE), DTYPE)
    return fma2(pairs.reshape(codes.shape[0], 8), splat(scale, DTYPE)[:, None], splat(offset, DTYPE), DTYPE)
