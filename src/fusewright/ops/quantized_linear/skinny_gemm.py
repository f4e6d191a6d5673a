"""The quantised skinny GEMM: up to 16 rows of x times packed weights, on tensor cores.

A program takes 16 rows of each weight, and splits K across its warps. A matmul is invariant under a
permutation of K, so K is ordered to match the MMA fragment layout: weights go from memory to registers, are
dequantised there, and feed the MMA without moving between threads. They are rounded to the dtype of x, as in
prefill. Accumulation is in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.common.activations import glu
from fusewright.ops.quantized_linear.blocks import dequantize8, load_block
from fusewright.ops.quantized_linear.format import BLOCK_SIZE
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    block_indices,
    dot,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import Target

MAX_M = 16
BLOCK_N = tl.constexpr(16)


class Tile(NamedTuple):
    block_m: int  # 8 or 16
    num_warps: int  # each takes four blocks of weights per step along K
    use_pdl: bool = False


def config(M: int, N: int, K: int, target: Target) -> Tile:
    """Measured on an H100: enough warps to fill the GPU, as long as each still gets about three steps."""
    warps_to_fill = cdiv(12 * target.num_sms, max(cdiv(N, BLOCK_N.value), 1))
    num_warps = clamp(next_power_of_2(min(warps_to_fill, cdiv(K, 12 * BLOCK_SIZE))), 4, 16)
    return Tile(8 if M <= 8 else 16, num_warps)


@triton.jit
def project(
    x: Pointer, norm_weight: Pointer, w: Pointer, bias: Pointer, w_up: Pointer, up_bias: Pointer,
    residual: Pointer, out: Pointer, M: Scalar, pid_n: Scalar, N: Scalar, FUSION: Constants,
    K: tl.constexpr, LAYOUT: Constants, UP_LAYOUT: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[M, N]`. With `w_up` it is a GLU, and `w` is the gate."""
    tl.static_assert(norm_weight is None, "only the GEMV fuses the RMS norm")
    # Four threads share rows `row` and `row + 8` of x and of the weight tile, a block each per step.
    BLOCKS_PER_STEP: tl.constexpr = 4 * TILE.num_warps
    thread = tl.arange(0, 32 * TILE.num_warps)
    row, block = thread % 32 // 4, thread // 32 * 4 + thread % 4
    w_row = pid_n.to(tl.int64) * BLOCK_N + row
    w_blocks = _load_weight(w, w_row, N, block, K, LAYOUT)
    up_blocks = w_blocks if w_up is None else _load_weight(w_up, w_row, N, block, K, UP_LAYOUT)
    pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)  # only after the wait, as in `projection.pdl_prologue`

    acc = tl.zeros((TILE.num_warps, BLOCK_N, TILE.block_m), tl.float32)
    acc_up = acc
    for start in range(0, (K + 31) // 32, BLOCKS_PER_STEP):
        x_fragments = _load_x(x, row, M, block + start, K, TILE)
        next_block = block + start + BLOCKS_PER_STEP
        next_w_blocks = _load_weight(w, w_row, N, next_block, K, LAYOUT)
        next_up_blocks = (
            next_w_blocks if w_up is None else _load_weight(w_up, w_row, N, next_block, K, UP_LAYOUT)
        )
        if M > 0:  # always true, but without a branch the assembler would sink each load to its first use
            acc = _mma_step(acc, w_blocks, x_fragments, LAYOUT)
            if w_up is not None:
                acc_up = _mma_step(acc_up, up_blocks, x_fragments, UP_LAYOUT)
        w_blocks, up_blocks = next_w_blocks, next_up_blocks

    m, n = tl.arange(0, TILE.block_m)[None, :], block_indices(pid_n, BLOCK_N)[:, None]
    mask = (m < M) & (n < N)
    y = _reduce_and_add_bias(acc, bias, n, N)
    if w_up is not None:
        y = glu(y, _reduce_and_add_bias(acc_up, up_bias, n, N), FUSION.activation)
    if residual is not None:
        y += tl.load(residual + m * N + n, mask=mask)
    tl.store(out + m * N + n, y, mask=mask)


@triton.jit
def _load_weight(
    w: Pointer, row: Block, N: Scalar, block: Block, K: tl.constexpr, LAYOUT: Constants
) -> tl.tuple:
    """One block of `row` and of `row + 8`. Indices are clamped, which is cheaper than masking."""
    block, last_row = tl.minimum(block, (K - 1) // 32), N - 1
    upper = load_block(w, tl.minimum(row, last_row), block, LAYOUT)
    lower = load_block(w, tl.minimum(row + 8, last_row), block, LAYOUT)
    return upper, lower


@triton.jit
def _load_x(x: Pointer, row: Block, M: Scalar, block: Block, K: tl.constexpr, TILE: Constants) -> tl.tuple:
    """One step of x, as four MMA operands `[num_warps, 32, block_m]`."""
    fragments: tl.tuple = ()
    for i in tl.static_range(4):
        m, k = row[:, None], (32 * block + 8 * i)[:, None] + tl.arange(0, 8)[None, :]
        values = tl.load(x + m * K + k, mask=(m < M) & (k < K), other=0.0)
        if TILE.block_m == 16:
            values = tl.join(values, tl.load(x + (m + 8) * K + k, mask=(m + 8 < M) & (k < K), other=0.0))
        fragments += (_to_mma_layout(values, TILE.block_m).permute(0, 2, 1),)
    return fragments


@triton.jit
def _mma_step(acc: Block, w_blocks: tl.tuple, x_fragments: tl.tuple, LAYOUT: Constants) -> Block:
    upper, lower = w_blocks
    for i in tl.static_range(4):
        weights = tl.join(dequantize8(upper, i, LAYOUT), dequantize8(lower, i, LAYOUT))
        acc = dot(_to_mma_layout(weights.to(x_fragments[i].dtype), BLOCK_N), x_fragments[i], acc)
    return acc


@triton.jit
def _to_mma_layout(values: Block, ROWS: tl.constexpr) -> Block:
    """From each thread's eight values, of one row or two, to `[num_warps, ROWS, 32]`. No data moves."""
    NUM_WARPS: tl.constexpr = values.shape[0] // 32
    return (
        values.reshape(NUM_WARPS, 8, 4, 2, 4, ROWS // 8)
        .permute(0, 5, 1, 3, 2, 4)
        .reshape(NUM_WARPS, ROWS, 32)
    )


@triton.jit
def _reduce_and_add_bias(acc: Block, bias: Pointer, n: Block, N: Scalar) -> Block:
    return tl.sum(acc, 0) + (0.0 if bias is None else tl.load(bias + n, mask=n < N))
