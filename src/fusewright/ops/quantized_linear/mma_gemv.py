"""The quantised GEMV in bfloat16, on tensor cores, at about one instruction per weight.

Nothing is dequantised. Codes are masked in place, two at a time, and enter the MMA as the subnormals
code · 2⁻¹³³; x is prescaled to compensate. Scales and offsets are then applied once per block, in float32, so
the weights are exact. That needs a sum for each block, whereas an MMA adds up the four blocks of a quad. But
one row of x leaves the MMA's eight columns spare. So each column holds one block of x and is otherwise zero,
and the eight serve two steps of four blocks.

A warp loads x for eight steps at once. Thread t of quad q has its block of step
(q − 2t) % 8, and puts it in column q. The sum of its block at step s therefore comes out in thread
(t + s // 2) % 4, which is the one that loads that block's scale.

Where a format allows, steps come in pairs, in which a thread takes two adjacent blocks. One load then brings
the entries of both, which saves registers. They are what counts: ptxas gives all of a warp's loads one
scoreboard, so it stalls for the whole latency of memory once in every `depth` steps.
"""

import triton
import triton.language as tl

from fusewright.ops.common.mma import schedule_barrier
from fusewright.ops.common.prefetch import prefetch_weight
from fusewright.ops.quantized_linear import fragments
from fusewright.ops.quantized_linear.blocks import (
    e4m3_pair,
    half_codes,
    load_codes,
    load_entries,
    next_entries,
    qparams,
    shares_entries,
    stays_in_nibbles,
)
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
from fusewright.ops.quantized_linear.packed import fma2, permute_bytes, splat
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    dot,
    no_remat,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

_X_SCALE = tl.constexpr(2.0**74)  # which keeps full precision for magnitudes from 2⁻⁶⁷ to 2⁵³


