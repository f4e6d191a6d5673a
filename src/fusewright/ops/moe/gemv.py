"""The experts of one token: the GEMVs of the dense and the quantised projections, with a grid axis for slots.

The launch for gate and up must wait for the router before it knows what to load. Only then does it let the
launch for down start, which can therefore find its experts, and load their weights, before it waits. Of the
programs that share some columns of the output, the last to finish adds up the slots. That takes an H100
almost 2 µs, so where dense rows are short one program takes every slot, with a warp for each.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.activations import glu
from fusewright.ops.common.projection import load_norm_weight, load_rows, matmul, prepare_weight
from fusewright.ops.common.sums import arrive_is_last
from fusewright.ops.moe.combine import combine
from fusewright.ops.moe.routing import find_experts, gemv_tile, store_weights
from fusewright.ops.moe.weights import Stack, expert_biases, expert_weights
from fusewright.ops.quantized_linear import gemv, mma_gemv
from fusewright.ops.quantized_linear import kernels as quantized
from fusewright.ops.quantized_linear.fragments import WARP_K, Tile
from fusewright.ops.quantized_linear.packed import stack
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    block_indices,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

SHORT_ROW_BYTES, MAX_WARPS = 4096, 16


def config(
    x: Tensor, stacks: Sequence[Stack], num_slots: int, has_every_slot: bool, target: Target
) -> tuple[str, Any]:
    """The method and its tile, for one row `x`. From sweeps of whole layers on an H100."""
    N, K, formats = num_slots * stacks[0].out_features, x.shape[1], [s.format for s in stacks]
    if any(formats):
        method, max_bits = quantized.method(x, formats), quantized.block_registers([s.layout for s in stacks])
        module = gemv if method == "gemv" else mma_gemv
        tile = module.config(1, N, K, len(stacks), max_bits, target)
        return method, tile if module is gemv or target == INTERPRETER else _refit(tile, stacks)
    is_short = K * x.itemsize <= SHORT_ROW_BYTES and num_slots <= MAX_WARPS
    if len(stacks) == 2:
        method, tile = "dense", gemv_tile(K, x.dtype)
    elif is_short and has_every_slot and stacks[0].bias is None:
        block_k = min(32 * 16 // x.itemsize, next_power_of_2(K))
        method, tile = "every_slot", projection.Tile(1, 2, block_k, next_power_of_2(num_slots))
    else:
        method, tile = "dense", projection.config(1, N, K, x.dtype, target)
    return method, tile._replace(block_n=64) if target == INTERPRETER else tile


def _refit(tile: Tile, stacks: Sequence[Stack]) -> Tile:
    """Gate and up load nothing early, so they need more warps. Down's few steps should not overshoot K."""
    num_steps = cdiv(stacks[0].weight.shape[1], WARP_K)
    if len(stacks) == 2 and tile.warps_k == 2 < num_steps:
        tile = Tile.of(1, 2, 4, min(tile.depth, cdiv(num_steps, 4)), tile.max_registers)
    elif len(stacks) == 1 and 2 < num_steps <= 8:
        tile = Tile.of(1, 2, 2, cdiv(num_steps, 2))
    return tile._replace(is_whole=stacks[0].out_features % tile.block_n == 0)


@triton.jit
def expert_gate_up_kernel(
    x: Pointer, norm_weight: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, logits: Pointer,
    selection_bias: Pointer, expert_scales: Pointer, weights: Pointer, activated: Pointer, FUSION: Constants,
    SHAPE: Constants, METHOD: tl.constexpr, LAYOUTS: tl.tuple, TILE: Constants, PREFETCH: Constants,
    ROUTING: Constants, NUM_WARPS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid has a spare tile, in which one program stores the slots' `weights`."""
    E: tl.constexpr = SHAPE.num_experts
    pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)
    if tl.program_id(0) < tl.num_programs(0) - 1:
        expert = _own_expert(logits, selection_bias, E, "", ROUTING, NUM_WARPS)
        _project(
            x, norm_weight, stacks, shared, biases, expert, activated, FUSION, SHAPE, METHOD, LAYOUTS, TILE,
            PREFETCH,
        )  # fmt: skip
    elif tl.program_id(1) == 0:
        m = tl.zeros((1, 1), tl.int32)
        store_weights(
            logits, selection_bias, expert_scales, weights, m, 1, m == 0, E, SLOTS > ROUTING.top_k, ROUTING
        )


