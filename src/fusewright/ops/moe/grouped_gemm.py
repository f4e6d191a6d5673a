"""The experts of a batch: a program multiplies one tile of an expert's weights by a tile of its tokens.

The grid has room for any routing, and a program finds its expert from the running sum of their numbers of
tiles. An expert with no token has none. The programs of one expert are neighbours, so those beyond its first
tile of tokens find its weights in L2. A last tile with few tokens takes a narrower MMA.

The weights are the MMA's first operand, and on Hopper quantised ones reach it without leaving their
registers. While an expert has few tokens they take the skinny GEMM. As in `gemv`, the launch for down starts
only when the routing is known, and so finds its expert before it waits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.ops.common.activations import glu
from fusewright.ops.moe.weights import Stack, expert_biases, expert_weights
from fusewright.ops.quantized_linear import fragments, skinny_gemm
from fusewright.ops.quantized_linear.fragments import WARP_K
from fusewright.ops.quantized_linear.tiles import load_rows, load_weight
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
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import INTERPRETER, Target

MAX_SKINNY_LOAD = 4


class Tile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # rows of each weight
    block_k: int
    num_warps: int
    num_stages: int
    tail_m: int = 0  # in place of `block_m`, for a tile with no more tokens than this
    in_registers: bool = False  # see `_weight_operand`
    use_pdl: bool = False


def config(load: float, stacks: Sequence[Stack], dtype: torch.dtype, target: Target) -> Tile | fragments.Tile:
    """`load` is the mean number of tokens for an expert. From sweeps of whole layers on an H100."""
    K, is_gated, formats = stacks[0].weight.shape[1], len(stacks) == 2, [stack.format for stack in stacks]
    in_registers = dtype.itemsize == 2 and all(formats)
    if in_registers and load <= MAX_SKINNY_LOAD and K % 8 == 0:
        return _skinny_tile(stacks, target)
    if target == INTERPRETER:  # its cost is per operation
        return Tile(16, 128, WARP_K, 4, 1, 8, in_registers)
    rows = 64 if is_gated else 128  # of each weight, for four warps
    in_registers &= not target.has_tensor_memory  # Triton 3.6 cannot pipeline that for a B200
    if dtype.itemsize == 4 or not target.has_large_smem or any(formats) != in_registers:
        return Tile(16 if load <= 8 else 64, rows // 2, 128 // dtype.itemsize, 4, 2)
    if in_registers:
        if load <= 24:
            return Tile(32, rows, WARP_K, 4, 3, 16, True)
        if load <= 96:
            return Tile(64, rows, WARP_K, 4, 3, 16, True)
        return Tile(128, 2 * rows, WARP_K, 8, 3, 32, True)
    if load <= 8:
        return Tile(16, 64, 128, 4, 4)
    return Tile(64, rows, 64, 4, 4) if load <= 48 else Tile(128, 2 * rows, 64, 8, 4, 32)


def _skinny_tile(stacks: Sequence[Stack], target: Target) -> fragments.Tile:
    if target == INTERPRETER:
        return fragments.Tile.of(8, 2, 2, 1, warps_n=8)
    if len(stacks) == 2:  # with 96 registers, five programs share an SM
        is_light = target.is_nvidia and all(stack.layout.bits <= 4 for stack in stacks)
        return fragments.Tile.of(8, 2, 4, 1, 96 if is_light else 0)
    num_steps = cdiv(stacks[0].weight.shape[1], 2 * WARP_K)  # a short row is loaded whole before the PDL wait
    return fragments.Tile.of(8, 4, 2, num_steps) if num_steps <= 3 else fragments.Tile.of(8, 4, 4, 1)


def max_tiles(num_pairs: int, num_experts: int, block_m: int) -> int:
    """Of tokens. An expert's first pair opens a tile, and so does every `block_m`-th after it."""
    return (first := min(num_experts, num_pairs)) + (num_pairs - first) // block_m


