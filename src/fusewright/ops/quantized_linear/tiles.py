"""The operands of a pipelined GEMM, one step along K at a time. A weight may be dense or quantised."""

import triton
import triton.language as tl

from fusewright.ops.quantized_linear.blocks import dequantize8, dequantize_pairs, load_codes, load_entries
from fusewright.ops.quantized_linear.packed import halves
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices


@triton.jit
def select_pointer(condition: Scalar, a: Pointer, b: Pointer) -> Pointer:
    """As integers, because AMD's back end cannot merge pointers. Both must be 16-byte aligned."""
    return tl.multiple_of(tl.where(condition, a.to(tl.int64), b.to(tl.int64)).to(a.dtype), 16)


@triton.jit
def load_rows(matrix: Pointer, rows: Block, step: Scalar, K: tl.constexpr, BLOCK_K: tl.constexpr) -> Block:
    """`[rows, BLOCK_K]` of a dense matrix, and 0 past K."""
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    pointers = matrix + rows[:, None] * K + k
    return tl.load(pointers) if K // BLOCK_K * BLOCK_K == K else tl.load(pointers, mask=k < K, other=0.0)


@triton.jit
def load_weight(
    w: Pointer, block: Scalar, N: Scalar, step: Scalar, K: tl.constexpr, LAYOUT: Constants,
    DTYPE: tl.constexpr, TILE: Constants,
) -> Block:  # fmt: skip
    """`[block_n, block_k]`. Past K a quantised tile repeats finite values, which meet the zeros of x.

    Rereading the last row is cheaper than masking every load.
    """
    if LAYOUT.bits == 0:
        return load_rows(w, tl.minimum(block_indices(block, TILE.block_n), N - 1), step, K, TILE.block_k)
    else:
        PER_ROW: tl.constexpr = TILE.block_k // 32
        thread = tl.arange(0, TILE.block_n * PER_ROW)
        rows = tl.minimum(block.to(tl.int64) * TILE.block_n + thread // PER_ROW, N - 1)
        blocks = tl.minimum(thread % PER_ROW + step * PER_ROW, (K - 1) // 32)
        words = load_codes(w, rows, blocks, LAYOUT) + load_entries(w, rows, blocks, LAYOUT, True)
        if DTYPE == tl.float32:
            even = tl.join(dequantize8(words, 0, LAYOUT), dequantize8(words, 2, LAYOUT))
            odd = tl.join(dequantize8(words, 1, LAYOUT), dequantize8(words, 3, LAYOUT))
            tile = tl.join(even, odd).permute(0, 2, 3, 1)
        else:
            low, high = dequantize_pairs(words, 0, LAYOUT, DTYPE), dequantize_pairs(words, 1, LAYOUT, DTYPE)
            tile = halves(tl.join(low, high).permute(0, 2, 1), DTYPE)
        return tile.reshape(TILE.block_n, TILE.block_k)
