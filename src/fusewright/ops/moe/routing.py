"""The router in one launch: its logits, the top-k, the weights, and the grouping of tokens by expert.

Programs split the logits of a tile of tokens, and the last of them to finish chooses the experts. Logits stay
float32, since 16 bits would often tie. A token has a slot for each chosen expert, and one more for a shared
expert. `slot · M + token` numbers such a pair.

A pair takes the next free place in its expert's list. That order varies from run to run, but no result
depends on it: the rows of a GEMM are independent, and each is stored by the number of its pair.

For one token the launch ends with the logits. The programs of `gemv` each find their own expert from them,
which is quicker than waiting for one program to find them all.
"""

import torch
import triton
import triton.language as tl

from fusewright.ops.common import projection
from fusewright.ops.common.projection import Tile, linear_tile, pdl_prologue
from fusewright.ops.common.selection import PAD_KEY, to_keys
from fusewright.ops.common.sums import arrive_is_last
from fusewright.ops.moe import reference
from fusewright.ops.quantized_linear.packed import stack
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

SIGMOID_EPS = tl.constexpr(reference.SIGMOID_EPS)


def gemv_tile(K: int, dtype: torch.dtype) -> Tile:
    """For the router, and for gate and up. From sweeps of whole layers on an H100."""
    num_warps = clamp(next_power_of_2(cdiv(K * dtype.itemsize, 1024)), 1, 8)
    block_k = min(num_warps * 32 * 16 // dtype.itemsize, next_power_of_2(K))  # 16 bytes per thread
    return Tile(1, 2 if K <= 9 * block_k else 1, block_k, num_warps)


def config(M: int, E: int, K: int, dtype: torch.dtype, target: Target) -> Tile:
    if projection.uses_gemv(M, K, dtype):
        tile = gemv_tile(K, dtype)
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
    expert_scales: Pointer, shared_gate: Pointer, logits: Pointer, positions: Pointer, counters: Pointer,
    weights: Pointer, members: Pointer, counts: Pointer, M: Scalar, position_stride: Scalar,
    FUSION: Constants, ROUTING: Constants, E: tl.constexpr, K: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Writes `logits[M, E]`, and then any shared expert's. In a batch each pair joins `members[expert]`.

    A row whose position is negative is vacant, and joins no expert.
    """
    pdl_prologue(TILE)
    pid_m, pid_n = tl.program_id(0), tl.program_id(1)
    if shared_gate is not None and pid_n * TILE.block_n >= E:
        linear_tile(
            x, norm_weight, shared_gate, None, None, logits + M * E, pid_m, 0, M, 1, (K, 1), (K, 1), FUSION,
            K, TILE,
        )  # fmt: skip
    else:
        linear_tile(
            x, norm_weight, weight, bias, None, logits, pid_m, pid_n, M, E, (K, 1), (K, 1), FUSION, K, TILE
        )
    if members is not None and arrive_is_last(counters + pid_m, tl.num_programs(1)):
        m = pid_m * TILE.block_m + tl.arange(0, TILE.block_m)[:, None]
        is_active = m < M
        if positions is not None:
            is_active &= tl.load(positions + m.to(tl.int64) * position_stride, mask=is_active) >= 0
        slots = store_weights(
            logits, selection_bias, expert_scales, weights, m, M, is_active, E, shared_gate is not None,
            ROUTING,
        )  # fmt: skip
        experts = tl.broadcast_to(tl.arange(0, slots.shape[1])[None, :], slots.shape)
        _join(members, counts, experts, slots * M + m, (slots < ROUTING.top_k) & is_active, M)
        if shared_gate is not None:
            _join(members, counts, tl.full(m.shape, E, tl.int32), m + M * ROUTING.top_k, is_active, M)


@triton.jit
def store_weights(
    logits: Pointer, selection_bias: Pointer, expert_scales: Pointer, weights: Pointer, m: Block, M: Scalar,
    is_active: Block, E: tl.constexpr, HAS_SHARED: tl.constexpr, ROUTING: Constants,
) -> Block:  # fmt: skip
    """Of the pairs of tokens `m[:, 1]`. Returns each expert's slot, which is `top_k` unless it is chosen."""
    e = tl.arange(0, triton.next_power_of_2(E))[None, :]
    values = tl.load(logits + m * E + e, mask=(m < M) & (e < E), other=0.0, cache_modifier=".cg")
    biases = None if selection_bias is None else tl.load(selection_bias + e, mask=e < E)
    scales = 1.0 if expert_scales is None else tl.load(expert_scales + e, mask=e < E)
    if HAS_SHARED:
        shared_weight = tl.sigmoid(tl.load(logits + M * E + m, mask=m < M, cache_modifier=".cg"))
    chosen, scores = _top_k(values, biases, e, E, ROUTING)
    slots = tl.full(values.shape, ROUTING.top_k, tl.int32)
    for slot in tl.static_range(ROUTING.top_k):
        slots = tl.where(e == chosen[slot], slot, slots)
    is_chosen = slots < ROUTING.top_k
    if ROUTING.normalize:
        EPS: tl.constexpr = SIGMOID_EPS if ROUTING.scoring == "sigmoid" else 0.0
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1, keep_dims=True) + EPS
    scores = tl.where(is_active, scores * scales * ROUTING.scale, 0.0)
    tl.store(weights + slots * M + m, scores, mask=is_chosen & (m < M))
    if HAS_SHARED:
        tl.store(weights + m + M * ROUTING.top_k, tl.where(is_active, shared_weight, 0.0), mask=m < M)
    return slots


