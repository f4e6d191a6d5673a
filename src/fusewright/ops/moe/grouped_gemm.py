"""The experts of a batch: a program multiplies one tile of an expert's weights by a tile of its tokens.

The grid has room for any routing, and a program finds its expert from the running sum of their numbers of
tiles. An expert with no token has none. The programs of one expert are neighbours, so those beyond its first
tile of tokens find its weights in L2.

While an expert has few tokens, quantised weights take the skinny GEMM, which keeps them in registers. As in
`gemv`, the launch for down starts only when the routing is known, and so finds its expert before it waits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.ops.common.activations import glu
from fusewright.ops.moe.weights import Stack, expert_biases, expert_weights
from fusewright.ops.quantized_linear import fragments, skinny_gemm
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
from fusewright.runtime.target import INTERPRETER, Target

MAX_SKINNY_LOAD = 4


class Tile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # rows of each weight
    block_k: int
    num_warps: int
    num_stages: int
    x_first: bool = False  # which operand of the MMA holds the tokens
    use_pdl: bool = False


def config(load: float, stacks: Sequence[Stack], dtype: torch.dtype, target: Target) -> Tile | fragments.Tile:
    """`load` is the mean number of tokens for an expert. The tiles follow the dense GEMMs', untuned."""
    K = stacks[0].weight.shape[1]
    if (
        load <= MAX_SKINNY_LOAD
        and dtype.itemsize == 2
        and K % 8 == 0
        and all(stack.format for stack in stacks)
    ):
        if target == INTERPRETER:
            return fragments.Tile.of(8, 2, 2, 1, warps_n=8)
        return fragments.Tile.of(8, 4, 2, 1, warps_n=2)
    is_gated, is_quantized = len(stacks) == 2, any(stack.format for stack in stacks)
    block_m = 16 if load <= 8 else 64 if load <= 48 else 128
    if target == INTERPRETER:  # its cost is per operation
        return Tile(16, 128, 128, 4, 1, is_quantized)
    if dtype.itemsize == 4 or not target.has_large_smem:
        tile = Tile(min(block_m, 64), 32 if is_gated else 64, 128 // dtype.itemsize, 4, 2, is_quantized)
    elif is_quantized:
        tile = Tile(block_m, 64, 64, 4, 4, True)
    elif block_m == 16:
        tile = Tile(16, 64, 64 if is_gated else 128, 4, 4)
    else:
        tile = Tile(block_m, 64 if is_gated else 128, 64, 4, 3)
    return tile._replace(use_pdl=target.supports_pdl)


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
    else:
        _multiply(x, weights, biases, group, out, pid_n, FUSION, SHAPE, LAYOUTS, TILE)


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
    FUSION: Constants, SHAPE: Constants, LAYOUTS: tl.tuple, TILE: Constants,
) -> None:  # fmt: skip
    N: tl.constexpr = SHAPE.out_features
    K: tl.constexpr = SHAPE.in_features
    GATED: tl.constexpr = len(weights) == 2
    m, n = tl.arange(0, TILE.block_m), block_indices(pid_n, TILE.block_n)[None, :]
    rows, pairs = _rows(group, m, GATED), _rows(group, m, False)
    pdl_wait(TILE.use_pdl)
    acc = tl.zeros((TILE.block_m, TILE.block_n) if TILE.x_first else (TILE.block_n, TILE.block_m), tl.float32)
    acc_up = acc
    for step in tl.range(0, (K + TILE.block_k - 1) // TILE.block_k, num_stages=TILE.num_stages):
        x_tile = load_rows(x, rows, step, K, TILE.block_k)
        w_tile = load_weight(weights[0], pid_n, N, step, K, LAYOUTS[0], x_tile.dtype, TILE)
        if GATED:
            up_tile = load_weight(weights[1], pid_n, N, step, K, LAYOUTS[1], x_tile.dtype, TILE)
        acc = _mma(x_tile, w_tile, acc, TILE)
        if GATED:
            acc_up = _mma(x_tile, up_tile, acc_up, TILE)

    y = _add_bias(acc, biases[0], n, N, TILE)
    if GATED:
        y = glu(y, _add_bias(acc_up, biases[1], n, N, TILE), FUSION.activation, FUSION.limit, FUSION.alpha)
    tl.store(out + pairs[:, None] * N + n, y, mask=(m < group[1])[:, None] & (n < N))


@triton.jit
def _mma(x_tile: Block, w_tile: Block, acc: Block, TILE: Constants) -> Block:
    return dot(x_tile, w_tile.T, acc) if TILE.x_first else dot(w_tile, x_tile.T, acc)


@triton.jit
def _add_bias(acc: Block, bias: Pointer, n: Block, N: tl.constexpr, TILE: Constants) -> Block:
    """As `[tokens, columns]`."""
    y = acc if TILE.x_first else acc.T
    return y if bias is None else y + tl.load(bias + n, mask=n < N)
