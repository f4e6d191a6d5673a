"""The kernel that dequantises whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.quantized_linear.blocks import dequantize8, load_block
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Format, Layout
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of


@triton.jit(do_not_specialize=["N"])
def dequantize_kernel(
    data: Pointer, ids: Pointer, out: Pointer, N: Scalar, K: tl.constexpr, LAYOUT: Constants,
    BLOCK_N: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out[N, K]`, gathering rows by `ids` if given. A program takes LANES blocks of BLOCK_N rows."""
    NUM_BLOCKS: tl.constexpr = (K + 31) // 32
    NUM_PID_K: tl.constexpr = (NUM_BLOCKS + LANES - 1) // LANES
    thread = tl.arange(0, BLOCK_N * LANES)
    n = (tl.program_id(0) // NUM_PID_K).to(tl.int64) * BLOCK_N + thread // LANES
    block = tl.program_id(0) % NUM_PID_K * LANES + thread % LANES
    rows = tl.minimum(n, N - 1)
    if ids is not None:
        rows = tl.load(ids + rows).to(tl.int64)
    words = load_block(data, rows, tl.minimum(block, NUM_BLOCKS - 1), LAYOUT)
    for i in tl.static_range(4):
        k = (32 * block + 8 * i)[:, None] + tl.arange(0, 8)[None, :]
        tl.store(out + n[:, None] * K + k, dequantize8(words, i, LAYOUT), mask=(n < N)[:, None] & (k < K))


def launcher(N: int, K: int, format: Format, device: torch.device) -> Launch:
    num_blocks, num_threads = cdiv(K, BLOCK_SIZE), 4096 if target_of(device).name == INTERPRETER.name else 128
    lanes = clamp(next_power_of_2(num_blocks), 1, 16)
    block_n, layout = num_threads // lanes, Layout.of(format, K)
    grid = (cdiv(N, block_n) * cdiv(num_blocks, lanes),)
    return Launch(dequantize_kernel, grid, device, N=N, K=K, LAYOUT=layout, BLOCK_N=block_n, LANES=lanes)


def plan(like: Tensor, data: Tensor, ids: Tensor | None, in_features: int, *format: Any) -> Function:
    num_rows = len(data if ids is None else ids)
    launch = launcher(num_rows, in_features, Format(*format), like.device)
    new_out = allocator((num_rows, in_features), like.dtype, like.device)

    def run(like: Tensor, data: Tensor, ids: Tensor | None, *options: Any) -> Tensor:
        launch(data.contiguous(), None if ids is None else ids.contiguous(), out := new_out())
        return out

    return run
