"""The experts of one token: the GEMVs of the dense and the quantised projections, with a grid axis for slots.

The launch for gate and up must wait for the router before it knows what to load. Only then does it let the
launch for down start, which therefore knows its experts, and loads their weights before it waits. Of the
programs that share some columns of the output, the last to finish adds up the slots.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.common import projection
from fusewright.ops.common.activations import glu
from fusewright.ops.common.projection import load_norm_weight, matmul, prepare_weight
from fusewright.ops.common.sums import arrive_is_last
from fusewright.ops.moe.combine import combine
from fusewright.ops.moe.weights import Stack, expert_biases, expert_weights
from fusewright.ops.quantized_linear import gemv, mma_gemv
from fusewright.ops.quantized_linear import kernels as quantized
from fusewright.runtime.language import (
    Constants,
    Pointer,
    Scalar,
    block_indices,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.target import Target


def config(x: Tensor, stacks: Sequence[Stack], num_slots: int, target: Target) -> tuple[str, Any]:
    """The method and its tile, for one row `x`."""
    N, K, formats = num_slots * stacks[0].out_features, x.shape[1], [stack.format for stack in stacks]
    if not any(formats):
        return "dense", projection.config(1, N, K, x.dtype, target, num_weights=len(stacks))
    method, max_bits = quantized.method(x, formats), quantized.block_registers([s.layout for s in stacks])
    return method, (gemv if method == "gemv" else mma_gemv).config(1, N, K, len(stacks), max_bits, target)


@triton.jit
def expert_gate_up_kernel(
    x: Pointer, norm_weight: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, ids: Pointer,
    activated: Pointer, FUSION: Constants, SHAPE: Constants, METHOD: tl.constexpr, LAYOUTS: tl.tuple,
    TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    pdl_wait(TILE.use_pdl)
    _project(
        x, norm_weight, stacks, shared, biases, ids, activated, FUSION, SHAPE, METHOD, LAYOUTS, TILE, PREFETCH
    )


@triton.jit
def expert_down_kernel(
    activated: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, ids: Pointer, products: Pointer,
    counters: Pointer, weights: Pointer, residual: Pointer, out: Pointer, FUSION: Constants, SHAPE: Constants,
    METHOD: tl.constexpr, LAYOUTS: tl.tuple, TILE: Constants, PREFETCH: Constants, BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    x = activated + tl.program_id(1) * SHAPE.in_features
    _project(x, None, stacks, shared, biases, ids, products, FUSION, SHAPE, METHOD, LAYOUTS, TILE, PREFETCH)
    if arrive_is_last(counters + tl.program_id(0), tl.num_programs(1)):
        n = block_indices(tl.program_id(0), BLOCK_N)
        combine(products, weights, residual, out, 0, n, 1, SHAPE.out_features, SLOTS)


@triton.jit
def _project(
    x: Pointer, norm_weight: Pointer, stacks: tl.tuple, shared: tl.tuple, biases: tl.tuple, ids: Pointer,
    out: Pointer, FUSION: Constants, SHAPE: Constants, METHOD: tl.constexpr, LAYOUTS: tl.tuple,
    TILE: Constants, PREFETCH: Constants,
) -> None:  # fmt: skip
    """One tile of this program's slot of `out`."""
    N: tl.constexpr = SHAPE.out_features
    K: tl.constexpr = SHAPE.in_features
    pid_n, slot = tl.program_id(0), tl.program_id(1)
    expert = tl.load(ids + slot, cache_modifier=".cg")  # before a wait, L1 may hold an earlier layer's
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
    pdl_launch_dependents(TILE.use_pdl)
    n = block_indices(pid_n, TILE.block_n)
    prepared: tl.tuple = ()
    for j in tl.static_range(len(weights)):
        prepared += (prepare_weight(weights[j], (K, 1), biases[j], n, N, K, TILE),)
    norm_tiles = load_norm_weight(norm_weight, K, TILE)
    pdl_wait(TILE.use_pdl)
    ys = matmul(x, (K, 1), 0, 1, norm_tiles, FUSION, prepared, K, TILE)
    y = glu(ys[0], ys[1], FUSION.activation, FUSION.limit, FUSION.alpha) if len(ys) == 2 else ys[0]
    tl.store(out + n[None, :], y, mask=n[None, :] < N)
