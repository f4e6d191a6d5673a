"""Reading packed weights in a kernel, and the kernel that writes them out whole.

A thread reads one block of 32 weights with a few wide loads, and takes it apart in registers. So a tensor
here has an element for each thread, and a block's words are a tuple of such tensors. Loads of any other
shape would leave it to Triton's version which thread gets what.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.quantized_linear.format import BLOCK, Format, Layout
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import INTERPRETER, target_of


@triton.jit
def columns_of(x: Block) -> tl.tuple:
    """Of `[threads, 4]`."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def fetch_block(data: Pointer, rows: Block, block: Block, L: Constants) -> tl.tuple:
    """The words of its codes and high bits, and then two that hold its scales and offsets."""
    row = data.to(tl.pointer_type(tl.uint32)) + rows * L.words
    words: tl.tuple = ()
    for i in tl.static_range(2 if L.bits == 8 else 1):
        first = row + (block * (8 if L.bits == 8 else 4) + 4 * i)
        words += columns_of(tl.load(first[:, None] + tl.arange(0, 4)[None, :], eviction_policy="evict_first"))
    for i in tl.static_range(L.bits % 4):
        words += (tl.load(row + (L.high + i + block * (L.bits % 4))),)
    if L.offsets and not L.nested:
        entry = tl.load(row + (L.scales + block * 32 // L.group))
        return words + (entry, tl.load(row + (L.scales + 1 + 2 * block)) if L.group == 16 else entry)
    else:  # two bytes a block
        entry = tl.load((row + L.scales).to(tl.pointer_type(tl.uint16)) + block).to(tl.uint32)
        return words + (entry, tl.load(row + (L.supers + block // 8)) if L.nested else entry)


@triton.jit
def low_half(word: Block) -> Block:
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _byte(word: Block) -> Block:
    return word.to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def scale_and_offset(words: tl.tuple, PART: tl.constexpr, L: Constants) -> tl.tuple:
    """Of a block, or with groups of 16, of one PART of two. `weight = scale · code + offset`, exactly."""
    entries = words[len(words) - 2], words[len(words) - 1]
    if L.nested:
        scale = low_half(entries[1]) * _byte(entries[0] >> (8 * PART))
        offset = low_half(entries[1] >> 16) * _byte(entries[0] >> 8)
    else:
        scale, offset = low_half(entries[PART]), low_half(entries[PART] >> 16)
    return scale, offset if L.offsets else scale * -L.zero


@triton.jit
def quad_of(words: tl.tuple, QUAD: tl.constexpr, L: Constants) -> Block:
    """The codes of four weights, a byte each."""
    if L.bits == 8:
        return words[QUAD]
    else:
        codes = (words[QUAD % 4] >> (QUAD // 4 * 4)) & 0x0F0F0F0F
        if L.bits == 5:
            codes |= ((words[4] >> QUAD) << 4) & 0x10101010
        if L.bits == 6:
            codes |= ((words[4 + QUAD // 4] >> (QUAD % 4 * 2)) << 4) & 0x30303030
        return codes


@triton.jit
def _code(quad: Block, BYTE: tl.constexpr) -> Block:
    """Set into a float where its bits count ones, which is several times quicker than a conversion."""
    POSITION: tl.constexpr = BYTE % 2 * 8
    bits = (quad >> (BYTE // 2 * 16)) & (255 << POSITION) | ((150 - POSITION) << 23)
    return bits.to(tl.float32, bitcast=True) - 2.0 ** (23 - POSITION)


@triton.jit
def eight_weights(words: tl.tuple, PART: tl.constexpr, L: Constants) -> Block:
    """One of a block's four parts, exactly, as float32 `[threads, 8]`."""
    scale, offset = scale_and_offset(words, PART // 2 if L.group == 16 else 0, L)
    w: tl.tuple = ()
    for e in tl.static_range(8):
        w += (scale * _code(quad_of(words, 2 * PART + e // 4, L), e % 4) + offset,)
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    return tl.join(even, odd).reshape(scale.shape[0], 8)


@triton.jit(do_not_specialize=["count"])
def dequantize_kernel(
    data: Pointer, ids: Pointer, out: Pointer, count: Scalar, WIDTH: tl.constexpr, L: Constants,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + 31) // 32
    ACROSS: tl.constexpr = (BLOCKS + LANES - 1) // LANES
    thread = tl.arange(0, ROWS * LANES)
    n = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + thread // LANES
    block = tl.program_id(0) % ACROSS * LANES + thread % LANES
    rows = tl.minimum(n, count - 1)
    if ids is not None:
        rows = tl.load(ids + rows).to(tl.int64)
    words = fetch_block(data, rows, tl.minimum(block, BLOCKS - 1), L)
    for i in tl.static_range(4):
        k = (32 * block + 8 * i)[:, None] + tl.arange(0, 8)[None, :]
        tl.store(
            out + n[:, None] * WIDTH + k, eight_weights(words, i, L), mask=(n < count)[:, None] & (k < WIDTH)
        )


def launcher(count: int, width: int, format: Format, device: torch.device) -> Launch:
    blocks, threads = cdiv(width, BLOCK), 4096 if target_of(device).name == INTERPRETER.name else 128
    lanes = clamp(next_power_of_2(blocks), 1, 16)
    sizes = {"count": count, "WIDTH": width, "ROWS": threads // lanes, "LANES": lanes}
    grid = (cdiv(count, sizes["ROWS"]) * cdiv(blocks, lanes),)
    return Launch(dequantize_kernel, grid, device, **sizes, L=Layout.of(format, width))


def plan(like: Tensor, data: Tensor, ids: Tensor | None, width: int, *format: Any) -> Function:
    count = len(data if ids is None else ids)
    launch = launcher(count, width, Format(*format), like.device)
    new_out = allocator((count, width), like.dtype, like.device)

    def run(_: Tensor, data: Tensor, ids: Tensor | None, *__: Any) -> Tensor:
        launch(data.contiguous(), None if ids is None else ids.contiguous(), out := new_out())
        return out

    return run
