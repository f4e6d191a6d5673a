"""The causal convolutions of a verifying step. A program takes some channels of one token.

Its earlier inputs are the request's earlier rows, and before those the ring in the state, RING elements in.
"""

import triton
import triton.language as tl

from fusewright.llm.backends.cuda.decode_recurrent import CONV_BLOCK, load_float32, softplus
from fusewright.llm.backends.cuda.row_table import KEPT, OFFSET, POSITION, START, state_at
from fusewright.llm.backends.cuda.token_table import MAX_ROWS, MAX_TOKENS, find_tile
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    pdl_launch_dependents,
    pdl_wait,
    silu,
)

COMMIT_BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["row_stride", "layer_bytes"])
def short_conv_verify_kernel(
    bcx: Pointer, conv: Pointer, bias: Pointer, table: Pointer, log: Pointer, out: Pointer,
    row_stride: Scalar, layer_bytes: Scalar, RING: tl.constexpr, CONV: Constants, LOG: Constants,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    channels, row = tl.program_id(0) * CONV_BLOCK + tl.arange(0, CONV_BLOCK), tl.program_id(1).to(tl.int64)
    mask = channels < CONV.channels
    taps = _load_taps(conv, table + row * row_stride, layer_bytes, channels, mask, RING, CONV)
    offset = 0.0 if bias is None else load_float32(bias + channels, mask)
    pdl_wait(USE_PDL)
    bcx += 3 * row * CONV.channels + channels
    y, x = _convolve(taps, bcx, mask, 3 * CONV.channels, 2 * CONV.channels)
    y = load_float32(bcx + CONV.channels, mask) * (y + offset)
    tl.store(out + row * CONV.channels + channels, y, mask=mask)
    tl.store(log + row * LOG.token_stride + channels, x, mask=mask)


@triton.jit(do_not_specialize=["row_stride", "layer_bytes"])
def delta_conv_kernel(
    qkv: Pointer, b: Pointer, a: Pointer, conv: Pointer, a_log: Pointer, dt_bias: Pointer, table: Pointer,
    log: Pointer, row_stride: Scalar, layer_bytes: Scalar, RING: tl.constexpr, CONV: Constants,
    LOG: Constants, C: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Logs one head of q, k or v. That of a value head also logs its gates."""
    pdl_launch_dependents(USE_PDL)
    part, row, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, C.block)
    is_value, head = part >= 2 * C.num_k_heads, tl.maximum(part - 2 * C.num_k_heads, 0)
    channels, mask = (part - head) * C.k_dim + head * C.v_dim + d, d < tl.where(is_value, C.v_dim, C.k_dim)
    if C.k_dim == C.block and C.v_dim == C.block:  # so that the loads are vectorised
        mask = d < C.block
    taps = _load_taps(conv, table + row * row_stride, layer_bytes, channels, mask, RING, CONV)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    pdl_wait(USE_PDL)
    y, x = _convolve(taps, qkv + row * CONV.channels + channels, mask, CONV.channels, 0)
    beta = tl.sigmoid(tl.load(b + row * C.num_v_heads + head).to(tl.float32))
    alpha = tl.exp(-rate * softplus(tl.load(a + row * C.num_v_heads + head).to(tl.float32) + bias))
    y = silu(y)
    y *= tl.where(
        is_value, 1.0, tl.rsqrt((tl.sum(y * y) + 1e-6) * tl.where(part < C.num_k_heads, C.k_dim, 1))
    )
    log += row * LOG.token_stride
    tl.store(log + channels, x, mask=mask)
    tl.store(log + LOG.qkv + channels, y, mask=mask)
    tl.store(log + LOG.gates + 2 * head, alpha, mask=is_value)
    tl.store(log + LOG.gates + 2 * head + 1, beta, mask=is_value)


@triton.jit(do_not_specialize=["row_stride", "num_rows"])
def commit_conv_kernel(
    table: Pointer, log: Pointer, layer_bytes: Pointer, row_stride: Scalar, num_rows: Scalar,
    RING: tl.constexpr, CONV: Constants, LOG: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves one layer's ring as after a request's last kept token."""
    pdl_launch_dependents(USE_PDL)
    layer, row = tl.program_id(1), find_tile(table, row_stride, num_rows, tl.program_id(2), MAX_TOKENS)
    pdl_wait(USE_PDL)
    if row == MAX_ROWS:
        return
    table += row.to(tl.int64) * row_stride
    start, kept = tl.load(table + START), tl.load(table + KEPT)
    source = state_at(table, start, tl.load(layer_bytes + layer)) + RING
    target = state_at(table, start + kept, tl.load(layer_bytes + layer)) + RING
    channels = tl.program_id(0) * COMMIT_BLOCK + tl.arange(0, COMMIT_BLOCK)
    log += (row + kept) * LOG.token_stride + layer * LOG.size + channels
    for back in tl.static_range(1, CONV.width):
        slot = (start + kept - back) % CONV.width * CONV.channels + channels
        mask = (channels < CONV.channels) & (start + kept >= back)
        old = tl.load(source + slot, mask=mask & (back > kept))
        new = tl.load(log - back * LOG.token_stride, mask=mask & (back <= kept))
        tl.store(target + slot, tl.where(back > kept, old, new), mask=mask)


@triton.jit
def _load_taps(
    weight: Pointer, row: Pointer, layer_bytes: Scalar, channels: Block, mask: Block, RING: tl.constexpr,
    CONV: Constants,
) -> tl.tuple:  # fmt: skip
    """The row's offset; the weighted sum of its inputs from the ring; and the weights, the latest first."""
    position, offset = (
        tl.load(row + POSITION).to(tl.int32),
        tl.load(row + OFFSET).to(tl.int32),
    )
    ring = state_at(row, tl.maximum(position - offset, 0), layer_bytes) + RING
    total = tl.zeros(channels.shape, tl.float32)
    weights: tl.tuple = ()
    for back in tl.static_range(CONV.width):
        weights += (load_float32(weight + channels * CONV.width + (CONV.width - 1 - back), mask),)
        if back > 0:
            slot, is_old = (position - back) % CONV.width, (back > offset) & (position >= back)
            total += weights[back] * load_float32(ring + slot * CONV.channels + channels, mask & is_old)
    return offset, total, weights


@triton.jit
def _convolve(
    taps: tl.tuple, inputs: Pointer, mask: Block, STRIDE: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tuple:
    """The sum, and the row's own input. An input is multiplied by the number FACTOR places on, unless 0."""
    offset, total, weights = taps
    for back in tl.static_range(len(weights) - 1, -1, -1):
        x = load_float32(inputs - back * STRIDE, mask & (back <= offset))
        if FACTOR:
            x *= load_float32(inputs - back * STRIDE + FACTOR, mask & (back <= offset))
        total += weights[back] * x
    return total, x
