"""What the two tensor-core kernels for few rows share.

A warp takes 16 or 32 rows of each weight. At each step along K it takes four blocks of them, one for each
thread of a quad. A matmul is invariant under a permutation of K, so K is ordered to match the MMA's fragment
layout: both operands go from memory to the MMA without leaving their thread, and no weight is repacked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.common.activations import glu
from fusewright.ops.common.mma import sum_warps
from fusewright.ops.quantized_linear.blocks import load_codes, load_entries
from fusewright.ops.quantized_linear.packed import fma2, halves, splat, stack, unbind4
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, dot

WARP_K = 128  # weights of a row, in one step
SHORT_K, LONG_K = 2048, 5120  # the bounds of the ranges that have their own tiles


class Tile(NamedTuple):
    block_m: int  # 1, 8 or 16
    block_n: int  # rows of each weight
    rows: int  # of those, per thread: 2 or 4
    warps_k: int
    depth: int  # steps whose weights are in registers at a time
    num_warps: int
    max_registers: int  # per thread, or 0 for no limit
    is_early: bool  # whether all the weights are dequantised before the PDL wait
    use_pdl: bool = False
    is_whole: bool = False  # whether `block_n` divides N
    ahead: int = 0  # operands that are double-buffered if no norm is fused: 1 (the weights) or 2 (and x)
    is_x_ordered: bool = False  # whether x comes from `ordered_norm`

    @staticmethod
    def of(
        block_m: int, rows: int, warps_k: int, depth: int, max_registers: int = 0, is_early: bool = False,
        warps_n: int = 1, ahead: int = 0,
    ) -> "Tile":  # fmt: skip
        block_n, num_warps = 8 * rows * warps_n, warps_k * warps_n
        return Tile(block_m, block_n, rows, warps_k, depth, num_warps, max_registers, is_early, ahead=ahead)


@triton.jit
def thread_position(pid_n: Scalar, TILE: Constants) -> tl.tuple:
    """Each thread's quad within its warp, its first row, and its block at the first step."""
    thread = tl.arange(0, 32 * TILE.num_warps)
    warp, quad = thread // 32, thread % 32 // 4
    first_row = pid_n * TILE.block_n + warp // TILE.warps_k * (8 * TILE.rows) + quad
    return quad, first_row, warp % TILE.warps_k * 4 + thread % 4


@triton.jit
def row(first_row: Block, INDEX: tl.constexpr, N: Scalar, TILE: Constants) -> Block:
    """One of a thread's rows. Unclamped, they are a constant apart, and share their address registers."""
    n = first_row.to(tl.int64) + 8 * INDEX
    return n if TILE.is_whole else tl.minimum(first_row + 8 * INDEX, N - 1).to(tl.int64)


