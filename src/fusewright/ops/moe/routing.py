"""The router in one launch: its logits, the top-k, the weights, and the grouping of tokens by expert.

Programs split the logits of a tile of tokens, and the last of them to finish chooses the experts. Logits stay
float32, since 16 bits would often tie. A token has a slot for each chosen expert, and one more for a shared
expert. `slot · M + token` numbers such a pair.

A pair takes the next free place in its expert's list. That order varies from run to run, but no result
depends on it: the rows of a GEMM are independent, and each is stored by the number of its pair.
"""

import torch
import triton
import triton.language as tl

from fusewright.ops.common import projection
from fusewright.ops.common.projection import Tile, linear_tile, pdl_prologue
from fusewright.ops.common.selection import PAD_KEY, to_keys
from fusewright.ops.common.sums import arrive_is_last
from fusewright.ops.moe import reference
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

SIGMOID_EPS = tl.constexpr(reference.SIGMOID_EPS)
MAX_PROGRAMS = 128  # for one tile of tokens


def config(M: int, E: int, K: int, dtype: torch.dtype, target: Target) -> Tile:
    if projection.uses_gemv(M, K, dtype):  # within one warp, the top-k needs no barrier
        num_warps = next_power_of_2(cdiv(K * dtype.itemsize, 6144))
        block_k = min(num_warps * 32 * 16 // dtype.itemsize, next_power_of_2(K))
        tile = Tile(1, next_power_of_2(cdiv(E, MAX_PROGRAMS)), block_k, num_warps)
    else:
        k_bytes = 512 if target.has_large_smem else 256
        num_warps, block_n = clamp(next_power_of_2(E) // 32, 4, 16), 16 if M <= 256 else 32
        tile = Tile(8 if M <= 256 else 16, block_n, k_bytes // dtype.itemsize, num_warps, 4, split_k=4)
    if target == INTERPRETER:  # its cost is per program
        tile = tile._replace(block_m=32 if tile.block_m > 1 else 1, block_n=64)
    return tile._replace(use_pdl=target.supports_pdl)


@triton.jit(do_not_specialize=["M", "position_stride"])
def route_kernel(
    x: Pointer, norm_weight: Pointer, weight: Pointer, bias: Pointer, selection_bias: Pointer,
    expert_scales: Pointer, shared_gate: Pointer, positions: Pointer, logits: Pointer, counters: Pointer,
    weights: Pointer, members: Pointer, counts: Pointer, M: Scalar, position_stride: Scalar,
    FUSION: Constants, ROUTING: Constants, E: tl.constexpr, BLOCK_E: tl.constexpr, K: tl.constexpr,
    TILE: Constants,
) -> None:  # fmt: skip
    """Writes each pair's weight. Appends it to `members[expert]`, or with no `counts` stores its expert.

    `logits` is scratch space. A row whose position is negative is vacant, and joins no expert.
    """
    pdl_prologue(TILE)
    pid_m, pid_n, shared_logits = tl.program_id(0), tl.program_id(1), logits + M * E
    m, e = pid_m * TILE.block_m + tl.arange(0, TILE.block_m)[:, None], tl.arange(0, BLOCK_E)[None, :]
    biases = None if selection_bias is None else tl.load(selection_bias + e, mask=e < E)
    scales = 1.0 if expert_scales is None else tl.load(expert_scales + e, mask=e < E)
    if shared_gate is not None and pid_n * TILE.block_n >= E:
        linear_tile(
            x, norm_weight, shared_gate, None, None, shared_logits, pid_m, 0, M, 1, (K, 1), (K, 1), FUSION, K,
            TILE,
        )  # fmt: skip
    else:
        linear_tile(
            x, norm_weight, weight, bias, None, logits, pid_m, pid_n, M, E, (K, 1), (K, 1), FUSION, K, TILE
        )
    if not arrive_is_last(counters + pid_m, tl.num_programs(1)):
        return

    is_active = m < M
    values = tl.load(logits + m * E + e, mask=is_active & (e < E), other=0.0, cache_modifier=".cg")
    if shared_gate is not None:
        shared_weight = tl.sigmoid(tl.load(shared_logits + m, mask=is_active, cache_modifier=".cg"))
    if positions is not None:
        is_active &= tl.load(positions + m.to(tl.int64) * position_stride, mask=is_active) >= 0
    slots, scores = _choose(values, biases, e, E, ROUTING)
    is_chosen, pairs = slots < ROUTING.top_k, slots * M + m
    tl.store(
        weights + pairs, tl.where(is_active, scores * scales * ROUTING.scale, 0.0), mask=is_chosen & (m < M)
    )
    _join(members, counts, tl.broadcast_to(e, pairs.shape), pairs, is_chosen & is_active, M)
    if shared_gate is not None:
        shared_pairs = m + M * ROUTING.top_k
        tl.store(weights + shared_pairs, tl.where(is_active, shared_weight, 0.0), mask=m < M)
        _join(members, counts, tl.full(m.shape, E, tl.int32), shared_pairs, is_active, M)


@triton.jit
def _choose(logits: Block, biases: Block, e: Block, E: tl.constexpr, ROUTING: Constants) -> tl.tuple:
    """Each expert's slot, which is `top_k` unless it is chosen, and its score. NaN still chooses experts."""
    logits = tl.where(e < E, logits * ROUTING.logit_scale, float("-inf"))
    if ROUTING.scoring == "softmax":
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(logits)
    keys = tl.where(e < E, to_keys(logits if biases is None else scores + biases, True), PAD_KEY)
    slots = tl.full(keys.shape, ROUTING.top_k, tl.int32)
    for slot in tl.static_range(ROUTING.top_k):  # a warp reduces integers in one instruction
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        is_best = e == tl.min(tl.where(is_best, e, E), 1, keep_dims=True)
        keys, slots = tl.where(is_best, PAD_KEY, keys), tl.where(is_best, slot, slots)
    if ROUTING.normalize:
        EPS: tl.constexpr = SIGMOID_EPS if ROUTING.scoring == "sigmoid" else 0.0
        scores /= tl.sum(tl.where(slots < ROUTING.top_k, scores, 0.0), 1, keep_dims=True) + EPS
    return slots, scores


@triton.jit
def _join(members: Pointer, counts: Pointer, experts: Block, pairs: Block, mask: Block, M: Scalar) -> None:
    if counts is None:
        tl.store(members + pairs, experts, mask=mask)
    else:
        places = tl.atomic_add(counts + experts, 1, mask=mask, sem="relaxed")
        tl.store(members + experts.to(tl.int64) * M + places, pairs, mask=mask)