@triton.jit
def expert_down_kernel(
    activated: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, logits: Pointer,
    selection_bias: Pointer, products: Pointer, counters: Pointer, weights: Pointer, residual: Pointer,
    out: Pointer, FUSION: Constants, SHAPE: Constants, METHOD: tl.constexpr, LAYOUTS: tl.tuple,
    TILE: Constants, PREFETCH: Constants, ROUTING: Constants, NUM_WARPS: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    E: tl.constexpr = SHAPE.num_experts
    CACHE: tl.constexpr = ".cg"  # before a wait, L1 may hold an earlier layer's logits
    pdl_launch_dependents(TILE.use_pdl)
    n = block_indices(tl.program_id(0), BLOCK_N)
    if METHOD == "every_slot":
        slots = tl.minimum(tl.arange(0, NUM_WARPS), SLOTS - 1)
        experts = find_experts(logits, selection_bias, slots, E, CACHE, ROUTING)
        w = expert_weights(stacks, shared, experts, SHAPE)[0]
        _sum_every_slot(activated, w, weights, residual, out, n, SHAPE, SLOTS, TILE)
    else:
        expert = _own_expert(logits, selection_bias, E, CACHE, ROUTING, NUM_WARPS)
        _project(
            activated + tl.program_id(1) * SHAPE.in_features, None, stacks, shared, biases, expert, products,
            FUSION, SHAPE, METHOD, LAYOUTS, TILE, PREFETCH,
        )  # fmt: skip
        if arrive_is_last(counters + tl.program_id(0), tl.num_programs(1)):
            combine(products, weights, residual, out, 0, n, 1, SHAPE.out_features, SLOTS)


@triton.jit
def _own_expert(
    logits: Pointer, selection_bias: Pointer, E: tl.constexpr, CACHE: tl.constexpr, ROUTING: Constants,
    NUM_WARPS: tl.constexpr,
) -> Scalar:  # fmt: skip
    slots = tl.full((NUM_WARPS,), tl.program_id(1), tl.int32)
    return tl.max(find_experts(logits, selection_bias, slots, E, CACHE, ROUTING))


@triton.jit
def _sum_every_slot(
    activated: Pointer, w: Pointer, weights: Pointer, residual: Pointer, out: Pointer, n: Block,
    SHAPE: Constants, SLOTS: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Columns `n` of `out`. `w` points to each warp's expert. Spare warps repeat the last slot."""
    N: tl.constexpr = SHAPE.out_features
    K: tl.constexpr = SHAPE.in_features
    warps = tl.arange(0, TILE.num_warps)
    rows: tl.tuple = ()
    for r in tl.static_range(TILE.block_n):
        row = tl.minimum(tl.program_id(0).to(tl.int64) * TILE.block_n + r, N - 1)
        rows += (load_rows(w[:, None] + row * K, 1, K, TILE.block_k, "evict_first"),)
    before = 0.0 if residual is None else tl.load(residual + n, mask=n < N, cache_modifier=".cg")
    pdl_wait(TILE.use_pdl)
    x_tiles = load_rows(activated + tl.minimum(warps, SLOTS - 1)[:, None] * K, 1, K, TILE.block_k, "")
    slot_weights = tl.load(weights + warps, mask=warps < SLOTS, other=0.0)
    sums: tl.tuple = ()
    for r in tl.static_range(TILE.block_n):
        acc = tl.zeros(x_tiles[0].shape, tl.float32)
        for i in tl.static_range(len(x_tiles)):
            acc += rows[r][i].to(tl.float32) * x_tiles[i].to(tl.float32)
        sums += (tl.sum(acc, 1) * slot_weights,)
    tl.store(out + n, tl.sum(stack(sums), 0) + before, mask=n < N)


@triton.jit
def _project(
    x: Pointer, norm_weight: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, expert: Scalar,
    out: Pointer, FUSION: Constants, SHAPE: Constants, METHOD: tl.constexpr, LAYOUTS: tl.tuple,
    TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """One tile of this program's slot of `out`."""
    N: tl.constexpr = SHAPE.out_features
    K: tl.constexpr = SHAPE.in_features
    pid_n, slot = tl.program_id(0), tl.program_id(1)
    weights = expert_weights(stacks, shared, expert, SHAPE)
    if biases[0] is not None:
        biases = expert_biases(biases, expert, SHAPE)
    out += slot * N
    if METHOD == "dense":
        _project_dense(x, norm_weight, weights, biases, out, pid_n, N, FUSION, K, TILE)
    elif METHOD == "gemv":
        gemv.project(
            x, norm_weight, weights, biases, None, out, None, 0, pid_n, N, FUSION, K, LAYOUTS, TILE, PREFETCH
        )
    else:  # which takes, for M, any number that the compiler does not know to be non-negative
        mma_gemv.project(
            x, norm_weight, weights, biases, None, out, None, expert, pid_n, N, FUSION, K, LAYOUTS, TILE,
            PREFETCH,
        )  # fmt: skip


@triton.jit
def _project_dense(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, out: Pointer, pid_n: Scalar,
    N: tl.constexpr, FUSION: Constants, K: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    n = block_indices(pid_n, TILE.block_n)
    prepared: tl.tuple = ()
    for j in tl.static_range(len(weights)):
        prepared += (prepare_weight(weights[j], (K, 1), biases[j], n, N, K, TILE),)
    norm_tiles = load_norm_weight(norm_weight, K, TILE)
    pdl_wait(TILE.use_pdl)
    ys = matmul(x, (K, 1), 0, 1, norm_tiles, FUSION, prepared, K, TILE)
    y = glu(ys[0], ys[1], FUSION.activation, FUSION.limit, FUSION.alpha) if len(ys) == 2 else ys[0]
    tl.store(out + n[None, :], y, mask=n[None, :] < N)
