"""A block's share of a product with packed weights, for one row of x.

It holds its packed weights in registers, loaded before it waits for the kernel ahead. The limit is then
instructions, and a weight costs two. Its code is masked out in place and read as a subnormal float32,
code · 2^(position − 149), which a multiply-add takes at full speed; x has been scaled to make up for it.
Scales and offsets are applied to whole groups. Sums are float32, rounded once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.quantized_linear.format import BLOCK
from fusewright.ops.quantized_linear.unpacking import (
    columns_of,
    fetch_block,
    low_half,
    quad_of,
    scale_and_offset,
)
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    pdl_launch_dependents,
    pdl_wait,
    silu,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

HELD_WORDS = 112  # of weights, in a thread's registers
# x is scaled by 2⁷⁴ and the sums by 2⁷⁵, which keeps full precision for magnitudes from 2⁻⁵¹ to 2⁵³.
_UP, _BACK = tl.constexpr(74), tl.constexpr(2.0**75)


class Tile(NamedTuple):
    """Each set of `lanes` threads shares out the blocks of `rows` rows of each matrix."""

    rows: int
    lanes: int
    sets: int
    use_pdl: bool = False

    @property
    def warps(self) -> int:
        return clamp(self.sets * self.lanes // 32, 1, 16)


def config(width: int, outputs: int, matrices: int, bits: int, target: Target) -> Tile:
    """Measured on an H100. `matrices` is how many make one result, and `bits` those of the widest."""
    blocks = cdiv(width, BLOCK)
    if target.name == INTERPRETER.name:  # it pays by the operation
        return Tile(2, next_power_of_2(blocks), 256)
    # A thread takes one block of a row, or up to three where the row is long or arithmetic is the limit.
    most = 3 if blocks > 64 or (matrices > 1 and bits < 8) else 1
    lanes = clamp(next_power_of_2(cdiv(blocks, most)), 8, 256)
    rows = 2 if matrices > 1 else 8 if outputs >= 2**15 else 4
    while rows > 1 and rows * matrices * cdiv(blocks, lanes) * (bits + 1) > HELD_WORDS:
        rows //= 2
    return Tile(rows, lanes, max(32 // lanes, 1))


@triton.jit
def _load_32(x: Pointer, block: Block, WIDTH: tl.constexpr) -> tl.tuple:
    """A block's elements of a plain row, in float32. Past its end they are 0."""
    KIND: tl.constexpr = x.dtype.element_ty
    values: tl.tuple = ()
    if KIND.primitive_bitwidth == 16 and WIDTH % 8 == 0:  # as words, whose halves take one operation each
        for i in tl.static_range(4):
            k = (16 * block + 4 * i)[:, None] + tl.arange(0, 4)[None, :]
            words = columns_of(tl.load(x.to(tl.pointer_type(tl.uint32)) + k, mask=k < WIDTH // 2, other=0))
            for j in tl.static_range(4):
                if KIND == tl.bfloat16:
                    low, high = words[j] << 16, words[j] >> 16 << 16
                    values += (low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True))
                else:
                    values += (low_half(words[j]), low_half(words[j] >> 16))
    else:
        for i in tl.static_range(8):
            k = (32 * block + 4 * i)[:, None] + tl.arange(0, 4)[None, :]
            values += columns_of(tl.load(x + k, mask=k < WIDTH, other=0.0).to(tl.float32))
    return values


@triton.jit
def _blocks(STEP: tl.constexpr, TILE: Constants) -> Block:
    return tl.arange(0, TILE.sets * TILE.lanes) % TILE.lanes + STEP * TILE.lanes


@triton.jit
def _over_lanes(x: Block, TILE: Constants) -> Block:
    return tl.sum(x.reshape(x.shape[0], TILE.sets, TILE.lanes), 2)


@triton.jit
def _stacked(rows: tl.tuple, ITEM: tl.constexpr) -> Block:
    """One item of every row, as `[rows, threads]`. Each stays in its register, so this costs nothing."""
    result = rows[0][ITEM][None, :]
    for r in tl.static_range(1, len(rows)):
        result = tl.where(tl.arange(0, len(rows))[:, None] == r, rows[r][ITEM][None, :], result)
    return result


@triton.jit
def _fetch(
    w: Pointer, first: Block, outputs: Scalar, WIDTH: tl.constexpr, L: Constants, TILE: Constants
) -> tl.tuple:
    """For each step along the width, a block of each of a thread's rows."""
    BLOCKS: tl.constexpr = (WIDTH + 31) // 32
    held: tl.tuple = ()
    for step in tl.static_range((BLOCKS + TILE.lanes - 1) // TILE.lanes):
        rows: tl.tuple = ()
        for r in tl.static_range(TILE.rows):
            n = tl.minimum(first + r, outputs - 1)
            if L.bits == 0:
                rows += (_load_32((w + n * WIDTH)[:, None], _blocks(step, TILE), WIDTH),)
            else:
                rows += (fetch_block(w, n, tl.minimum(_blocks(step, TILE), BLOCKS - 1), L),)
        items: tl.tuple = ()
        for item in tl.static_range(len(rows[0])):
            items += (_stacked(rows, item),)
        held += (items,)
    return held


@triton.jit
def _add_block(total: Block, held: tl.tuple, x: tl.tuple, L: Constants) -> Block:
    if L.bits == 0:
        for e in tl.static_range(32):
            total += held[e] * x[e]
    else:
        QUADS: tl.constexpr = 4 if L.group == 16 else 8
        for part in tl.static_range(8 // QUADS):
            products, plain = tl.zeros_like(total), tl.zeros_like(x[0])
            for quad in tl.static_range(part * QUADS, (part + 1) * QUADS):
                for byte in tl.static_range(4):
                    products = _add_product(products, held, x[4 * quad + byte], quad, byte, L)
                    plain += x[4 * quad + byte]
            scale, offset = scale_and_offset(held, part, L)
            total = tl.fma(
                scale, products * _BACK, tl.fma(offset, tl.broadcast_to(plain, total.shape), total)
            )
    return total


@triton.jit
def _add_product(
    total: Block, words: tl.tuple, x: Block, QUAD: tl.constexpr, BYTE: tl.constexpr, L: Constants
) -> Block:
    word = words[QUAD % 4] if L.bits == 4 else quad_of(words, QUAD, L)
    POSITION: tl.constexpr = BYTE % 3 * 8 + (QUAD // 4 * 4 if L.bits == 4 else 0)
    code = (word >> 24 if BYTE == 3 else word) & ((15 if L.bits == 4 else 255) << POSITION)
    return code.to(tl.float32, bitcast=True) * (x * 2.0 ** (_UP - POSITION)) + total


@triton.jit
def project(
    x: Pointer, norm: Pointer, w: Pointer, bias: Pointer, up: Pointer, up_bias: Pointer, residual: Pointer,
    out: Pointer, row: Scalar, output_block: Scalar, outputs: Scalar, eps: Scalar, WIDTH: tl.constexpr,
    L: Constants, UP: Constants, TILE: Constants,
) -> None:  # fmt: skip
    pdl_launch_dependents(TILE.use_pdl)
    THREADS: tl.constexpr = TILE.sets * TILE.lanes
    first = output_block.to(tl.int64) * (TILE.sets * TILE.rows)
    own = first + tl.arange(0, THREADS) // TILE.lanes * TILE.rows
    wanted = first + tl.arange(0, TILE.sets)[None, :] * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    n = tl.minimum(wanted, outputs - 1)
    held, y = (
        _fetch(w, own, outputs, WIDTH, L, TILE),
        0.0 if bias is None else tl.load(bias + n).to(tl.float32),
    )
    if up is not None:
        held_up = _fetch(up, own, outputs, WIDTH, UP, TILE)
        y_up = 0.0 if up_bias is None else tl.load(up_bias + n).to(tl.float32)
    pdl_wait(TILE.use_pdl)
    if residual is not None:
        y += tl.load(residual + row * outputs + n).to(tl.float32)

    total, squares = tl.zeros((TILE.rows, THREADS), tl.float32), tl.zeros((1, THREADS), tl.float32)
    total_up = total
    for step in tl.static_range(len(held)):
        block = _blocks(step, TILE)
        raw = _load_32(x + row * WIDTH, block, WIDTH)
        values: tl.tuple = ()
        gains = raw if norm is None else _load_32(norm, block, WIDTH)
        for e in tl.static_range(32):
            value = raw[e][None, :]
            squares += value * value
            values += (value if norm is None else value * gains[e][None, :],)
        total = _add_block(total, held[step], values, L)
        if up is not None:
            total_up = _add_block(total_up, held_up[step], values, UP)
    scale = 1.0 if norm is None else tl.rsqrt(_over_lanes(squares, TILE) / WIDTH + eps)
    y += _over_lanes(total, TILE) * scale
    if up is not None:
        y = silu(y) * (y_up + _over_lanes(total_up, TILE) * scale)
    tl.store(out + row * outputs + wanted, y, mask=wanted < outputs)