@triton.jit(do_not_specialize=["M"])
def grouped_gemm_kernel(
    x: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, members: Pointer, counts: Pointer,
    out: Pointer, M: Scalar, FUSION: Constants, SHAPE: Constants, LAYOUTS: tl.tuple, TILE: Constants,
    PREFETCH: Constants, BLOCK_E: tl.constexpr, IS_SKINNY: tl.constexpr,
) -> None:  # fmt: skip
    """`out` has a row for each pair. So has `x` for down; for gate and up it has one for each token."""
    pdl_wait(TILE.use_pdl and len(stacks) == 2)
    pdl_launch_dependents(TILE.use_pdl)
    NUM_PID_N: tl.constexpr = (SHAPE.out_features + TILE.block_n - 1) // TILE.block_n
    NUM_LISTS: tl.constexpr = SHAPE.num_experts + (shared[0] is not None)
    pid_m, pid_n, e = tl.program_id(0) // NUM_PID_N, tl.program_id(0) % NUM_PID_N, tl.arange(0, BLOCK_E)
    num_tiles = tl.cdiv(tl.load(counts + e, mask=e < NUM_LISTS, other=0, cache_modifier=".cg"), TILE.block_m)
    # One sum counts the experts before this tile in its low bits, and their tiles in the rest.
    before = tl.sum(tl.where(tl.cumsum(num_tiles, 0) <= pid_m, num_tiles * 2 * BLOCK_E + 1, 0))
    expert, first = before % (2 * BLOCK_E), (pid_m - before // (2 * BLOCK_E)) * TILE.block_m
    if expert == BLOCK_E:
        if tl.program_id(0) == 0:  # a step with no rows, as in warm-up
            pdl_wait(TILE.use_pdl)
        return
    count = tl.load(counts + expert, cache_modifier=".cg") - first
    group = (members + expert.to(tl.int64) * M + first, count, M)
    weights = expert_weights(stacks, shared, expert, SHAPE)
    if biases[0] is not None:
        biases = expert_biases(biases, expert, SHAPE)
    if IS_SKINNY:
        _multiply_skinny(x, weights, biases, group, out, pid_n, FUSION, SHAPE, LAYOUTS, TILE, PREFETCH)
    elif TILE.tail_m > 0 and count <= TILE.tail_m:
        _multiply(x, weights, biases, group, out, pid_n, FUSION, SHAPE, LAYOUTS, TILE, TILE.tail_m)
    else:
        _multiply(x, weights, biases, group, out, pid_n, FUSION, SHAPE, LAYOUTS, TILE, TILE.block_m)


@triton.jit
def _rows(group: tl.tuple, m: Block, OF_TOKENS: tl.constexpr) -> Block:
    """Of a tile's pairs `m`, or of their tokens. Past the end it repeats the last."""
    members, count, M = group
    pairs = tl.load(members + tl.minimum(m, count - 1), cache_modifier=".cg")
    return (pairs % M if OF_TOKENS else pairs).to(tl.int64)


@triton.jit
def _multiply_skinny(
    x: Pointer, weights: tl.tuple, biases: tl.tuple, group: tl.tuple, out: Pointer, pid_n: Scalar,
    FUSION: Constants, SHAPE: Constants, LAYOUTS: tl.tuple, TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """It addresses consecutive rows, so each thread gets pointers that are shifted to make its rows so."""
    tl.static_assert(TILE.block_m == 8, "a thread must have one row of x")
    N: tl.constexpr = SHAPE.out_features
    K: tl.constexpr = SHAPE.in_features
    count, quad, m = (
        group[1],
        fragments.thread_position(pid_n, TILE)[0],
        fragments.output_position(pid_n, TILE)[0],
    )
    x += (_rows(group, quad, len(weights) == 2) - tl.minimum(quad, count - 1)) * K
    out += (_rows(group, m, False) - m) * N
    skinny_gemm.project(
        x, None, weights, biases, None, out, None, count, pid_n, N, FUSION, K, LAYOUTS, TILE, PREFETCH
    )


@triton.jit
def _multiply(
    x: Pointer, weights: tl.tuple, biases: tl.tuple, group: tl.tuple, out: Pointer, pid_n: Scalar,
    FUSION: Constants, SHAPE: Constants, LAYOUTS: tl.tuple, TILE: Constants, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    N: tl.constexpr = SHAPE.out_features
    K: tl.constexpr = SHAPE.in_features
    GATED: tl.constexpr = len(weights) == 2
    _, count, M = group
    m, n = tl.arange(0, BLOCK_M), block_indices(pid_n, TILE.block_n)[None, :]
    rows, pairs = _rows(group, m, GATED), _rows(group, m, False)
    pdl_wait(TILE.use_pdl)
    acc = tl.zeros((TILE.block_n, BLOCK_M), tl.float32)
    acc_up = acc
    # The last term is 0. LLVM would unroll a short loop of known length, and spill.
    num_steps = (K + TILE.block_k - 1) // TILE.block_k + (M >> 31)
    for step in tl.range(0, num_steps, num_stages=TILE.num_stages):
        x_tile = _token_operand(load_rows(x, rows, step, K, TILE.block_k), TILE)
        w_tile = load_weight(weights[0], pid_n, N, step, K, LAYOUTS[0], x_tile.dtype, TILE)
        w_tile = _weight_operand(w_tile, TILE)
        if GATED:
            up_tile = load_weight(weights[1], pid_n, N, step, K, LAYOUTS[1], x_tile.dtype, TILE)
            up_tile = _weight_operand(up_tile, TILE)
        acc = dot(w_tile, x_tile, acc)
        if GATED:
            acc_up = dot(up_tile, x_tile, acc_up)

    y = _finish(acc, biases[0], n, N, TILE)
    if GATED:
        y = glu(y, _finish(acc_up, biases[1], n, N, TILE), FUSION.activation, FUSION.limit, FUSION.alpha)
    tl.store(out + pairs[:, None] * N + n, y, mask=(m < count)[:, None] & (n < N))


@triton.jit
def _weight_operand(tile: Block, TILE: Constants) -> Block:
    """Its rows and columns, renumbered so that each thread already holds its fragment of the MMA.

    A thread has decoded one block of 32 weights, of every eighth row of its warp. The MMA takes two weights
    from each thread of a quad in turn, and 16 rows from each warp.
    """
    if TILE.in_registers:
        by_thread = tile.reshape(TILE.block_n // (16 * TILE.num_warps), 2, TILE.num_warps, 8, 4, 16, 2)
        tile = by_thread.permute(0, 2, 1, 3, 5, 4, 6).reshape(tile.shape)
    return tile


@triton.jit
def _token_operand(tile: Block, TILE: Constants) -> Block:
    """Transposed, with K in the order of `_weight_operand`."""
    if TILE.in_registers:
        tile = tile.reshape(tile.shape[0], 4, 16, 2).permute(0, 2, 1, 3).reshape(tile.shape)
    return tile.T


@triton.jit
def _finish(acc: Block, bias: Pointer, n: Block, N: tl.constexpr, TILE: Constants) -> Block:
    """As `[tokens, columns]`, in their own order and with any bias."""
    if TILE.in_registers:
        by_warp = acc.reshape(TILE.block_n // (16 * TILE.num_warps), TILE.num_warps, 2, 8, acc.shape[1])
        acc = by_warp.permute(0, 2, 1, 3, 4).reshape(acc.shape)
    return acc.T if bias is None else acc.T + tl.load(bias + n, mask=n < N)
