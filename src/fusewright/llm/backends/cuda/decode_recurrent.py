"""The recurrent layers for one new token per row: one launch for all that lies between their projections.

The state was written by an earlier step, so a program loads it before the PDL wait. It is read once and
written once, and everything is float32 until the output is stored. `LayerState` has its layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import row_table
from fusewright.llm.backends.cuda.row_table import RowTable
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    no_remat,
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
    block_k: int
    block_v: int
    eps: float


def gated_delta(
    rows: RowTable, inputs: tuple[Tensor, ...], layer: GatedDelta, out: Tensor, use_pdl: bool
) -> None:
    spec = layer.spec
    dims = (spec.k_head_dim, spec.v_head_dim)
    config = Delta._make(
        (spec.num_k_heads, spec.num_v_heads, *dims, *map(next_power_of_2, dims), layer.out_norm.eps)
    )
    num_warps = clamp(config.block_k * config.block_v // 2048, 1, 8)
    grid = (spec.num_v_heads, len(out))
    launch = _launcher(gated_delta_step_kernel, grid, rows, layer, use_pdl, C=config, num_warps=num_warps)
    launch(*inputs, layer.conv, layer.a_log, layer.dt_bias, layer.out_norm.weight, rows.table, out)


def short_conv(rows: RowTable, bcx: Tensor, layer: ShortConv, out: Tensor, use_pdl: bool) -> None:
    grid = (cdiv(layer.spec.conv_channels, CONV_BLOCK.value), len(out))
    launch = _launcher(short_conv_step_kernel, grid, rows, layer, use_pdl)
    launch(bcx, layer.conv, layer.conv_bias, rows.table, out)


def _launcher(
    kernel: object, grid: tuple[int, int], rows: RowTable, layer: GatedDelta | ShortConv, use_pdl: bool,
    **more: object,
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
    K_SIZE: tl.constexpr = C.num_k_heads * C.k_dim
    MATRICES: tl.constexpr = C.num_v_heads * C.k_dim * C.v_dim
    i, j = tl.arange(0, C.block_k), tl.arange(0, C.block_v)
    mask_i, mask_j = i < C.k_dim, j < C.v_dim
    cells, mask = (head * C.k_dim + i[:, None]) * C.v_dim + j[None, :], mask_i[:, None] & mask_j[None, :]
    state = tl.load(source + cells, mask=mask & (position > 0), other=0.0)
    rings = (source + MATRICES, target + MATRICES)
    q_channels = head // GROUP * C.k_dim + i
    k_channels, v_channels = q_channels + K_SIZE, head * C.v_dim + j + 2 * K_SIZE
    q_taps = _load_taps(conv, rings, q_channels, mask_i, position, CONV)
    k_taps = _load_taps(conv, rings, k_channels, mask_i, position, CONV)
    v_taps = _load_taps(conv, rings, v_channels, mask_j, position, CONV)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    scale = tl.load(norm_weight + j, mask=mask_j, other=0.0).to(tl.float32)

    pdl_wait(USE_PDL)
    qkv += row * CONV.channels
    head_index = row * C.num_v_heads + head
    q_in, k_in = _load(qkv + q_channels, mask_i), _load(qkv + k_channels, mask_i)
    v_in, gate = _load(qkv + v_channels, mask_j), _load(z + head_index * C.v_dim + j, mask_j)
    beta = tl.sigmoid(tl.load(b + head_index).to(tl.float32))
    alpha = tl.exp(-rate * _softplus(tl.load(a + head_index).to(tl.float32) + bias))
    q, k = no_remat(silu(_convolve(q_taps, q_in))), no_remat(silu(_convolve(k_taps, k_in)))
    v = silu(_convolve(v_taps, v_in))
    q_scale, k_scale = tl.rsqrt((tl.sum(q * q) + 1e-6) * C.k_dim), tl.rsqrt(tl.sum(k * k) + 1e-6)
    overlap = tl.sum(q * k)
    recalled, read = tl.sum(state * k[:, None], 0), tl.sum(state * q[:, None], 0)
    delta = beta * (v - alpha * k_scale * recalled) * k_scale
    tl.store(target + cells, alpha * state + k[:, None] * delta[None, :], mask=mask)
    y = (alpha * read + overlap * delta) * q_scale
    y *= tl.rsqrt(tl.sum(y * y) / C.v_dim + C.eps) * scale * silu(gate)
    tl.store(out + head_index * C.v_dim + j, y, mask=mask_j)

    is_first = head % GROUP == 0  # of the value heads that share these q and k channels
    _store_taps(q_taps, q_in, rings, q_channels, mask_i & is_first, position, CONV)
    _store_taps(k_taps, k_in, rings, k_channels, mask_i & is_first, position, CONV)
    _store_taps(v_taps, v_in, rings, v_channels, mask_j, position, CONV)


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
    offset = 0.0 if bias is None else _load(bias + channels, mask)
    pdl_wait(USE_PDL)
    bcx += 3 * row * CONV.channels + channels
    x, c = _load(bcx, mask) * _load(bcx + 2 * CONV.channels, mask), _load(bcx + CONV.channels, mask)
    tl.store(out + row * CONV.channels + channels, c * (_convolve(taps, x) + offset), mask=mask)
    _store_taps(taps, x, (source, target), channels, mask, position, CONV)


@triton.jit
def _load_row(row: Pointer, layer_bytes: Scalar) -> tl.tuple:
    """The row's position, and this layer's state before and after it."""
    position = tl.load(row + row_table.POSITION).to(tl.int32)
    index = tl.maximum(position, 0)
    source = tl.load(row + row_table.STATES + index % row_table.NUM_STATES) + layer_bytes
    target = tl.load(row + row_table.STATES + (index + 1) % row_table.NUM_STATES) + layer_bytes
    return position, row_table.as_pointer(source, tl.float32), row_table.as_pointer(target, tl.float32)


@triton.jit
def _load(pointers: Pointer, mask: Block) -> Block:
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
        inputs += (_load(rings[0] + slot * CONV.channels + channels, mask & is_real),)
        total += inputs[tap] * _load(weight + channels * CONV.width + tap, mask)
    return inputs, total, _load(weight + channels * CONV.width + CONV.width - 1, mask)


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
def _softplus(x: Scalar) -> Scalar:
    """A head with a long memory has a very negative x, where 1 + eˣ would round away most of eˣ."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.02, e * (1 - e * (0.5 - e * (1 / 3 - e / 4))), tl.log(1 + e))
