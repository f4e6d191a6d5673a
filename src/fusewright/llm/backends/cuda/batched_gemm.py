"""The projections of a decode step of 17 to 256 rows, for dense and quantised weights.

A program computes `w @ x.T`, so that the weight is the operand that fills the tensor core's 64 rows, and a
batch of 32 wastes nothing. A quantised tile is dequantised on the chip, once for all its rows. It is the
second operand, since a first one would stay in registers, and Hopper's MMAs then run one at a time.

A narrow output has too few tiles for the GPU, so K is split across programs. Their float32 partial sums are
added, in a fixed order, by the RMS norm that follows anyway.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.weights import MLP, Linear
from fusewright.ops.common.activations import glu
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.ops.quantized_linear.format import DENSE, Layout
from fusewright.ops.quantized_linear.tiles import load_rows, load_weight, select_pointer
from fusewright.runtime.language import (
    Constants,
    Pointer,
    Scalar,
    block_indices,
    dot,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp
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
    """By a search on an H100, over the projections of Qwen2.5-1.5B. Other GPUs get a tile that fits."""
    (M, K), N = x.shape, sum(linear.weight.shape[0] for linear in linears)

    def num_tiles(block_m: int) -> int:
        return cdiv(M, block_m) * cdiv(N, 64)

    block_m, ctas_per_sm = min(M, 128), 1
    if x.itemsize == 4 or not target.has_large_smem:
        tile = Tile(min(M, 64), 32 if gated else 64, 128 // x.itemsize, num_warps=4, num_stages=2)
    elif any(isinstance(linear.weight, QuantizedWeight) for linear in linears):
        # A thread takes one block of each weight. One CTA multiplies while another dequantises.
        block_m, ctas_per_sm = max(block_m, 64), 2
        if can_split or num_tiles(block_m) > (3 if M <= 64 else 1) * target.num_sms:
            tile = Tile(block_m, 64, 64, num_warps=4, num_stages=4)
        else:
            tile = Tile(64, 32, 128, num_warps=4, num_stages=3 if gated else 4)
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
        to_fill = ctas_per_sm * target.num_sms // num_tiles(tile.block_m)
        tile = tile._replace(split_k=clamp(to_fill, 1, clamp(K // 256, 1, 8 * ctas_per_sm)))
    return tile._replace(use_pdl=target.supports_pdl)


def linears(x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor], target: Target) -> None:
    """Weights of one format, each with its own output."""
    _launch(x, layers, [layer.bias for layer in layers], outs, config(x, layers, target))


def gate_up(x: Tensor, mlp: MLP, out: Tensor, target: Target) -> None:
    layers = (mlp.gate, mlp.up)
    _launch(
        x, layers, (mlp.gate.bias, mlp.up.bias), (out,), config(x, layers, target, gated=True), mlp.activation
    )


def partial_sums(x: Tensor, linear: Linear, out: Tensor, tile: Tile) -> None:
    """Into `out[M, split_k, N]`, without the bias."""
    _launch(x, (linear,), (None,), (out,), tile)


def _launch(
    x: Tensor, layers: Sequence[Linear], biases: Sequence[Tensor | None], outs: Sequence[Tensor], tile: Tile,
    activation: str = "",
) -> None:  # fmt: skip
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
        ACTIVATION=activation,
        LAYOUT=layouts[0],
        UP_LAYOUT=layouts[-1],
        TILE=tile._replace(split_k=1),  # which the kernel reads from its grid
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=tile.use_pdl,
    )
    launch(x, tuple(weight.data for weight in weights), tuple(biases), tuple(outs))


@triton.jit(do_not_specialize=["M"])
def batched_gemm_kernel(
    x: Pointer, weights: tl.tuple, biases: tl.tuple, outs: tl.tuple, M: Scalar, out_features: tl.tuple,
    K: tl.constexpr, ACTIVATION: tl.constexpr, LAYOUT: Constants, UP_LAYOUT: Constants, TILE: Constants,
) -> None:  # fmt: skip
    """Each weight has its own output (QKV), or two weights (gate and up) share one."""
    GATED: tl.constexpr = len(weights) > len(outs)
    pdl_wait(TILE.use_pdl)
    pdl_launch_dependents(TILE.use_pdl)
    pid_n, split, split_k = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    w, bias, out, N, start = weights[0], biases[0], outs[0], out_features[0], 0
    for i in tl.static_range(
        1, len(outs)
    ):  # by pointers and not by branches, so that the loop is compiled once
        start += tl.cdiv(out_features[i - 1], TILE.block_n)
        is_past = tl.program_id(1) >= start
        if biases[0] is not None:
            bias = select_pointer(is_past, biases[i], bias)
        w, out = select_pointer(is_past, weights[i], w), select_pointer(is_past, outs[i], out)
        N, pid_n = tl.where(is_past, out_features[i], N), tl.where(is_past, tl.program_id(1) - start, pid_n)

    m, n = block_indices(tl.program_id(0), TILE.block_m), block_indices(pid_n, TILE.block_n)
    NUM_STEPS: tl.constexpr = (K + TILE.block_k - 1) // TILE.block_k
    X_FIRST: tl.constexpr = LAYOUT.bits + UP_LAYOUT.bits > 0
    acc = tl.zeros((TILE.block_m, TILE.block_n) if X_FIRST else (TILE.block_n, TILE.block_m), tl.float32)
    acc_up = acc
    first, last = split * NUM_STEPS // split_k, (split + 1) * NUM_STEPS // split_k
    for step in tl.range(first, last, num_stages=TILE.num_stages):
        x_tile = load_rows(x, tl.minimum(m, M - 1), step, K, TILE.block_k)
        w_tile = load_weight(w, pid_n, N, step, K, LAYOUT, x_tile.dtype, TILE)
        if GATED:
            up_tile = load_weight(weights[1], pid_n, N, step, K, UP_LAYOUT, x_tile.dtype, TILE)
        acc = dot(x_tile, w_tile.T, acc) if X_FIRST else dot(w_tile, x_tile.T, acc)
        if GATED:
            acc_up = dot(x_tile, up_tile.T, acc_up) if X_FIRST else dot(up_tile, x_tile.T, acc_up)
    if X_FIRST:
        acc, acc_up = acc.T, acc_up.T

    if biases[0] is not None:
        acc += tl.load(bias + n, mask=n < N)[:, None]
    if GATED:
        if biases[1] is not None:
            acc_up += tl.load(biases[1] + n, mask=n < N)[:, None]
        acc = glu(acc, acc_up, ACTIVATION)
    offsets = (m[None, :] * split_k + split) * N + n[:, None]
    tl.store(out + offsets, acc, mask=(m < M)[None, :] & (n < N)[:, None])