@triton.jit
def find_experts(
    logits: Pointer, selection_bias: Pointer, slots: Block, E: tl.constexpr, CACHE: tl.constexpr,
    ROUTING: Constants,
) -> Block:  # fmt: skip
    """Of one token, the expert in each warp's slot. Every warp ranks them all, and so needs no barrier."""
    SHAPE: tl.constexpr = (slots.shape[0], max(triton.next_power_of_2(E), 32))
    lanes = tl.arange(0, 32 * SHAPE[0]) % 32
    ids: tl.tuple = ()
    values: tl.tuple = ()
    for i in tl.static_range(SHAPE[1] // 32):
        ids += (32 * i + lanes,)
        values += (tl.load(logits + ids[i], mask=ids[i] < E, other=0.0, cache_modifier=CACHE),)
    e = stack(ids).reshape(SHAPE)
    biases = None if selection_bias is None else tl.load(selection_bias + e, mask=e < E)
    chosen, _ = _top_k(stack(values).reshape(SHAPE), biases, e, E, ROUTING)
    experts = tl.full(slots.shape, E, tl.int32)
    for slot in tl.static_range(ROUTING.top_k):
        experts = tl.where(slots == slot, chosen[slot].reshape(slots.shape), experts)
    return experts


@triton.jit
def _top_k(logits: Block, biases: Block, e: Block, E: tl.constexpr, ROUTING: Constants) -> tl.tuple:
    """For each slot a column of experts, and all the scores. NaN still chooses experts."""
    logits = tl.where(e < E, logits * ROUTING.logit_scale, float("-inf"))
    if ROUTING.scoring == "softmax":
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(logits)
    keys = tl.where(e < E, to_keys(logits if biases is None else scores + biases, True), PAD_KEY)
    chosen: tl.tuple = ()
    for slot in tl.static_range(ROUTING.top_k):  # a warp reduces integers in one instruction
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        chosen += (tl.min(tl.where(is_best, e, E), 1, keep_dims=True),)
        keys = tl.where(e == chosen[slot], PAD_KEY, keys)
    return chosen, scores


@triton.jit
def _join(members: Pointer, counts: Pointer, experts: Block, pairs: Block, mask: Block, M: Scalar) -> None:
    places = tl.atomic_add(counts + experts, 1, mask=mask, sem="relaxed")
    tl.store(members + experts.to(tl.int64) * M + places, pairs, mask=mask)
