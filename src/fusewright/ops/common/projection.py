"""The matmul inside every projection kernel: `rms_norm(x) @ w.T + bias + residual`.

`x` is `[M, K]` and `w` is `[N, K]`. At small M the time goes into reading `w`, so each program reads its rows
of `w` exactly once. A kernel calls `pdl_prologue`, `prepare_weight` for each of its one or two weights,
`pdl_wait`, and then `matmul`. Accumulation is in float32, and the caller rounds once. There are three paths:

- GEMV, M = 1: the weights are loaded into registers before `pdl_wait`, and multiplied without tensor cores.
  Only this path can fuse the RMS norm, which it does by scaling the finished sums.
- Skinny GEMM, M ≤ 16: K is split across the warps, so that a narrow tile has no idle warps.
- Otherwise, an ordinary tiled GEMM.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    Strides,
    block_indices,
    dot,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import INTERPRETER, Target

MAX_GEMV_ROW_BYTES = 64 * 1024  # the longest weight row that the GEMV keeps in registers


class Tile(NamedTuple):
    """The tile shape and launch options of a projection kernel."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int = 1
    split_k: int = 1  # slices of `block_k` with separate accumulators, all within one program
    use_pdl: bool = False

    def options(self) -> dict[str, Any]:
        return {
            "TILE": self,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "launch_pdl": self.use_pdl,
        }

    def num_programs(self, M: int, *out_features: int) -> int:
        return cdiv(M, self.block_m) * sum(cdiv(N, self.block_n) for N in out_features)


class Fusion(NamedTuple):
    """The constants of the RMS norm before a projection, and of the activation after gate and up."""

    eps: float = 0.0
    norm_offset: float = 0.0  # added to the norm's weight
    activation: str = "silu"
    limit: float = 0.0  # see `glu`
    alpha: float = 1.0


NO_FUSION = Fusion()


def uses_gemv(M: int, K: int, dtype: torch.dtype) -> bool:
    """Whether these sizes take the GEMV path, the only one that can fuse the RMS norm."""
    return M == 1 and K * dtype.itemsize <= MAX_GEMV_ROW_BYTES


