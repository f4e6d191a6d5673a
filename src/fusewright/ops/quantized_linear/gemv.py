"""The quantised GEMV without tensor cores: one row of x, of any dtype, times packed or dense weights.

A program loads its packed weights into registers before `pdl_wait`. After that it is instruction-bound, at
two instructions per weight: the code is masked in place and reinterpreted as a subnormal float32,
code · 2^(shift − 149), which an FMA takes at full speed; x is prescaled to compensate. Scales and offsets
are applied once per group. Accumulation is in float32, rounded once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.common.activations import glu
from fusewright.ops.common.prefetch import prefetch_weight
from fusewright.ops.quantized_linear.blocks import (
    code_less_zero,
    load_block,
    low_half,
    nibbles,
    qparams,
    quad_codes,
    stays_in_nibbles,
)
from fusewright.ops.quantized_linear.format import BLOCK_SIZE
from fusewright.ops.quantized_linear.packed import unbind4
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

MAX_WEIGHT_REGISTERS = 112  # per thread
# x is scaled by 2⁷⁴ and the sums by 2⁷⁵, which keeps full precision for magnitudes from 2⁻⁵¹ to 2⁵³.
_X_SCALE_LOG2, _SUM_SCALE = tl.constexpr(74), tl.constexpr(2.0**75)


class Tile(NamedTuple):
    """A program has `num_groups` thread groups. Each takes some rows of each weight, split along K."""

    rows_per_group: int
    lanes: int  # threads per group
    num_groups: int
    use_pdl: bool = False
    max_registers: int = 0

    @property
    def block_n(self) -> int:
        return self.num_groups * self.rows_per_group

    @property
    def num_warps(self) -> int:
        return clamp(self.num_groups * self.lanes // 32, 1, 16)


def config(M: int, N: int, K: int, num_weights: int, max_bits: int, target: Target) -> Tile:
    """Measured on an H100. `num_weights` is the number of weights per output."""
    num_blocks = cdiv(K, BLOCK_SIZE)
    if target.name == INTERPRETER.name:  # its cost is per operation
        return Tile(2, next_power_of_2(num_blocks), 256)
    # A thread takes one block of a row, or up to three if the row is long or the kernel is compute-bound.
    blocks_per_thread = 3 if num_blocks > 64 or (num_weights > 1 and max_bits < 8) else 1
    lanes = clamp(next_power_of_2(cdiv(num_blocks, blocks_per_thread)), 8, 256)
    rows = 2 if num_weights > 1 else 8 if N >= 2**15 else 4
    while rows > 1 and rows * num_weights * cdiv(num_blocks, lanes) * (max_bits + 1) > MAX_WEIGHT_REGISTERS:
        rows //= 2
    return Tile(rows, lanes, max(32 // lanes, 1))


@triton.jit
def _load_dense_block(x: Pointer, block: Block, K: tl.constexpr) -> tl.tuple:
    """32 elements of an unquantised row, in float32, and 0 past its end."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    values: tl.tuple = ()
    if DTYPE.primitive_bitwidth == 16 and K % 8 == 0:  # as 32-bit words: each half takes one instruction
        for i in tl.static_range(4):
            k = (16 * block + 4 * i)[:, None] + tl.arange(0, 4)[None, :]
            words = unbind4(tl.load(x.to(tl.pointer_type(tl.uint32)) + k, mask=k < K // 2, other=0))
            for j in tl.static_range(4):
                if DTYPE == tl.bfloat16:
                    low, high = words[j] << 16, words[j] >> 16 << 16
                    values += (low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True))
                else:
                    values += (low_half(words[j]), low_half(words[j] >> 16))
    else:
        for i in tl.static_range(8):
            k = (32 * block + 4 * i)[:, None] + tl.arange(0, 4)[None, :]
            values += unbind4(tl.load(x + k, mask=k < K, other=0.0).to(tl.float32))
    return values


@triton.jit
def _thread_blocks(STEP: tl.constexpr, TILE: Constants) -> Block:
    """The block that each thread takes at this step along K."""
    return tl.arange(0, TILE.num_groups * TILE.lanes) % TILE.lanes + STEP * TILE.lanes


@triton.jit
def _reduce_lanes(x: Block, TILE: Constants) -> Block:
    return tl.sum(x.reshape(x.shape[0], TILE.num_groups, TILE.lanes), 2)


@triton.jit
def _stack(rows: tl.tuple, ITEM: tl.constexpr) -> Block:
    """One item of every row, as `[rows, threads]`. Each stays in its register, so this is free."""
    result = rows[0][ITEM][None, :]
    for r in tl.static_range(1, len(rows)):
        result = tl.where(tl.arange(0, len(rows))[:, None] == r, rows[r][ITEM][None, :], result)
    return result


@triton.jit
def _load_weight(
    w: Pointer, first_row: Block, N: Scalar, K: tl.constexpr, LAYOUT: Constants, TILE: Constants
) -> tl.tuple:
    """For each step along K, one block from each of a thread's rows."""
    NUM_BLOCKS: tl.constexpr = (K + 31) // 32
    steps: tl.tuple = ()
    for step in tl.static_range((NUM_BLOCKS + TILE.lanes - 1) // TILE.lanes):
        rows: tl.tuple = ()
        for r in tl.static_range(TILE.rows_per_group):
            n = tl.minimum(first_row + r, N - 1)
            if LAYOUT.bits == 0:
                rows += (_load_dense_block((w + n * K)[:, None], _thread_blocks(step, TILE), K),)
            else:
                rows += (load_block(w, n, tl.minimum(_thread_blocks(step, TILE), NUM_BLOCKS - 1), LAYOUT),)
        items: tl.tuple = ()
        for item in tl.static_range(len(rows[0])):
            items += (_stack(rows, item),)
        steps += (items,)
    return steps


@triton.jit
def _dot_block(acc: Block, w: tl.tuple, x: tl.tuple, LAYOUT: Constants) -> Block:
    """`acc` plus the dot product of one block of weights with its 32 elements of x."""
    if LAYOUT.bits == 0:
        for e in tl.static_range(32):
            acc += w[e] * x[e]
    else:
        QUADS: tl.constexpr = 4 if LAYOUT.group == 16 else 8  # that share a scale
        IN_PLACE: tl.constexpr = stays_in_nibbles(LAYOUT.bits, LAYOUT.code_type)
        for group in tl.static_range(8 // QUADS):
            scale, zero, offset = qparams(w, group, LAYOUT)
            code_dot, x_sum = tl.zeros_like(acc), tl.zeros_like(x[0])
            for quad in tl.static_range(group * QUADS, (group + 1) * QUADS):
                word = nibbles(w, quad % 4, LAYOUT) if IN_PLACE else quad_codes(w, quad, LAYOUT)
                for byte in tl.static_range(4):
                    if LAYOUT.code_type == "int":
                        code_dot = _fma_code(code_dot, word, x[4 * quad + byte], quad, byte, LAYOUT)
                        x_sum += x[4 * quad + byte]
                    else:
                        code_dot += code_less_zero(word, byte, zero, LAYOUT) * x[4 * quad + byte]
            if LAYOUT.code_type == "int":
                acc += (offset if LAYOUT.offsets else -scale * zero) * x_sum
                code_dot *= _SUM_SCALE
            acc += scale * code_dot
    return acc


@triton.jit
def _fma_code(
    acc: Block, word: Block, x: Block, QUAD: tl.constexpr, BYTE: tl.constexpr, LAYOUT: Constants
) -> Block:
    SHIFT: tl.constexpr = BYTE % 3 * 8 + (QUAD // 4 * 4 if LAYOUT.bits <= 4 else 0)
    code = (word >> 24 if BYTE == 3 else word) & ((15 if LAYOUT.bits <= 4 else 255) << SHIFT)
    return code.to(tl.float32, bitcast=True) * (x * 2.0 ** (_X_SCALE_LOG2 - SHIFT)) + acc


@triton.jit
def project(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, residual: Pointer, out: Pointer,
    next_weight: Pointer, m: Scalar, pid_n: Scalar, N: Scalar, FUSION: Constants, K: tl.constexpr,
    LAYOUTS: tl.tuple, TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of row `m` of `out`. Two weights make a GLU."""
    pdl_launch_dependents(TILE.use_pdl)
    THREADS: tl.constexpr = TILE.num_groups * TILE.lanes
    ROWS: tl.constexpr = TILE.rows_per_group
    start_n = pid_n.to(tl.int64) * (TILE.num_groups * ROWS)
    first_row = start_n + tl.arange(0, THREADS) // TILE.lanes * ROWS
    n = start_n + tl.arange(0, TILE.num_groups)[None, :] * ROWS + tl.arange(0, ROWS)[:, None]
    n_clamped = tl.minimum(n, N - 1)
    w_blocks = _load_weight(weights[0], first_row, N, K, LAYOUTS[0], TILE)
    y = 0.0 if biases[0] is None else tl.load(biases[0] + n_clamped).to(tl.float32)
    if len(weights) == 2:
        up_blocks = _load_weight(weights[1], first_row, N, K, LAYOUTS[1], TILE)
        y_up = 0.0 if biases[1] is None else tl.load(biases[1] + n_clamped).to(tl.float32)
    pdl_wait(TILE.use_pdl)
    prefetch_weight(next_weight, tl.program_id(0), tl.num_programs(0), PREFETCH)
    if residual is not None:
        y += tl.load(residual + m * N + n_clamped).to(tl.float32)

    acc, squares = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((1, THREADS), tl.float32)
    acc_up = acc
    for step in tl.static_range(len(w_blocks)):
        block = _thread_blocks(step, TILE)
        x_block = _load_dense_block(x + m * K, block, K)
        values: tl.tuple = ()
        norm_block = x_block if norm_weight is None else _load_dense_block(norm_weight, block, K)
        for e in tl.static_range(32):
            value = x_block[e][None, :]
            squares += value * value
            if norm_weight is not None:
                value *= norm_scale(norm_block[e], FUSION.norm_offset)[None, :]
            values += (value,)
        acc = _dot_block(acc, w_blocks[step], values, LAYOUTS[0])
        if len(weights) == 2:
            acc_up = _dot_block(acc_up, up_blocks[step], values, LAYOUTS[1])
    rstd = 1.0 if norm_weight is None else tl.rsqrt(_reduce_lanes(squares, TILE) / K + FUSION.eps)
    y += _reduce_lanes(acc, TILE) * rstd
    if len(weights) == 2:
        y = glu(y, y_up + _reduce_lanes(acc_up, TILE) * rstd, FUSION.activation, FUSION.limit, FUSION.alpha)
    tl.store(out + m * N + n, y, mask=n < N)