@triton.jit
def load_step(
    weights: tl.tuple, first_row: Block, N: Scalar, block: Block, entry_block: Block, K: tl.constexpr,
    LAYOUTS: tl.tuple, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    """For each weight, the words of a block of every eighth row. Clamping is cheaper than masking."""
    block, entry_block = tl.minimum(block, (K - 1) // 32), tl.minimum(entry_block, (K - 1) // 32)
    step: tl.tuple = ()
    for j in tl.static_range(len(weights)):
        rows: tl.tuple = ()
        for r in tl.static_range(TILE.rows):
            n = row(first_row, r, N, TILE)
            codes = load_codes(weights[j], n, block, LAYOUTS[j])
            rows += (codes + load_entries(weights[j], n, entry_block, LAYOUTS[j], False),)
        step += (interleave(rows, TILE.rows),)
    return step


@triton.jit
def load_pairs(x: Pointer, block: Block, K: tl.constexpr, IS_MASKED: tl.constexpr) -> tl.tuple:
    """A block of a 16-bit row, as 16 words. If masked, they are 0 past K."""
    words: tl.tuple = ()
    for i in tl.static_range(4):
        k = (16 * block)[:, None] + (4 * i + tl.arange(0, 4))[None, :]
        pointers = tl.broadcast_to(x, block.shape).to(tl.pointer_type(tl.uint32))[:, None] + k
        words += unbind4(tl.load(pointers, mask=k < K // 2, other=0) if IS_MASKED else tl.load(pointers))
    return words


@triton.jit
def interleave(rows: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """From the words `[threads]` of each row, to words `[threads × ROWS]`.

    Triton 3.6 specialises a function on its flattened arguments. Without ROWS, it would reuse the code for
    two rows of 8 words for one row of 16.
    """
    words: tl.tuple = ()
    for i in tl.static_range(len(rows[0])):
        column: tl.tuple = ()
        for r in tl.static_range(ROWS):
            column += (rows[r][i],)
        words += (stack(column).reshape(ROWS * rows[0][0].shape[0]),)
    return words


@triton.jit
def operand(pairs: Block, DTYPE: tl.constexpr, TILE: Constants) -> Block:
    """From half a block, `[threads × rows, 8]`, to `[num_warps, 8 × rows, 64]`. No data moves."""
    ROWS: tl.constexpr = pairs.shape[0] // (32 * TILE.num_warps)
    values = halves(pairs, DTYPE).reshape(TILE.num_warps, 8, 4, ROWS, 4, 4)
    return values.permute(0, 3, 1, 4, 2, 5).reshape(TILE.num_warps, 8 * ROWS, 64)


@triton.jit
def column_sums(pairs: Block, acc: Block, TILE: Constants) -> Block:
    """`acc` plus the product of bfloat16 `pairs` with a weight of ones."""
    ones = tl.full((TILE.num_warps, 8 * TILE.rows, 64), 1.0, tl.float32).to(tl.bfloat16)
    return dot(ones, operand(pairs, tl.bfloat16, TILE).permute(0, 2, 1), acc)


@triton.jit
def split_and_scale(
    x: tl.tuple, norm_weight: tl.tuple, squares: Block, FUSION: Constants, TILE: Constants
) -> tl.tuple:
    """The two halves of a block of x, times any norm's weight; and `squares`, updated for that norm."""
    BF16: tl.constexpr = tl.bfloat16
    tl.static_assert(FUSION.norm_offset == 0 or FUSION.norm_offset == 1)
    both: tl.tuple = ()
    for half in tl.static_range(2):
        pairs = stack(x[8:] if half else x[:8])
        if len(norm_weight) > 0:
            squares = column_sums(fma2(pairs, pairs, splat(0.0, BF16), BF16), squares, TILE)
            scale = stack(norm_weight[8:] if half else norm_weight[:8])
            pairs = fma2(pairs, scale, pairs if FUSION.norm_offset == 1 else splat(0.0, BF16), BF16)
        both += (pairs,)
    return both, squares


@triton.jit
def output_position(pid_n: Scalar, TILE: Constants) -> tl.tuple:
    """`(m, n)` of each of a program's outputs."""
    index = tl.arange(0, TILE.block_m * TILE.block_n)
    return index // TILE.block_n, pid_n * TILE.block_n + index % TILE.block_n


@triton.jit
def load_biases(biases: tl.tuple, COUNT: tl.constexpr, n: Block, N: Scalar) -> tl.tuple:
    values: tl.tuple = ()
    for j in tl.static_range(COUNT):
        values += (0.0 if biases[j] is None else tl.load(biases[j] + n, mask=n < N),)
    return values


@triton.jit
def finish(sums: tl.tuple, biases: tl.tuple, FUSION: Constants, K: tl.constexpr, TILE: Constants) -> Block:
    """The outputs, from `[num_warps, 8 × rows, block_m]` for each weight and then for any norm's squares."""
    flat: tl.tuple = ()
    for j in tl.static_range(4 if len(sums) == 3 else len(sums)):  # all in one trip through shared memory
        by_warp = sums[j % len(sums)].reshape(
            TILE.num_warps // TILE.warps_k, TILE.warps_k, 8 * TILE.rows, TILE.block_m
        )
        flat += (by_warp.permute(1, 3, 0, 2).reshape(by_warp.numel),)
    totals = sum_warps(stack(flat).reshape(TILE.warps_k, TILE.block_m * TILE.block_n, len(flat)))
    if len(flat) == 1:
        return totals.reshape(totals.shape[0]) + biases[0]
    else:
        ys = unbind4(totals) if len(flat) == 4 else tl.split(totals)
        rstd = tl.rsqrt(ys[len(biases)] / K + FUSION.eps) if len(sums) > len(biases) else 1.0
        y = ys[0] * rstd + biases[0]
        if len(biases) == 2:
            y = glu(y, ys[1] * rstd + biases[1], FUSION.activation, FUSION.limit, FUSION.alpha)
        return y