def config(
    M: int,
    N: int,
    K: int,
    dtype: torch.dtype,
    target: Target,
    *,
    num_weights: int = 1,
    has_residual: bool = False,
    use_pdl: bool = False,
) -> Tile:
    """The tile for a program that multiplies x by `num_weights` weights, each `[N, K]`."""
    itemsize = dtype.itemsize
    if uses_gemv(M, K, dtype):
        tile = _gemv_tile(K, itemsize, num_weights, has_residual)
    elif M <= 16:
        tile = _skinny_gemm_tile(M, N, K, itemsize, num_weights, target)
    elif itemsize == 4:
        tile = Tile(64, 64 // num_weights, 16, num_warps=4, num_stages=2)
    elif not target.has_large_smem:
        tile = Tile(
            128, 128 // num_weights, 64 if target.shared_memory > 2**15 else 32, num_warps=8, num_stages=2
        )
    elif cdiv(M, 128) * cdiv(N * num_weights, 256) >= 2 * target.num_sms:
        tile = Tile(128, 256 // num_weights, 64, num_warps=8, num_stages=4)
    else:
        tile = Tile(64, 64 if M <= 64 else 128 // num_weights, 64, num_warps=4, num_stages=4)
    if target.name == INTERPRETER.name:  # its cost is per program
        tile = tile._replace(block_n=64)
    return tile._replace(use_pdl=use_pdl)


def _gemv_tile(K: int, itemsize: int, num_weights: int, has_residual: bool) -> Tile:
    # Small CTAs won every sweep on an H100: they fill the gaps that the previous kernel leaves.
    row_bytes = K * itemsize
    num_warps = clamp(next_power_of_2(cdiv(row_bytes, 2048)), 1, 4 if row_bytes <= 18 * 1024 else 8)
    block_k = min(num_warps * 32 * 16 // itemsize, next_power_of_2(K))  # 16 bytes per thread
    k_tiles, short_pair = cdiv(K, block_k), num_weights > 1 and num_warps == 1
    block_n = 1 if k_tiles > 9 else 2 if k_tiles > 4 or has_residual or short_pair else 4
    return Tile(1, block_n, block_k, num_warps)


def _skinny_gemm_tile(M: int, N: int, K: int, itemsize: int, num_weights: int, target: Target) -> Tile:
    # The fewer tiles there are, the more bytes each must have in flight to saturate memory bandwidth.
    num_tiles = cdiv(N, 16) * num_weights
    if num_tiles >= 8 * target.num_sms:
        num_warps, k_bytes, num_stages = 1, 128, 4
    elif K <= 2048:
        num_warps, k_bytes, num_stages = 2, 256, 5
    elif num_tiles > target.num_sms:
        num_warps, k_bytes, num_stages = 4, 512, 5
    else:
        num_warps, k_bytes, num_stages = 4, 1024, 6
    max_stages = 1 + target.shared_memory * 3 // 4 // (16 * (1 + num_weights) * k_bytes)
    block_m, block_k = 8 if M <= 8 else 16, k_bytes // itemsize
    return Tile(block_m, 16, block_k, num_warps, min(num_stages, max_stages), split_k=num_warps)


@triton.jit
def pdl_prologue(TILE: Constants) -> None:
    """Let the next kernel start. A GEMM loads no weights early, so it waits for the previous kernel first.

    Otherwise several kernels would start at once, each crowded onto whichever SMs had room.
    """
    if TILE.block_m > 1:
        pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)


@triton.jit
def tile_position(M: Scalar, num_pid_n: Scalar, TILE: Constants) -> tl.tuple:
    """This program's `(pid_m, pid_n)`."""
    if TILE.block_m <= 16:
        return tl.program_id(0) // num_pid_n, tl.program_id(0) % num_pid_n
    else:
        return grouped_tile_position(tl.program_id(0), tl.cdiv(M, TILE.block_m), num_pid_n, 8)


@triton.jit
def grouped_tile_position(
    pid: Scalar, num_pid_m: Scalar, num_pid_n: Scalar, GROUP_M: tl.constexpr
) -> tl.tuple:
    """`(pid_m, pid_n)` in grouped order: GROUP_M rows of tiles advance together, to reuse weights in L2."""
    first_pid_m, pid_in_group = pid // (GROUP_M * num_pid_n) * GROUP_M, pid % (GROUP_M * num_pid_n)
    group_size_m = tl.minimum(num_pid_m - first_pid_m, GROUP_M).to(tl.int32)
    return first_pid_m + pid_in_group % group_size_m, pid_in_group // group_size_m


@triton.jit
def find_weight(pid_n: Scalar, out_features: tl.tuple, BLOCK_N: tl.constexpr) -> tl.tuple:
    """In a grid over several weights: which one has tile `pid_n`, and the tile's number within it."""
    index = 0
    for i in tl.static_range(len(out_features) - 1):
        num_tiles = tl.cdiv(out_features[i], BLOCK_N)
        is_past = (index == i) & (pid_n >= num_tiles)
        index, pid_n = index + is_past.to(tl.int32), pid_n - tl.where(is_past, num_tiles, 0)
    return index, pid_n


@triton.jit
def pick(values: tl.tuple, index: Scalar) -> Scalar:
    """`values[index]`. A branch for each would repeat the kernel's code."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(index == i, values[i], value)
    return value


@triton.jit
def linear_tile(
    x: Pointer, norm_weight: Pointer, w: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    pid_m: Scalar, pid_n: Scalar, M: Scalar, N: Scalar,
    x_strides: Strides, w_strides: Strides, FUSION: Constants, K: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Compute and store one tile of `out[M, N]`, which is contiguous and may alias `residual`."""
    m, n = block_indices(pid_m, TILE.block_m), block_indices(pid_n, TILE.block_n)
    offsets, mask = m[:, None] * N + n[None, :], (m < M)[:, None] & (n < N)[None, :]
    weight = prepare_weight(w, w_strides, bias, n, N, K, TILE)
    norm_tiles = load_norm_weight(norm_weight, K, TILE)
    pdl_wait(TILE.use_pdl)
    if residual is not None and norm_weight is None and TILE.block_m == 1:
        # Start the accumulator from the residual. Added last, it would be loaded last: a second stall.
        acc_init = tl.load(residual + tl.minimum(n, N - 1)[:, None]).to(tl.float32)
        _, _, bias_values = weight
        y = _gemv(x, x_strides[1], norm_tiles, FUSION, (weight,), acc_init, K, TILE)[0] + bias_values[None, :]
    else:
        residual_values = 0.0 if residual is None else tl.load(residual + offsets, mask=mask)
        y = matmul(x, x_strides, m, M, norm_tiles, FUSION, (weight,), K, TILE)[0] + residual_values
    tl.store(out + offsets, y, mask=mask)


@triton.jit
def prepare_weight(
    w: Pointer, strides: Strides, bias: Pointer, n: Block, N: Scalar, K: tl.constexpr, TILE: Constants
) -> tl.tuple:
    """Rows `n` of a weight, as `(rows, stride_k, bias)` for `matmul`.

    It may run before `pdl_wait`, since no PDL kernel writes weights. For a GEMV `rows` holds the loaded
    values. For a GEMM it holds pointers: prefetching those rows into L2 gained nothing on an H100.
    """
    n = tl.minimum(n, N - 1)  # rereading the last row is cheaper than masking every load
    rows = w + n * strides[0]
    if TILE.block_m == 1:
        rows = load_rows(rows[:, None], strides[1], K, TILE.block_k, "evict_first")
    bias_values = tl.zeros(n.shape, tl.float32) if bias is None else tl.load(bias + n)
    return rows, tl.cast(strides[1], tl.int64), bias_values


@triton.jit
def load_norm_weight(norm_weight: Pointer, K: tl.constexpr, TILE: Constants) -> tl.tuple:
    tl.static_assert(norm_weight is None or TILE.block_m == 1, "only the GEMV fuses the RMS norm")
    return () if norm_weight is None else load_rows(norm_weight, 1, K, TILE.block_k, "")


@triton.jit
def matmul(
    x: Pointer, strides: Strides, m: Block, M: Scalar, norm_tiles: tl.tuple, FUSION: Constants,
    weights: tl.tuple, K: tl.constexpr, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    """Rows `m` of x times each prepared weight, plus its bias: float32 `[block_m, block_n]` each."""
    if TILE.block_m == 1:
        accs = _gemv(x, strides[1], norm_tiles, FUSION, weights, 0.0, K, TILE)
    elif TILE.split_k > 1:
        accs = _split_k_gemm(x + m * strides[0], strides[1], m < M, weights, K, TILE)
    else:
        accs = _tiled_gemm(x + m * strides[0], strides[1], m < M, weights, K, TILE)
    results: tl.tuple = ()
    for j in tl.static_range(len(weights)):
        _, _, bias_values = weights[j]
        results += (accs[j] + bias_values[None, :],)
    return results


@triton.jit
def load_rows(
    rows: Pointer, stride_k: Scalar, K: tl.constexpr, BLOCK_K: tl.constexpr, EVICT: tl.constexpr
) -> tl.tuple:
    """Whole rows, as tiles BLOCK_K wide. One power-of-two block would waste up to half its registers."""
    tiles: tl.tuple = ()
    for i in tl.static_range((K + BLOCK_K - 1) // BLOCK_K):
        k = block_indices(i, BLOCK_K)[None, :]
        if (i + 1) * BLOCK_K <= K:
            tiles += (tl.load(rows + k * stride_k, eviction_policy=EVICT),)
        else:
            tiles += (tl.load(rows + k * stride_k, mask=k < K, other=0.0, eviction_policy=EVICT),)
    return tiles


@triton.jit
def _gemv(
    x: Pointer, stride_k: Scalar, norm_tiles: tl.tuple, FUSION: Constants, weights: tl.tuple,
    acc_init: Block, K: tl.constexpr, TILE: Constants,
) -> tl.tuple:  # fmt: skip
    loaded = load_rows(x, stride_k, K, TILE.block_k, "")
    x_tiles: tl.tuple = ()
    squares = tl.zeros((1, TILE.block_k), tl.float32)
    for i in tl.static_range(len(loaded)):
        x_tile = loaded[i].to(tl.float32)
        if len(norm_tiles) > 0:
            squares += x_tile * x_tile
            x_tile *= norm_scale(norm_tiles[i], FUSION.norm_offset)
        x_tiles += (x_tile,)
    rstd = tl.rsqrt(tl.sum(squares) / K + FUSION.eps) if len(norm_tiles) > 0 else 1.0

    results: tl.tuple = ()
    for j in tl.static_range(len(weights)):
        w_tiles, _, _ = weights[j]
        acc = tl.zeros((TILE.block_n, TILE.block_k), tl.float32)
        acc = tl.where(tl.arange(0, TILE.block_k)[None, :] == 0, acc_init, acc)
        for i in tl.static_range(len(x_tiles)):
            acc += w_tiles[i].to(tl.float32) * x_tiles[i]
        results += (tl.sum(acc, 1)[None, :] * rstd,)
    return results


@triton.jit
def _split_k_gemm(
    x: Pointer, stride_k: Scalar, mask_m: Block, weights: tl.tuple, K: tl.constexpr, TILE: Constants
) -> tl.tuple:
    SLICE_K: tl.constexpr = TILE.block_k // TILE.split_k
    offsets_k = tl.arange(0, TILE.split_k)[:, None, None] * SLICE_K + tl.arange(0, SLICE_K)[None, None, :]
    acc0 = tl.zeros((TILE.split_k, TILE.block_n, TILE.block_m), tl.float32)
    acc1 = acc0
    for start in range(0, K, TILE.block_k):
        k = (start + offsets_k).to(tl.int64)
        x_tile = tl.load(x[None, :, None] + k * stride_k, mask=mask_m[None, :, None] & (k < K), other=0.0)
        x_tile = tl.permute(x_tile, (0, 2, 1))
        acc0 = dot(_load_weight_tile(weights[0], k, K), x_tile, acc0)
        if len(weights) > 1:
            acc1 = dot(_load_weight_tile(weights[1], k, K), x_tile, acc1)
    return tl.trans(tl.sum(acc0, 0)), tl.trans(tl.sum(acc1, 0))


@triton.jit
def _tiled_gemm(
    x: Pointer, stride_k: Scalar, mask_m: Block, weights: tl.tuple, K: tl.constexpr, TILE: Constants
) -> tl.tuple:
    acc0 = tl.zeros((TILE.block_m, TILE.block_n), tl.float32)
    acc1 = acc0
    for start in range(0, K, TILE.block_k):
        k = (start + tl.arange(0, TILE.block_k)).to(tl.int64)[None, :]
        x_tile = tl.load(x[:, None] + k * stride_k, mask=mask_m[:, None] & (k < K), other=0.0)
        acc0 = dot(x_tile, tl.trans(_load_weight_tile(weights[0], k, K)), acc0)
        if len(weights) > 1:
            acc1 = dot(x_tile, tl.trans(_load_weight_tile(weights[1], k, K)), acc1)
    return acc0, acc1


@triton.jit
def _load_weight_tile(weight: tl.tuple, k: Block, K: tl.constexpr) -> Block:
    rows, stride_k, _ = weight
    return tl.load(rows[:, None] + k * stride_k, mask=k < K, other=0.0)
