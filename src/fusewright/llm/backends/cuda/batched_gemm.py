"""The projections of a decode step of 17 to 256 rows, for dense and quantised weights.

A program computes `w @ x.T`, so that the weight is the operand that fills the tensor core's 64 rows, and a
batch of 32 wastes nothing. A quantised tile is dequantised on the chip, once for all its rows. A narrow
output has too few tiles for the GPU, so K is split across programs. Their float32 partial sums are added, in
a fixed order, by the RMS norm that follows anyway.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import Linear, RMSNorm
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.ops.quantized_linear.dequant import dequantize8, load_block
from fusewright.ops.quantized_linear.format import DENSE, Layout
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    block_indices,
    dot,
    pdl_launch_dependents,
    pdl_wait,
    silu,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.target import Target


class Tile(NamedTuple):
    block_m: int  # rows of x
    block_n: int  # rows of each weight
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1
    use_pdl: bool = False


def config(
    x: Tensor, linears: Sequence[Linear], target: Target, *, gated: bool = False, can_split: bool = False
) -> Tile:
    """By a search on an H100, over the dense projections of Qwen2.5-1.5B. Other GPUs get a tile that fits."""
    (M, K), N = x.shape, sum(linear.weight.shape[0] for linear in linears)

    def num_tiles(block_m: int) -> int:
        return cdiv(M, block_m) * cdiv(N, 64)

    block_m = min(M, 128)
    if x.itemsize == 4 or not target.has_large_smem:
        tile = Tile(min(M, 64), 32 if gated else 64, 128 // x.itemsize, num_warps=4, num_stages=2)
    elif gated:  # two CTAs share an SM
        tile = Tile(block_m, 64, 64, num_warps=8 if M >= 128 else 4, num_stages={32: 5, 64: 4}.get(M, 3))
    elif M > 128 and num_tiles(block_m) > 16 * target.num_sms:
        tile = Tile(block_m, 256, 64, num_warps=8, num_stages=4)
    elif num_tiles(block_m) > target.num_sms:
        tile = Tile(block_m, 64, 64 if M >= 128 else 128, num_warps=4, num_stages=4)
    else:  # one wave of CTAs, each with a deep pipeline. A short K fills the GPU better with small tiles.
        if not can_split or K < 4096:
            block_m = next(size for size in (32, 64, 128) if num_tiles(size) <= target.num_sms)
        tile = Tile(block_m, 64, 128, num_warps=4, num_stages=4 if block_m == 128 else 6)
    if can_split:
        tile = tile._replace(
            split_k=clamp(target.num_sms // num_tiles(tile.block_m), 1, clamp(K // 256, 1, 8))
        )
    return tile._replace(use_pdl=target.supports_pdl)


def linears(x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor], target: Target) -> None:
    """One or three weights of one format, each with its own output."""
    _launch(x, layers, [layer.bias for layer in layers], outs, config(x, layers, target))


def gate_up(x: Tensor, gate: Linear, up: Linear, out: Tensor, target: Target) -> None:
    _launch(x, (gate, up), (gate.bias, up.bias), (out,), config(x, (gate, up), target, gated=True))


def partial_sums(x: Tensor, linear: Linear, out: Tensor, tile: Tile) -> None:
    """Into `out[M, split_k, N]`, without the bias."""
    _launch(x, (linear,), (None,), (out,), tile)


def _launch(
    x: Tensor, layers: Sequence[Linear], biases: Sequence[Tensor | None], outs: Sequence[Tensor], tile: Tile
) -> None:
    (M, K), sizes = x.shape, [out.shape[-1] for out in outs]
    weights = [layer.weight for layer in layers]
    layouts = [Layout.of(w.format, K) if isinstance(w, QuantizedWeight) else DENSE for w in weights]
    launch = Launch(
        batched_gemm_kernel,
        (cdiv(M, tile.block_m), sum(cdiv(N, tile.block_n) for N in sizes), tile.split_k),
        x.device,
        M=M,
        out_features=tuple(sizes),
        K=K,
        LAYOUT=layouts[0],
        UP_LAYOUT=layouts[-1],
        TILE=tile._replace(split_k=1),  # which the kernel reads from its grid
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=tile.use_pdl,
    )
    groups = ([weight.data for weight in weights], biases, outs)
    launch(x, *[tensor for group in groups for tensor in (*group, None, None)[:3]])


@triton.jit(do_not_specialize=["M"])
def batched_gemm_kernel(
    x: Pointer, w0: Pointer, w1: Pointer, w2: Pointer, b0: Pointer, b1: Pointer, b2: Pointer,
    out0: Pointer, out1: Pointer, out2: Pointer, M: Scalar, out_features: tl.tuple, K: tl.constexpr,
    LAYOUT: Constants, UP_LAYOUT: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """One weight and one output; three of each (QKV); or two weights (gate and up) and one output."""
    GATED: tl.constexpr = w1 is not None and out1 is None
    pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)
    pid_n, split, split_k = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    w, bias, out, N = w0, b0, out0, out_features[0]
    if out1 is not None:  # by pointers and not by branches, so that the loop is compiled once
        start1 = tl.cdiv(out_features[0], TILE.block_n)
        start2 = start1 + tl.cdiv(out_features[1], TILE.block_n)
        which = (pid_n >= start1).to(tl.int32) + (pid_n >= start2)
        if b0 is not None:
            bias = _select_pointer(which, b0, b1, b2)
        w, out = _select_pointer(which, w0, w1, w2), _select_pointer(which, out0, out1, out2)
        N = tl.where(which == 0, N, tl.where(which == 1, out_features[1], out_features[2]))
        pid_n -= tl.where(which == 0, 0, tl.where(which == 1, start1, start2))

    m, n = block_indices(tl.program_id(0), TILE.block_m), block_indices(pid_n, TILE.block_n)
    NUM_STEPS: tl.constexpr = (K + TILE.block_k - 1) // TILE.block_k
    acc = tl.zeros((TILE.block_n, TILE.block_m), tl.float32)
    acc_up = acc
    first, last = split * NUM_STEPS // split_k, (split + 1) * NUM_STEPS // split_k
    for step in tl.range(first, last, num_stages=TILE.num_stages):
        x_tile = tl.trans(_load_dense(x, tl.program_id(0), M, step, K, TILE.block_m, TILE.block_k))
        acc = dot(_load_weight(w, pid_n, N, step, K, LAYOUT, TILE).to(x_tile.dtype), x_tile, acc)
        if GATED:
            acc_up = dot(
                _load_weight(w1, pid_n, N, step, K, UP_LAYOUT, TILE).to(x_tile.dtype), x_tile, acc_up
            )

    if b0 is not None:
        acc += tl.load(bias + n, mask=n < N)[:, None]
    if GATED:
        acc = silu(acc) * (acc_up if b1 is None else acc_up + tl.load(b1 + n, mask=n < N)[:, None])
    offsets = (m[None, :] * split_k + split) * N + n[:, None]
    tl.store(out + offsets, acc, mask=(m < M)[None, :] & (n < N)[:, None])


@triton.jit
def _select_pointer(which: Scalar, a: Pointer, b: Pointer, c: Pointer) -> Pointer:
    """As integers, because AMD's back end cannot merge pointers. All three must be 16-byte aligned."""
    address = tl.where(which == 0, a.to(tl.int64), tl.where(which == 1, b.to(tl.int64), c.to(tl.int64)))
    return tl.multiple_of(address.to(a.dtype), 16)


