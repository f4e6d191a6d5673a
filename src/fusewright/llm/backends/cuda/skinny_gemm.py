"""A decode step's projections for 2 to 16 rows in 16 bits: `rms_norm(x) @ w.T + bias + residual`, or a GLU.

It is the GEMV of `ops/common/projection.py` on tensor cores. A program takes a few rows of a weight, and
splits K across its warps. A matmul is invariant under a permutation of K, so K is ordered to match the MMA
fragment layout, and both operands go from memory to the MMA without leaving their thread. K is covered in
stages, of which the first is loaded before the PDL wait.

`rstd` scales the finished float32 sums, and the norm's weight scales x, which is then rounded. In float16 it
scales the projection's weights instead: that takes longer, but x is not yet normalised and could overflow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import Linear, RMSNorm
from fusewright.ops.common.activations import glu
from fusewright.ops.common.mma import schedule_barrier, sum_warps
from fusewright.ops.common.projection import Fusion, find_weight, pick
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    dot,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

WARP_K = tl.constexpr(32)  # a warp's slice of a tile: four threads share a row, with 16 bytes each
_ONCE = tl.constexpr("evict_first")


class Tile(NamedTuple):
    block_m: int  # 8 or 16
    rows: int  # of each weight
    block_n: int  # `rows`, padded. The padding takes no registers.
    num_warps: int
    stage_k: int  # how much of K is in registers at a time
    use_pdl: bool


def supports(M: int, dtype: torch.dtype, target: Target) -> bool:
    """The layout is that of NVIDIA's MMA."""
    return 1 < M <= 16 and dtype.itemsize == 2 and (target.is_nvidia or target == INTERPRETER)


