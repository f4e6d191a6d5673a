"""Device functions that load and dequantise packed weights, and the kernel that dequantises whole rows.

A thread reads one block of 32 weights with a few vector loads, and decodes it in registers. So a tensor here
has one element per thread, and a block's words are a tuple of such tensors. With loads of any other shape,
the assignment of elements to threads would depend on the Triton version.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.quantized_linear.format import BLOCK_SIZE, Format, Layout
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of


@triton.jit
def unbind4(x: Block) -> tl.tuple:
    """The four columns of `x[threads, 4]`."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def load_block(data: Pointer, rows: Block, block: Block, LAYOUT: Constants) -> tl.tuple:
    """A block's words: its codes, any high bits, and then two that hold its scales and offsets."""
    row = data.to(tl.pointer_type(tl.uint32)) + rows * LAYOUT.words
    words: tl.tuple = ()
    for i in tl.static_range(2 if LAYOUT.bits == 8 else 1):
        codes = row + (block * (8 if LAYOUT.bits == 8 else 4) + 4 * i)
        words += unbind4(tl.load(codes[:, None] + tl.arange(0, 4)[None, :], eviction_policy="evict_first"))
    for i in tl.static_range(LAYOUT.bits % 4):
        words += (tl.load(row + (LAYOUT.high + i + block * (LAYOUT.bits % 4))),)
    if LAYOUT.offsets and not LAYOUT.nested:
        scales = tl.load(row + (LAYOUT.scales + block * 32 // LAYOUT.group))
        return words + (
            scales,
            tl.load(row + (LAYOUT.scales + 1 + 2 * block)) if LAYOUT.group == 16 else scales,
        )
    else:  # two bytes per block
        scales = tl.load((row + LAYOUT.scales).to(tl.pointer_type(tl.uint16)) + block).to(tl.uint32)
        return words + (scales, tl.load(row + (LAYOUT.supers + block // 8)) if LAYOUT.nested else scales)


@triton.jit
def low_half(word: Block) -> Block:
    """The float16 in the low 16 bits, as float32."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _low_int8(word: Block) -> Block:
    return word.to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def scale_and_offset(words: tl.tuple, GROUP: tl.constexpr, LAYOUT: Constants) -> tl.tuple:
    """Such that `weight = scale · code + offset` exactly. With groups of 16, GROUP picks one of the two."""
    scale_words = words[len(words) - 2], words[len(words) - 1]
    if LAYOUT.nested:
        int8_scales, super_scales = scale_words
        scale = low_half(super_scales) * _low_int8(int8_scales >> (8 * GROUP))
        offset = low_half(super_scales >> 16) * _low_int8(int8_scales >> 8)
    else:
        scale, offset = low_half(scale_words[GROUP]), low_half(scale_words[GROUP] >> 16)
    return scale, offset if LAYOUT.offsets else scale * -LAYOUT.zero


@triton.jit
def quad_codes(words: tl.tuple, QUAD: tl.constexpr, LAYOUT: Constants) -> Block:
    """The codes of four consecutive weights, one per byte."""
    if LAYOUT.bits == 8:
        return words[QUAD]
    else:
        codes = (words[QUAD % 4] >> (QUAD // 4 * 4)) & 0x0F0F0F0F
        if LAYOUT.bits == 5:
            codes |= ((words[4] >> QUAD) << 4) & 0x10101010
        if LAYOUT.bits == 6:
            codes |= ((words[4 + QUAD // 4] >> (QUAD % 4 * 2)) << 4) & 0x30303030
        return codes


@triton.jit
def _code_to_float(quad: Block, BYTE: tl.constexpr) -> Block:
    """ORs the code into the mantissa of a magic number, which is several times faster than a conversion."""
    SHIFT: tl.constexpr = BYTE % 2 * 8
    bits = (quad >> (BYTE // 2 * 16)) & (255 << SHIFT) | ((150 - SHIFT) << 23)
    return bits.to(tl.float32, bitcast=True) - 2.0 ** (23 - SHIFT)


@triton.jit
def dequantize8(words: tl.tuple, QUARTER: tl.constexpr, LAYOUT: Constants) -> Block:
    """A quarter of a block, exactly, as float32 `[threads, 8]`."""
    scale, offset = scale_and_offset(words, QUARTER // 2 if LAYOUT.group == 16 else 0, LAYOUT)
    w: tl.tuple = ()
    for e in tl.static_range(8):
        w += (scale * _code_to_float(quad_codes(words, 2 * QUARTER + e // 4, LAYOUT), e % 4) + offset,)
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    return tl.join(even, odd).reshape(scale.shape[0], 8)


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