@triton.jit
def _load_dense(
    matrix: Pointer, block: Scalar, rows: Scalar, step: Scalar, K: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Block:  # fmt: skip
    """Rereading the last row is cheaper than masking every load."""
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    pointers = matrix + tl.minimum(block_indices(block, BLOCK), rows - 1)[:, None] * K + k
    return tl.load(pointers) if K // BLOCK_K * BLOCK_K == K else tl.load(pointers, mask=k < K, other=0.0)


@triton.jit
def _load_weight(
    w: Pointer, block: Scalar, N: Scalar, step: Scalar, K: tl.constexpr, LAYOUT: Constants, TILE: Constants
) -> Block:
    """`[block_n, block_k]`. Past K a quantised tile repeats finite values, which meet the zeros of x."""
    if LAYOUT.bits == 0:
        return _load_dense(w, block, N, step, K, TILE.block_n, TILE.block_k)
    else:
        PER_ROW: tl.constexpr = TILE.block_k // 32
        thread = tl.arange(0, TILE.block_n * PER_ROW)
        rows = tl.minimum(block.to(tl.int64) * TILE.block_n + thread // PER_ROW, N - 1)
        words = load_block(w, rows, tl.minimum(thread % PER_ROW + step * PER_ROW, (K - 1) // 32), LAYOUT)
        even = tl.join(dequantize8(words, 0, LAYOUT), dequantize8(words, 2, LAYOUT))
        odd = tl.join(dequantize8(words, 1, LAYOUT), dequantize8(words, 3, LAYOUT))
        return tl.join(even, odd).permute(0, 2, 3, 1).reshape(TILE.block_n, TILE.block_k)


def reduce_add_norm(
    partials: Tensor, bias: Tensor | None, residual: Tensor, norm: RMSNorm, out: Tensor, use_pdl: bool
) -> None:
    """`residual += partials.sum(1) + bias`, and then `out = rms_norm(residual)`."""
    M, split_k, N = partials.shape
    block = next_power_of_2(N)
    launch = Launch(
        reduce_add_norm_kernel,
        (M,),
        out.device,
        eps=norm.eps,
        N=N,
        SPLIT_K=split_k,
        BLOCK=block,
        USE_PDL=use_pdl,
        num_warps=clamp(block // 256, 1, 16),
        launch_pdl=use_pdl,
    )
    launch(partials, bias, residual, norm.weight, out)


@triton.jit
def reduce_add_norm_kernel(
    partials: Pointer, bias: Pointer, residual: Pointer, weight: Pointer, out: Pointer, eps: Scalar,
    N: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    w = tl.load(weight + n, mask=n < N)
    x = (
        tl.zeros((BLOCK,), tl.float32)
        if bias is None
        else tl.load(bias + n, mask=n < N, other=0.0).to(tl.float32)
    )
    pdl_wait(USE_PDL)
    pdl_launch_dependents(USE_PDL)
    for split in tl.static_range(SPLIT_K):
        x += tl.load(partials + (row * SPLIT_K + split) * N + n, mask=n < N, other=0.0)
    x = (
        (x + tl.load(residual + row * N + n, mask=n < N, other=0.0))
        .to(residual.dtype.element_ty)
        .to(tl.float32)
    )
    rstd = tl.rsqrt(tl.sum(x * x) / N + eps)  # its barrier also orders the store below after every load
    tl.store(residual + row * N + n, x, mask=n < N)
    tl.store(out + row * N + n, x * rstd * w, mask=n < N)
