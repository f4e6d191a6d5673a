"""The recurrent layers for one new token per row: one launch for all that lies between their projections.

The state was written by an earlier step, so a program loads it before the PDL wait. It is read once and
written once, and everything is float32 until the output is stored. `LayerState` has its layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda.row_table import POSITION, Rows, state_at
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    pdl_launch_dependents,
    pdl_wait,
    silu,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, next_power_of_2

CONV_BLOCK = tl.constexpr(128)


class Conv(NamedTuple):
    channels: int
    width: int


class Delta(NamedTuple):
    num_k_heads: int
    num_v_heads: int
    k_dim: int
    v_dim: int
    block: int  # the larger of the two, padded
    eps: float

    @staticmethod
    def of(layer: GatedDelta) -> "Delta":
        spec = layer.spec
        dims = (spec.k_head_dim, spec.v_head_dim)
        return Delta(
            spec.num_k_heads, spec.num_v_heads, *dims, next_power_of_2(max(dims)), layer.out_norm.eps
        )


def gated_delta(
    rows: Rows, inputs: tuple[Tensor, ...], layer: GatedDelta, out: Tensor, use_pdl: bool
) -> None:
    spec, config = layer.spec, Delta.of(layer)
    num_warps = clamp(config.block**2 // 2048, 1, 4)  # with more, only one CTA fits an SM
    grid = (spec.num_v_heads, len(out))
    launch = _launcher(gated_delta_step_kernel, grid, rows, layer, use_pdl, C=config, num_warps=num_warps)
    launch(*inputs, layer.conv, layer.a_log, layer.dt_bias, layer.out_norm.weight, rows.table, out)


def short_conv(rows: Rows, bcx: Tensor, layer: ShortConv, out: Tensor, use_pdl: bool) -> None:
    grid = (cdiv(layer.spec.conv_channels, CONV_BLOCK.value), len(out))
    launch = _launcher(short_conv_step_kernel, grid, rows, layer, use_pdl)
    launch(bcx, layer.conv, layer.conv_bias, rows.table, out)


def _launcher(
    kernel: object, grid: tuple[int, int], rows: Rows, layer: GatedDelta | ShortConv,
    use_pdl: bool, **more: object,
) -> Launch:  # fmt: skip
    return Launch(
        kernel,
        grid,
        rows.table.device,
        row_stride=rows.stride,
        layer_bytes=4 * rows.runner.allocator.state_offsets[layer.cache_index],
        CONV=Conv(layer.spec.conv_channels, layer.spec.conv_width),
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        **more,
    )


@triton.jit(do_not_specialize=["row_stride", "layer_bytes"])
def gated_delta_step_kernel(
    qkv: Pointer, z: Pointer, b: Pointer, a: Pointer, conv: Pointer, a_log: Pointer, dt_bias: Pointer,
    norm_weight: Pointer, table: Pointer, out: Pointer, row_stride: Scalar, layer_bytes: Scalar,
    CONV: Constants, C: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds one value head's whole state S, because the norm of its output needs every column.

    With δ = β · (v − α · Sᵀk), the new state is α · S + k δᵀ, and the output α · Sᵀq + (k · q) · δ. So both
    products are taken of the old state, and neither waits for the other.
    """
    pdl_launch_dependents(USE_PDL)
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    position, source, target = _load_row(table + row * row_stride, layer_bytes)
    if position < 0:  # a vacant row
        pdl_wait(USE_PDL)
        return
    GROUP: tl.constexpr = C.num_v_heads // C.num_k_heads
    MATRICES: tl.constexpr = C.num_v_heads * C.k_dim * C.v_dim
    d = tl.arange(0, C.block)
    cells, mask_v = (head * C.k_dim + d[:, None]) * C.v_dim + d[None, :], d < C.v_dim
    mask = (d < C.k_dim)[:, None] & mask_v[None, :]
    state = tl.load(source + cells, mask=mask & (position > 0), other=0.0)
    # q, k and v are convolved as one vector. Triton recomputes a short one in each thread that needs it.
    part, n = tl.arange(0, 4 * C.block) // C.block, tl.arange(0, 4 * C.block) % C.block
    channels = (
        part * C.num_k_heads * C.k_dim + tl.where(part < 2, head // GROUP * C.k_dim, head * C.v_dim) + n
    )
    is_real, rings = (
        (n < tl.where(part < 2, C.k_dim, C.v_dim)) & (part < 3),
        (source + MATRICES, target + MATRICES),
    )
    taps = _load_taps(conv, rings, channels, is_real, position, CONV)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    scale = load_float32(norm_weight + d, mask_v)

    pdl_wait(USE_PDL)
    head_index = row * C.num_v_heads + head
    x, gate = (
        load_float32(qkv + row * CONV.channels + channels, is_real),
        load_float32(z + head_index * C.v_dim + d, mask_v),
    )
    beta = tl.sigmoid(tl.load(b + head_index).to(tl.float32))
    alpha = tl.exp(-rate * softplus(tl.load(a + head_index).to(tl.float32) + bias))
    qk, v_and_padding = silu(_convolve(taps, x)).reshape(2, 2, C.block).permute(2, 1, 0).split()
    # The first of the value heads that share q and k keeps their inputs.
    _store_taps(taps, x, rings, channels, is_real & ((part == 2) | (head % GROUP == 0)), position, CONV)
    q, k = qk.split()
    v, _ = v_and_padding.split()
    q_scale, k_scale = tl.rsqrt((tl.sum(q * q) + 1e-6) * C.k_dim), tl.rsqrt(tl.sum(k * k) + 1e-6)
    overlap = tl.sum(q * k)
    recalled, read = tl.sum(state * k[:, None], 0), tl.sum(state * q[:, None], 0)
    delta = beta * (v - alpha * k_scale * recalled) * k_scale
    y = (alpha * read + overlap * delta) * q_scale
    y *= tl.rsqrt(tl.sum(y * y) / C.v_dim + C.eps) * scale * silu(gate)
    tl.store(out + head_index * C.v_dim + d, y, mask=mask_v)
    tl.store(target + cells, alpha * state + k[:, None] * delta[None, :], mask=mask)


@triton.jit(do_not_specialize=["row_stride", "layer_bytes"])
def short_conv_step_kernel(
    bcx: Pointer, conv: Pointer, bias: Pointer, table: Pointer, out: Pointer, row_stride: Scalar,
    layer_bytes: Scalar, CONV: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    channels, row = tl.program_id(0) * CONV_BLOCK + tl.arange(0, CONV_BLOCK), tl.program_id(1).to(tl.int64)
    position, source, target = _load_row(table + row * row_stride, layer_bytes)
    mask = (channels < CONV.channels) & (position >= 0)
    taps = _load_taps(conv, (source, target), channels, mask, position, CONV)
    offset = 0.0 if bias is None else load_float32(bias + channels, mask)
    pdl_wait(USE_PDL)
    bcx += 3 * row * CONV.channels + channels
    x, c = (
        load_float32(bcx, mask) * load_float32(bcx + 2 * CONV.channels, mask),
        load_float32(bcx + CONV.channels, mask),
    )
    tl.store(out + row * CONV.channels + channels, c * (_convolve(taps, x) + offset), mask=mask)
    _store_taps(taps, x, (source, target), channels, mask, position, CONV)


@triton.jit
def _load_row(row: Pointer, layer_bytes: Scalar) -> tl.tuple:
    """The row's position, and this layer's state before and after it."""
    position = tl.load(row + POSITION).to(tl.int32)
    index = tl.maximum(position, 0)
    return (
        position,
        state_at(row, index, layer_bytes),
        state_at(row, index + 1, layer_bytes),
    )


@triton.jit
def load_float32(pointers: Pointer, mask: Block) -> Block:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_taps(
    weight: Pointer, rings: tl.tuple, channels: Block, mask: Block, position: Scalar, CONV: Constants
) -> tl.tuple:
    """The earlier inputs, oldest first; their weighted sum; and the weight of the new input."""
    inputs: tl.tuple = ()
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(CONV.width - 1):
        slot, is_real = (position + 1 + tap) % CONV.width, position + 1 + tap >= CONV.width
        inputs += (load_float32(rings[0] + slot * CONV.channels + channels, mask & is_real),)
        total += inputs[tap] * load_float32(weight + channels * CONV.width + tap, mask)
    return inputs, total, load_float32(weight + channels * CONV.width + CONV.width - 1, mask)


@triton.jit
def _convolve(taps: tl.tuple, x: Block) -> Block:
    _, total, weight = taps
    return total + weight * x


@triton.jit
def _store_taps(
    taps: tl.tuple, x: Block, rings: tl.tuple, channels: Block, mask: Block, position: Scalar, CONV: Constants
) -> None:
    """In place only the new input is written, which no program reads."""
    inputs, source, target = taps[0], rings[0], rings[1]
    tl.store(target + position % CONV.width * CONV.channels + channels, x, mask=mask)
    if source.to(tl.int64) != target.to(tl.int64):
        for tap in tl.static_range(1, CONV.width - 1):
            slot = (position + 1 + tap) % CONV.width
            tl.store(target + slot * CONV.channels + channels, inputs[tap], mask=mask)


@triton.jit
def softplus(x: Scalar) -> Scalar:
    """A head with a long memory has a very negative x, where 1 + eˣ would round away most of eˣ."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.02, e * (1 - e * (0.5 - e * (1 / 3 - e / 4))), tl.log(1 + e))
