"""The quantised skinny GEMM: 2 to 16 rows of x in 16 bits, times packed weights, on tensor cores.

Weights are dequantised in registers, two per instruction, and so are rounded to the dtype of x. K is covered
in rounds of a few steps, and the first round's weights are loaded before the PDL wait. Accumulation is in
float32. In bfloat16 the RMS norm is fused: its weight scales x, and `rstd` the finished sums. In float16 that
product could overflow.
"""

import triton
import triton.language as tl

from fusewright.ops.common.mma import schedule_barrier
from fusewright.ops.common.prefetch import prefetch_weight
from fusewright.ops.quantized_linear import fragments, ordered_norm
from fusewright.ops.quantized_linear.blocks import dequantize_pairs
from fusewright.ops.quantized_linear.fragments import (
    LONG_K,
    SHORT_K,
    WARP_K,
    Tile,
    interleave,
    load_pairs,
    load_step,
    operand,
)
from fusewright.ops.quantized_linear.packed import pin
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    dot,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_l2,
)
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

MAX_M = 16


def is_small(N: int, K: int, target: Target) -> bool:
    """Whether a weight fits the GPU's registers when dequantised, which it then is before the PDL wait."""
    return K <= SHORT_K and cdiv(N, 16) <= target.num_sms


def config(M: int, N: int, K: int, num_weights: int, max_bits: int, target: Target) -> Tile:
    """From sweeps of whole layers on an H100."""
    block_m, num_tiles = 8 if M <= 8 else 16, cdiv(N, 16)
    step_registers = 2 * (max_bits + 1) + 2 * block_m  # of one weight and x
    is_light = max_bits <= 5 and block_m == 8  # or else two CTAs of eight warps would not fit an SM

    def tile(warps_k: int, registers: int) -> Tile:
        num_steps = cdiv(K, warps_k * WARP_K)
        num_rounds = cdiv(num_steps, max(registers // step_registers, 1))
        return Tile.of(block_m, 2, warps_k, cdiv(num_steps, num_rounds))

    def light(rows: int, warps_k: int) -> Tile:
        return Tile.of(block_m, rows, warps_k, 1, 128, ahead=2)

    if target.name == INTERPRETER.name:  # its cost is per operation
        depth, ahead = min(cdiv(K, 2 * WARP_K), 2), (K > SHORT_K) + is_light
        return Tile.of(block_m, 2, 2, depth, is_early=K <= WARP_K, warps_n=8, ahead=ahead)
    if num_weights == 2:  # with 96 registers, all the CTAs of a small model are resident at once
        return light(2, 4) if is_light and K > SHORT_K else Tile.of(block_m, 2, 4, 1, 96 if is_light else 0)
    if is_small(N, K, target):
        return Tile.of(block_m, 2, next_power_of_2(cdiv(K, WARP_K)), 1, is_early=True)
    if K <= SHORT_K:
        return tile(4, 104)
    if K > LONG_K and num_tiles <= target.num_sms:
        return tile(16, 80)
    if K > LONG_K:  # twice the rows halve what is read of x
        return light(4, 16) if is_light else Tile.of(block_m, 4, 16, 1)
    if num_tiles <= 2 * target.num_sms:
        return tile(8, 60)
    if is_light and ordered_norm.is_profitable(M, K) and num_tiles <= 3 * target.num_sms:
        return Tile.of(block_m, 2, 8, 1, 80, ahead=1)  # all resident at once
    return light(4, 8) if is_light else Tile.of(block_m, 4, 4, 1)


@triton.jit
def project(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, residual: Pointer, out: Pointer,
    next_weight: Pointer, M: Scalar, pid_n: Scalar, N: Scalar, FUSION: Constants, K: tl.constexpr,
    LAYOUTS: tl.tuple, TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[M, N]`. Two weights make a GLU."""
    pdl_launch_dependents(TILE.use_pdl)
    STEP: tl.constexpr = 4 * TILE.warps_k  # in blocks, like the next two
    ROUND: tl.constexpr = STEP * TILE.depth
    END: tl.constexpr = (K + 32 * ROUND - 1) // (32 * ROUND) * ROUND
    IS_MASKED: tl.constexpr = 32 * END != K
    AHEAD: tl.constexpr = TILE.ahead if norm_weight is None else 0
    DTYPE: tl.constexpr = x.dtype.element_ty
    quad, first_row, first_block = fragments.thread_position(pid_n, TILE)
    w_steps: tl.tuple = ()
    for d in tl.static_range(TILE.depth):
        block = first_block + d * STEP
        w_steps += (load_step(weights, first_row, N, block, block, K, LAYOUTS, TILE),)
    if norm_weight is not None and TILE.use_pdl:
        if pid_n < 8:
            prefetch_l2(norm_weight.to(tl.int64), 2 * K)
    if AHEAD == 1 and TILE.is_whole and TILE.use_pdl:  # with few registers, L2 holds the later steps
        TILE_BYTES: tl.constexpr = 4 * TILE.block_n * LAYOUTS[0].words
        prefetch_l2(weights[0].to(tl.int64) + pid_n.to(tl.int64) * TILE_BYTES, TILE_BYTES)
    m, n = fragments.output_position(pid_n, TILE)
    bias_values = fragments.load_biases(biases, len(weights), n, N)
    if TILE.is_early:
        tl.static_assert(END == ROUND)
        operands: tl.tuple = ()
        for d in tl.static_range(TILE.depth):
            operands += (_dequantize(w_steps[d], DTYPE, LAYOUTS, TILE),)
        schedule_barrier(M)
    pdl_wait(TILE.use_pdl)
    before = 0.0 if residual is None else tl.load(residual + m * N + n, mask=(m < M) & (n < N))
    x_steps: tl.tuple = ()
    for d in tl.static_range(TILE.depth):
        x_steps += (_load_x(x, quad, M, first_block + d * STEP, K, IS_MASKED, TILE),)
    prefetch_weight(next_weight, tl.program_id(0), tl.num_programs(0), PREFETCH)

    squares = tl.zeros((TILE.num_warps, 8 * TILE.rows, TILE.block_m), tl.float32)
    accs = (squares, squares) if len(weights) == 2 else (squares,)
    for start in range(0, END, ROUND):
        next_w_steps: tl.tuple = ()
        next_x_steps: tl.tuple = ()
        for d in tl.static_range(TILE.depth):
            block, w_words, x_words = first_block + start + d * STEP, w_steps[d], x_steps[d]
            scales = () if norm_weight is None else load_pairs(norm_weight, block, K, IS_MASKED)
            if norm_weight is not None and TILE.block_m == 16:
                scales = interleave((scales, scales), 2)
            next_words, next_x = w_words, x_words
            if AHEAD > 0 and start + ROUND < END:
                next_words = load_step(weights, first_row, N, block + ROUND, block + ROUND, K, LAYOUTS, TILE)
                if AHEAD == 2:
                    next_x = _load_x(x, quad, M, block + ROUND, K, IS_MASKED, TILE)
            if d == 0 or not TILE.is_early:
                schedule_barrier(M)
            x_halves, squares = fragments.split_and_scale(x_words, scales, squares, FUSION, TILE)
            w_halves = operands[d] if TILE.is_early else _dequantize(w_words, DTYPE, LAYOUTS, TILE)
            accs = _mma_step(accs, w_halves, x_halves, TILE)
            if END > ROUND and start + ROUND < END:  # this step's registers take the next round's
                if AHEAD == 0:
                    next_words = load_step(
                        weights, first_row, N, block + ROUND, block + ROUND, K, LAYOUTS, TILE
                    )
                if AHEAD < 2:
                    next_x = _load_x(x, quad, M, block + ROUND, K, IS_MASKED, TILE)
            next_w_steps += (next_words,)
            next_x_steps += (next_x,)
        w_steps, x_steps = next_w_steps, next_x_steps

    y = fragments.finish(accs if norm_weight is None else accs + (squares,), bias_values, FUSION, K, TILE)
    tl.store(out + m * N + n, y + before, mask=(m < M) & (n < N))


@triton.jit
def _load_x(
    x: Pointer,
    quad: Block,
    M: Scalar,
    block: Block,
    K: tl.constexpr,
    IS_MASKED: tl.constexpr,
    TILE: Constants,
) -> tl.tuple:
    rows: tl.tuple = ()
    for r in tl.static_range(TILE.block_m // 8):
        if TILE.is_x_ordered:
            rows += (ordered_norm.load_pairs(x, quad + 8 * r, block, TILE.block_m, K, IS_MASKED),)
        else:
            rows += (load_pairs(x + tl.minimum(quad + 8 * r, M - 1) * K, block, K, IS_MASKED),)
    return interleave(rows, len(rows))


@triton.jit
def _dequantize(words: tl.tuple, DTYPE: tl.constexpr, LAYOUTS: tl.tuple, TILE: Constants) -> tl.tuple:
    """Two MMA operands for each weight."""
    operands: tl.tuple = ()
    for j in tl.static_range(len(words)):
        for half in tl.static_range(2):
            w = operand(dequantize_pairs(words[j], half, LAYOUTS[j], DTYPE), DTYPE, TILE)
            operands += (pin(w) if TILE.is_early else w,)
    return operands


@triton.jit
def _mma_step(accs: tl.tuple, w_halves: tl.tuple, x_halves: tl.tuple, TILE: Constants) -> tl.tuple:
    updated: tl.tuple = ()
    for j in tl.static_range(len(accs)):
        acc = accs[j]
        for half in tl.static_range(2):
            w = w_halves[2 * j + half]
            acc = dot(w, operand(x_halves[half], w.dtype, TILE).permute(0, 2, 1), acc)
        updated += (acc,)
    return updated
