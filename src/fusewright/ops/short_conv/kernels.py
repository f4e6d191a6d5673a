"""out[t] = post_gate[t] · activation(bias + Σ_j weight[:, j] · (pre_gate · x)[t − width + 1 + j]).

A program loads its tile once for each tap, shifted, so all but the first load come from the cache. Nothing
is transposed or padded in memory. Everything is float32 until the store.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides, block_indices, sigmoid
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.op import Function

BLOCK_TOKENS = 32  # at least the largest width


class Config(NamedTuple):
    channels: int
    width: int
    silu: bool
    block_t: int = BLOCK_TOKENS
    block_c: int = 64  # on an H100, a fifth faster than 128, which leaves registers for too few programs


@triton.jit
def convolve_tile(
    x: tl.tuple, pre_gate: tl.tuple, history: tl.tuple, weight: Pointer, bias: Pointer, tokens: Block,
    channels: Block, length: Scalar, C: Constants,
) -> Block:  # fmt: skip
    """`[tokens, channels]` of the result, before the last gate. See `load_inputs`."""
    out = tl.zeros((C.block_t, C.block_c), tl.float32)
    for tap in tl.static_range(C.width):
        inputs = load_inputs(x, pre_gate, history, tokens - (C.width - 1 - tap), channels, length, C)
        out += inputs * tl.load(weight + channels * C.width + tap, mask=channels < C.channels)[None, :]
    if bias is not None:
        out += tl.load(bias + channels, mask=channels < C.channels)[None, :]
    if C.silu:
        out *= sigmoid(out)
    return out


@triton.jit
def load_inputs(
    x: tl.tuple, pre_gate: tl.tuple, history: tl.tuple, tokens: Block, channels: Block, length: Scalar,
    C: Constants,
) -> Block:  # fmt: skip
    """`pre_gate · x`. Negative tokens come from `history`, or are 0 without one.

    `history` is a ring of `width` rows, and the position of token 0. Position p is in row p % width.
    """
    inputs = load_tile(x, tokens, channels, length, C)
    if pre_gate is not None:
        inputs *= load_tile(pre_gate, tokens, channels, length, C)
    if history is not None:
        ring, start = history
        positions = start + tokens[:, None]
        mask = (positions >= 0) & (positions < start) & (channels < C.channels)[None, :]
        inputs += tl.load(ring + positions % C.width * C.channels + channels[None, :], mask=mask, other=0.0)
    return inputs


@triton.jit
def load_tile(x: tl.tuple, tokens: Block, channels: Block, length: Scalar, C: Constants) -> Block:
    """`x` is a sequence's address, and its strides for tokens and channels."""
    address, token_stride, channel_stride = x
    mask = ((tokens >= 0) & (tokens < length))[:, None] & (channels < C.channels)[None, :]
    offsets = tokens[:, None] * token_stride + channels[None, :] * channel_stride
    return tl.load(address + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    out: Pointer,
    tile: Block,
    post_gate: tl.tuple,
    tokens: Block,
    channels: Block,
    length: Scalar,
    C: Constants,
) -> None:
    if post_gate is not None:
        tile *= load_tile(post_gate, tokens, channels, length, C)
    mask = (tokens < length)[:, None] & (channels < C.channels)[None, :]
    tl.store(out + tokens[:, None] * C.channels + channels[None, :], tile, mask=mask)


@triton.jit(do_not_specialize=["length"])
def short_conv_kernel(
    x: Pointer, weight: Pointer, bias: Pointer, pre_gate: Pointer, post_gate: Pointer, out: Pointer,
    length: Scalar, x_strides: Strides, pre_strides: Strides, post_strides: Strides, C: Constants,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (C.channels + C.block_c - 1) // C.block_c
    tile, num_tiles = tl.program_id(0) // BLOCKS, tl.cdiv(length, C.block_t)
    sequence, tokens = (tile // num_tiles).to(tl.int64), block_indices(tile % num_tiles, C.block_t)
    channels = block_indices(tl.program_id(0) % BLOCKS, C.block_c)
    if pre_gate is not None:
        pre_gate = _sequence(pre_gate, pre_strides, sequence)
    if post_gate is not None:
        post_gate = _sequence(post_gate, post_strides, sequence)
    inputs = _sequence(x, x_strides, sequence)
    result = convolve_tile(inputs, pre_gate, None, weight, bias, tokens, channels, length, C)
    store_tile(out + sequence * length * C.channels, result, post_gate, tokens, channels, length, C)


@triton.jit
def _sequence(x: Pointer, strides: Strides, sequence: Scalar) -> tl.tuple:
    return x + sequence * strides[0], strides[1], strides[2]


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, pre_gate: Tensor | None, post_gate: Tensor | None,
    activation: str | None,
) -> Function:  # fmt: skip
    batch, length, channels = x.shape
    config = Config(channels, weight.shape[1], silu=activation is not None)
    launch = Launch(
        short_conv_kernel,
        (batch * cdiv(length, config.block_t) * cdiv(channels, config.block_c),),
        x.device,
        length=length,
        x_strides=x.stride(),
        pre_strides=None if pre_gate is None else pre_gate.stride(),
        post_strides=None if post_gate is None else post_gate.stride(),
        C=config,
    )
    new_out = allocator(x.shape, x.dtype, x.device)

    def run(
        x: Tensor, weight: Tensor, bias: Tensor | None, pre_gate: Tensor | None, post_gate: Tensor | None,
        activation: str | None,
    ) -> Tensor:  # fmt: skip
        out = new_out()
        launch(x, weight.contiguous(), None if bias is None else bias.contiguous(), pre_gate, post_gate, out)
        return out

    return run