def config(M: int, N: int, K: int, num_weights: int, max_bits: int, target: Target) -> Tile:
    """From sweeps of whole layers on an H100. The register limits decide how many CTAs load ahead."""
    num_tiles, step_registers = cdiv(N, 16), 2 * num_weights * (max_bits + 1)

    def tile(warps_k: int, weight_registers: int, max_registers: int = 0) -> Tile:
        warps_k = min(warps_k, next_power_of_2(cdiv(K, WARP_K)))
        depth = min(max(weight_registers // step_registers, 2), cdiv(K, warps_k * WARP_K))
        return Tile.of(1, 2, warps_k, depth, max_registers)

    if target.name == INTERPRETER.name:  # its cost is per operation
        return Tile.of(1, 2, 2, min(cdiv(K, 2 * WARP_K), 2), warps_n=8)
    if K > LONG_K:
        return tile(16, 60) if num_tiles <= target.num_sms or K > 4 * LONG_K else tile(8, 64, 128)
    if num_weights == 2:
        return tile(2 if K <= SHORT_K else 4, 96, 168) if max_bits <= 5 else tile(4, 80, 168)
    if K > SHORT_K and num_tiles <= 2 * target.num_sms:
        return tile(8, 64)
    if K > SHORT_K and num_tiles <= 3 * target.num_sms and 5 <= max_bits < 8:
        return tile(4, 128, 168)
    return tile(4, 80)


@triton.jit
def project(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, residual: Pointer, out: Pointer,
    next_weight: Pointer, M: Scalar, pid_n: Scalar, N: Scalar, FUSION: Constants, K: tl.constexpr,
    LAYOUTS: tl.tuple, TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[1, N]`. Two weights make a GLU."""
    pdl_launch_dependents(TILE.use_pdl)
    NUM_STEPS: tl.constexpr = (K + 128 * TILE.warps_k - 1) // (128 * TILE.warps_k)
    LAST: tl.constexpr = len(weights) - 1
    CAN_PAIR: tl.constexpr = _can_pair(
        K, LAYOUTS[0].bits, LAYOUTS[0].group, LAYOUTS[0].entry_bytes
    ) and _can_pair(K, LAYOUTS[LAST].bits, LAYOUTS[LAST].group, LAYOUTS[LAST].entry_bytes)
    PAIRED: tl.constexpr = NUM_STEPS // 2 * 2 if CAN_PAIR else 0  # steps
    quad, first_row, first_block = fragments.thread_position(pid_n, TILE)
    w_steps: tl.tuple = ()
    for step in tl.static_range(TILE.depth):
        w_steps += (_load_step(weights, first_row, N, first_block, step, PAIRED, K, LAYOUTS, TILE),)
    x_step = (quad - 2 * first_block) & 7
    x_block = _block(first_block, x_step, PAIRED, TILE)
    scales = () if norm_weight is None else load_pairs(norm_weight, x_block, K, True)
    _, n = fragments.output_position(pid_n, TILE)
    bias_values = fragments.load_biases(biases, len(weights), n, N)
    pdl_wait(TILE.use_pdl)
    x_words = load_pairs(x, x_block, K, True)
    before = 0.0 if residual is None else tl.load(residual + n, mask=n < N)
    prefetch_weight(next_weight, tl.program_id(0), tl.num_programs(0), PREFETCH)

    zeros = tl.zeros((32 * TILE.num_warps * TILE.rows,), tl.float32)
    accs, squares = (zeros, zeros) if len(weights) == 2 else (zeros,), zeros
    for step in tl.static_range(NUM_STEPS):
        schedule_barrier(M)
        if step > 0 and len(w_steps) < NUM_STEPS:  # into the registers of the previous step
            w_steps += (
                _load_step(weights, first_row, N, first_block, len(w_steps), PAIRED, K, LAYOUTS, TILE),
            )
        if step % 8 == 0:
            by_column = tl.zeros((TILE.num_warps, 8 * TILE.rows, 8), tl.float32)
            x_halves, by_column = fragments.split_and_scale(x_words, scales, by_column, FUSION, TILE)
            if norm_weight is not None:
                squares = no_remat(squares + _own_columns(by_column)[0] + _own_columns(by_column)[1])
            x_halves = _order_like_codes(x_halves[0]), _order_like_codes(x_halves[1])
        if step % 2 == 0:
            columns, x_sums = _columns(x_halves, x_step // 2 == step % 8 // 2, TILE)
        if step % 8 == 6 and step + 2 < NUM_STEPS:
            x_block = _block(first_block, x_step + (step + 2), PAIRED, TILE)
            x_words = load_pairs(x, x_block, K, True)
            scales = () if norm_weight is None else load_pairs(norm_weight, x_block, K, True)
        w_words = w_steps[step]
        if step < PAIRED and step % 2 == 1:
            w_words = _with_entries(w_words, w_steps[step - 1], LAYOUTS)
        accs = _mma_step(accs, w_words, columns, x_sums, step % 2, LAYOUTS, TILE)

    if norm_weight is not None:
        accs += (squares,)
    sums: tl.tuple = ()
    for j in tl.static_range(len(accs)):
        by_quad = accs[j].reshape(TILE.num_warps, 8, 4, TILE.rows).permute(0, 3, 1, 2)
        sums += (tl.sum(by_quad.reshape(TILE.num_warps, 8 * TILE.rows, 4), 2, keep_dims=True),)
    tl.store(out + n, fragments.finish(sums, bias_values, FUSION, K, TILE) + before, mask=n < N)


@triton.jit
def _load_step(
    weights: tl.tuple, first_row: Block, N: Scalar, first_block: Block, STEP: tl.constexpr,
    PAIRED: tl.constexpr, K: tl.constexpr, LAYOUTS: tl.tuple, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    """The second step of a pair has only codes."""
    block = _block(first_block, STEP, PAIRED, TILE)
    entry_block = _block(first_block & -4 | (first_block - STEP // 2) & 3, STEP, PAIRED, TILE)
    if STEP >= PAIRED:
        return load_step(weights, first_row, N, block, entry_block, K, LAYOUTS, TILE)
    else:
        if (STEP // 2 + 1) * 256 * TILE.warps_k > K:
            block, entry_block = tl.minimum(block, K // 32 - 1), tl.minimum(entry_block, K // 32 - 1)
        step: tl.tuple = ()
        for j in tl.static_range(len(weights)):
            rows: tl.tuple = ()
            for r in tl.static_range(TILE.rows):
                n = fragments.row(first_row, r, N, TILE)
                words = load_codes(weights[j], n, block, LAYOUTS[j])
                if STEP % 2 == 0:
                    words += load_entries(weights[j], n, entry_block, LAYOUTS[j], False, True)
                rows += (words,)
            step += (interleave(rows, TILE.rows),)
        return step


@triton.constexpr_function
def _can_pair(K: int, bits: int, group: int, entry_bytes: int) -> bool:
    """With 8 bits the entries are too few to matter."""
    return K % 64 == 0 and bits < 8 and shares_entries(group, entry_bytes)


@triton.jit
def _block(first_block: Block, step: Block, PAIRED: tl.constexpr, TILE: Constants) -> Block:
    in_pair = 2 * first_block + (step & -2) * 4 * TILE.warps_k + (step & 1)
    alone = first_block + step * 4 * TILE.warps_k
    return tl.where(step < PAIRED, in_pair, alone) if PAIRED > 0 else alone


@triton.jit
def _with_entries(codes: tl.tuple, previous: tl.tuple, LAYOUTS: tl.tuple) -> tl.tuple:
    words: tl.tuple = ()
    for j in tl.static_range(len(codes)):
        words += (codes[j] + next_entries(previous[j], LAYOUTS[j]),)
    return words


@triton.jit
def _order_like_codes(pairs: Block) -> Block:
    """Of each four elements, pair the first with the third, as `_dot_half` pairs codes."""
    a, b = tl.split(pairs.reshape(pairs.shape[0], 4, 2))
    return tl.join(permute_bytes(a, b, 0x5410), permute_bytes(a, b, 0x7632)).reshape(pairs.shape)


@triton.jit
def _columns(x_halves: tl.tuple, is_due: Block, TILE: Constants) -> tl.tuple:
    """For each half of a block: the MMA operand of two steps, and x's sums at each of them."""
    factor = splat(tl.where(is_due, _X_SCALE, 0.0), tl.bfloat16)[:, None]
    columns: tl.tuple = ()
    x_sums: tl.tuple = ()
    for half in tl.static_range(2):
        pairs = fma2(x_halves[half], factor, splat(0.0, tl.bfloat16), tl.bfloat16)
        columns += (operand(pairs, tl.bfloat16, TILE).permute(0, 2, 1),)
        x_sums += (_own_columns(fragments.column_sums(pairs, None, TILE) * (1 / _X_SCALE)),)
    return columns, x_sums


@triton.jit
def _own_columns(product: Block) -> tl.tuple:
    """The two columns of an MMA's result that a thread holds, each as `[threads × rows]`."""
    by_thread = product.reshape(product.shape[0], product.shape[1] // 8, 8, 4, 2).permute(0, 2, 3, 1, 4)
    return tl.split(by_thread.reshape(product.numel // 2, 2))


@triton.jit
def _mma_step(
    accs: tl.tuple, w_words: tl.tuple, columns: tl.tuple, x_sums: tl.tuple, COLUMN: tl.constexpr,
    LAYOUTS: tl.tuple, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    updated: tl.tuple = ()
    for j in tl.static_range(len(accs)):
        acc = accs[j]
        dots: tl.tuple = ()
        sums: tl.tuple = ()
        for half in tl.static_range(2):
            dots += (_dot_half(w_words[j], half, columns[half], COLUMN, LAYOUTS[j], TILE),)
            sums += (x_sums[half][COLUMN],)
        if LAYOUTS[j].group > 16:
            dots, sums = (dots[0] + dots[1],), (sums[0] + sums[1],)
        for group in tl.static_range(len(dots)):
            scale, zero, offset = qparams(w_words[j], group, LAYOUTS[j])
            if LAYOUTS[j].offsets:
                acc = acc + scale * dots[group] + offset * sums[group]
            elif LAYOUTS[j].code_type == "e4m3":  # it has no zero, so x's sums are never computed
                acc += scale * dots[group]
            else:
                acc += scale * (dots[group] - zero * sums[group])
        updated += (no_remat(acc),)  # or its terms would stay in registers until the end
    return updated


@triton.jit
def _dot_half(
    words: tl.tuple, HALF: tl.constexpr, columns: Block, COLUMN: tl.constexpr, LAYOUT: Constants,
    TILE: Constants,
) -> Block:  # fmt: skip
    """The dot product of half a block's codes with x."""
    IN_NIBBLES: tl.constexpr = stays_in_nibbles(LAYOUT.bits, LAYOUT.code_type)
    UNIT: tl.constexpr = 2.0 ** (120 if LAYOUT.code_type == "e4m3" else 133 - 4 * HALF if IN_NIBBLES else 133)
    codes = half_codes(words, HALF, LAYOUT)
    if LAYOUT.code_type == "e4m3":
        pairs = tl.join(e4m3_pair(codes, 0, 2, tl.bfloat16), e4m3_pair(codes, 1, 3, tl.bfloat16))
    elif IN_NIBBLES:
        pairs = tl.join(codes, codes >> 8) & (0x000F000F << 4 * HALF)
    else:
        pairs = tl.join(codes & 0x00FF00FF, permute_bytes(codes, 0, 0x4341))
    product = dot(operand(pairs.reshape(codes.shape[0], 8), tl.bfloat16, TILE), columns, None)
    return _own_columns(product)[COLUMN] * (UNIT / _X_SCALE)