def config(M: int, N: int, K: int, is_glu: bool, has_norm: bool, target: Target) -> Tile:
    """From sweeps of whole layers on an H100. Where there are several waves, two CTAs must fit an SM."""
    block_m = 8 if M <= 8 else 16
    if target == INTERPRETER:  # its cost is per program
        return Tile(block_m, 60, 64, 2, 128, False)
    if is_glu or N > 32 * target.num_sms:
        rows, num_warps = 8 if is_glu else 16, 8
    else:  # one CTA for each SM, which then reads x once
        rows, num_warps = max(cdiv(N, target.num_sms), 8), 8 if K < 4096 or has_norm else 16
    registers_per_tile = 4 * (cdiv(rows, 8) * (1 + is_glu) + block_m // 8 + has_norm)
    num_tiles = cdiv(K, block_k := num_warps * WARP_K.value)
    max_registers = 96 if has_norm else 128 if num_warps == 8 else 72  # of a thread, for one stage's operands
    num_stages = cdiv(num_tiles, max_registers // registers_per_tile)
    stage_k = cdiv(num_tiles, num_stages) * block_k
    return Tile(block_m, rows, next_power_of_2(rows), num_warps, stage_k, target.supports_pdl)


def project(
    x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
    residual: Tensor | None, fusion: Fusion, target: Target,
) -> None:  # fmt: skip
    """One output for each of `linears`, or one for a gate and an up projection."""
    (M, K), out_features = x.shape, tuple(out.shape[1] for out in outs)
    tile = config(M, sum(out_features), K, len(outs) < len(linears), norm is not None, target)
    launch = Launch(
        skinny_gemm_kernel,
        (sum(cdiv(N, tile.rows) for N in out_features),),
        x.device,
        M=M,
        out_features=out_features,
        FUSION=fusion,
        K=K,
        TILE=tile,
        num_warps=tile.num_warps,
        launch_pdl=tile.use_pdl,
    )
    weights, biases = zip(*((linear.weight, linear.bias) for linear in linears), strict=True)
    launch(x, norm and norm.weight, weights, biases, residual, tuple(outs))


@triton.jit(do_not_specialize=["M"])
def skinny_gemm_kernel(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, residual: Pointer, outs: tl.tuple,
    M: Scalar, out_features: tl.tuple, FUSION: Constants, K: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """All tensors are contiguous. Every weight has a bias, or none has. The output may alias `residual`."""
    pdl_launch_dependents(TILE.use_pdl)
    IS_GLU: tl.constexpr = len(outs) < len(weights)
    index, pid = find_weight(tl.program_id(0), out_features, TILE.rows)
    weight, N = pick(weights, index), pick(out_features, index)

    first_row, column = pid * TILE.rows, tl.arange(0, TILE.block_n)[None, :]
    m, n = tl.broadcast(tl.arange(0, TILE.block_m)[:, None], first_row + column)
    mask = (m < M) & (n < N) & (column < TILE.rows)
    bias, up_bias = 0.0, 0.0
    if biases[0] is not None:
        bias = tl.load(pick(biases, index) + n, mask=mask)
        if IS_GLU:
            up_bias = tl.load(biases[1] + n, mask=mask)
    acc = tl.zeros((TILE.num_warps, TILE.block_m, TILE.block_n), tl.float32)
    acc_up, gram = acc, tl.zeros((TILE.num_warps, TILE.block_m, TILE.block_m), tl.float32)

    for start in tl.static_range(0, K, TILE.stage_k):  # unrolled: a loop would repack each tile it carries
        scales = () if norm_weight is None else _load_stage(norm_weight, 0, 1, start, 8, 8, K, TILE, "")
        w_tiles = _load_stage(weight, first_row, N, start, TILE.rows, TILE.block_n, K, TILE, _ONCE)
        if IS_GLU:
            up_tiles = _load_stage(weights[1], first_row, N, start, TILE.rows, TILE.block_n, K, TILE, _ONCE)
        if start == 0:
            schedule_barrier(M)
            pdl_wait(TILE.use_pdl)
            before = 0.0 if residual is None else tl.load(residual + m * N + n, mask=mask)
        x_tiles = _load_stage(x, 0, M, start, TILE.block_m, TILE.block_m, K, TILE, "")
        schedule_barrier(M)
        if norm_weight is not None:
            gram = _mma(x_tiles, x_tiles, gram, TILE)
            if x.dtype.element_ty == tl.bfloat16:
                x_tiles = _scale(x_tiles, scales, FUSION.norm_offset)
            else:
                w_tiles = _scale(w_tiles, scales, FUSION.norm_offset)
                if IS_GLU:
                    up_tiles = _scale(up_tiles, scales, FUSION.norm_offset)
        acc = _mma(x_tiles, w_tiles, acc, TILE)
        if IS_GLU:
            acc_up = _mma(x_tiles, up_tiles, acc_up, TILE)
        if start + TILE.stage_k < K:
            schedule_barrier(M)

    rstd = 1.0
    if norm_weight is not None:  # the diagonal of x @ x.T holds the sums of squares
        row = tl.arange(0, TILE.block_m)
        squares = tl.sum(tl.where(row[None, :, None] == row[None, None, :], gram, 0.0), 2, keep_dims=True)
        rstd = tl.rsqrt(sum_warps(tl.broadcast_to(squares, acc.shape)) / K + FUSION.eps)
    y = sum_warps(acc) * rstd + bias
    if IS_GLU:
        y = glu(y, sum_warps(acc_up) * rstd + up_bias, FUSION.activation)
    tl.store(pick(outs, index) + m * N + n, y + before, mask=mask)


@triton.jit
def _scale(tiles: tl.tuple, scales: tl.tuple, OFFSET: tl.constexpr) -> tl.tuple:
    """`tile · (scale + OFFSET)` in 16 bits, rounded once."""
    tl.static_assert(OFFSET == 0 or OFFSET == 1)
    scaled: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        tile, scale = tiles[i], scales[i][None, :, :]
        scale = scale.broadcast_to(tile.shape[0] // scale.shape[1], scale.shape[1], 8).reshape(tile.shape)
        scaled += (tile * scale if OFFSET == 0 else tl.fma(tile, scale, tile),)
    return scaled


@triton.jit
def _load_stage(
    matrix: Pointer, first_row: Scalar, num_rows: Scalar, START: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, K: tl.constexpr, TILE: Constants, EVICT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One stage of ROWS rows, as tiles `[BLOCK / 8 × threads, 8]`: a thread has 8 values of every 8th row."""
    BLOCK_K: tl.constexpr = TILE.num_warps * WARP_K
    slot = tl.arange(0, BLOCK * 4 * TILE.num_warps)[:, None]
    row = slot // (32 * TILE.num_warps) * 8 + slot % 32 // 4
    k = slot // 32 % TILE.num_warps * WARP_K + slot % 4 * 8 + tl.arange(0, 8)[None, :]
    # Rereading the last row is cheaper than masking.
    pointers = matrix + tl.minimum(first_row + row, num_rows - 1).to(tl.int64) * K + k
    tiles: tl.tuple = ()
    for start in tl.static_range(START, min(START + TILE.stage_k, K), BLOCK_K):
        if start + BLOCK_K <= K and ROWS == BLOCK:
            tiles += (tl.load(pointers + start, eviction_policy=EVICT),)
        else:
            mask = (row < ROWS) & (k < K - start)
            tiles += (tl.load(pointers + start, mask=mask, other=0.0, eviction_policy=EVICT),)
    return tiles


@triton.jit
def _mma(a_tiles: tl.tuple, b_tiles: tl.tuple, acc: Block, TILE: Constants) -> Block:
    """`acc + a @ b.T`, each warp over its own slices."""
    for i in tl.static_range(len(a_tiles)):
        acc = dot(_to_mma_layout(a_tiles[i], TILE), _to_mma_layout(b_tiles[i], TILE).permute(0, 2, 1), acc)
    return acc


@triton.jit
def _to_mma_layout(tile: Block, TILE: Constants) -> Block:
    """To `[num_warps, rows, 32]`, with K permuted so that no data moves."""
    GROUPS: tl.constexpr = tile.shape[0] // (32 * TILE.num_warps)
    return (
        tile.reshape(GROUPS, TILE.num_warps, 8, 4, 4, 2)
        .permute(1, 0, 2, 4, 3, 5)
        .reshape(TILE.num_warps, 8 * GROUPS, WARP_K)
    )
