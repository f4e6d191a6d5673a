"""The `short_conv` and `gated_delta_rule` ops over packed sequences, with states at any addresses.

A stop is a place where an item stores its state: each snapshot, and then its end. Chunks are cut at the
stops. An item may end in the state that it starts from, so whichever program reads a part of it writes it.

The tables are int64. Each record has an even number of words, which keeps them all 16-byte aligned.
"""

import triton
import triton.language as tl

from fusewright.llm.backends.cuda.row_table import as_pointer
from fusewright.llm.models.spec import MAX_CONV_WIDTH
from fusewright.ops.gated_delta_rule.chunks import prepare_chunk, scan_chunks, scan_position
from fusewright.ops.short_conv.kernels import convolve_tile, load_inputs, store_tile
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, sigmoid

ITEM_WORDS = tl.constexpr(6)  # its first row, position and chunk, its range of words in the stops, its state
STOP_WORDS = tl.constexpr(2)  # the row before which it lies, and its state
TILE_WORDS = tl.constexpr(4)  # its item's first row, its first token in the item, the item's length and index
CHUNK_WORDS = tl.constexpr(2)  # its first row, and the row of the next stop
WIDEST = tl.constexpr(MAX_CONV_WIDTH)


@triton.jit
def packed_conv_kernel(
    x: Pointer, weight: Pointer, bias: Pointer, tiles: Pointer, items: Pointer, stops: Pointer,
    layer_offset: Pointer, out: Pointer, RING_OFFSET: tl.constexpr, IS_GATED: tl.constexpr, C: Constants,
) -> None:  # fmt: skip
    """If IS_GATED, a row of `x` is the gate before, the gate after, and the input."""
    tile = tiles + tl.program_id(1) * TILE_WORDS
    row, first, length = tl.load(tile), tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    tokens, channels = first + tl.arange(0, C.block_t), tl.program_id(0) * C.block_c + tl.arange(0, C.block_c)
    out += row * C.channels
    if IS_GATED:
        x += row * 3 * C.channels
        pre_gate = (x, 3 * C.channels, 1)
        post_gate = (x + C.channels, 3 * C.channels, 1)
        inputs = (x + 2 * C.channels, 3 * C.channels, 1)
    else:
        pre_gate: tl.constexpr = None  # type: ignore[no-redef]
        post_gate: tl.constexpr = None  # type: ignore[no-redef]
        inputs = (x + row * C.channels, C.channels, 1)

    if first > 0:
        result = convolve_tile(inputs, pre_gate, None, weight, bias, tokens, channels, length, C)
        store_tile(out, result, post_gate, tokens, channels, length, C)
    else:  # only an item's first tile reads its ring, so it also writes the ring of every stop
        _, start, _, first_stop, end_stop, source = _load_item(items, tl.load(tile + 3))
        history = (_layer_state(source, layer_offset) + RING_OFFSET, start)
        result = convolve_tile(inputs, pre_gate, history, weight, bias, tokens, channels, length, C)
        store_tile(out, result, post_gate, tokens, channels, length, C)
        back = tl.arange(0, WIDEST)
        mask = (back < C.width)[:, None] & (channels < C.channels)[None, :]
        for stop in range(first_stop, end_stop, STOP_WORDS):
            latest = (tl.load(stops + stop) - row).to(tl.int32) - 1 - tl.minimum(back, C.width - 1)
            kept = load_inputs(inputs, pre_gate, history, latest, channels, length, C)
            ring = _layer_state(tl.load(stops + stop + 1), layer_offset) + RING_OFFSET
            ring_rows = (start + latest + C.width) % C.width
            tl.debug_barrier()  # other threads may still be reading what this overwrites
            tl.store(ring + ring_rows[:, None] * C.channels + channels[None, :], kept, mask=mask)


@triton.jit
def packed_prepare_kernel(
    qkv: Pointer, b: Pointer, a: Pointer, a_log: Pointer, dt_bias: Pointer, chunks: Pointer,
    scratch: tl.tuple, C: Constants,
) -> None:  # fmt: skip
    head, chunk = tl.program_id(0), chunks + tl.program_id(1) * CHUNK_WORDS
    first, end = tl.load(chunk).to(tl.int32), tl.load(chunk + 1).to(tl.int32)
    rows = first + tl.arange(0, C.chunk)
    is_own, gates = rows < end, rows * C.v_heads + head
    beta = sigmoid(tl.load(b + gates, mask=is_own, other=0.0).to(tl.float32))
    step = tl.load(a + gates, mask=is_own, other=0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    g = -tl.exp(tl.load(a_log + head).to(tl.float32)) * _softplus(step)
    q, k, _ = _heads(qkv, head, C)
    slot = tl.program_id(1) * C.v_heads + head
    prepare_chunk(q, k, tl.where(is_own, g, 0.0), tl.where(is_own, beta, 0.0), scratch, slot, first, end, C)


@triton.jit
def packed_scan_kernel(
    qkv: Pointer, scratch: tl.tuple, items: Pointer, stops: Pointer, layer_offset: Pointer, out: Pointer,
    C: Constants,
) -> None:  # fmt: skip
    head, columns, offsets, mask = scan_position(tl.program_id(0), C)
    row, start, chunk, first_stop, end_stop, source = _load_item(items, tl.program_id(1))
    q, k, v = _heads(qkv, head, C)
    outputs = (out + head * C.v_dim, C.v_heads * C.v_dim, 1)
    state = tl.load(_layer_state(source, layer_offset) + offsets, mask=mask & (start > 0), other=0.0)
    for stop in range(first_stop, end_stop, STOP_WORDS):
        end = tl.load(stops + stop).to(tl.int32)
        state = scan_chunks(state, q, k, v, outputs, scratch, chunk * C.v_heads + head, columns, row, end, C)
        tl.store(_layer_state(tl.load(stops + stop + 1), layer_offset) + offsets, state, mask=mask)
        row, chunk = end, chunk + tl.cdiv(end - row, C.chunk)


@triton.jit(do_not_specialize=["num_slots"])
def gated_norm_kernel(
    x: Pointer, z: Pointer, weight: Pointer, num_slots: Scalar, eps: Scalar, BLOCK: tl.constexpr, C: Constants
) -> None:
    """`x = rms_norm(x) · silu(z)` for each token and value head."""
    slots, channels = block_indices(tl.program_id(0), BLOCK)[:, None], tl.arange(0, C.block_v)[None, :]
    offsets, mask = slots * C.v_dim + channels, (slots < num_slots) & (channels < C.v_dim)
    values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    gate = tl.load(z + offsets, mask=mask, other=0.0).to(tl.float32)
    scale = tl.load(weight + channels, mask=channels < C.v_dim).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / C.v_dim + eps)
    tl.store(x + offsets, values * rstd * scale * gate * sigmoid(gate), mask=mask)


@triton.jit
def _load_item(items: Pointer, index: Scalar) -> tl.tuple:
    words = items + index * ITEM_WORDS
    row, start, chunk = tl.load(words).to(tl.int32), tl.load(words + 1).to(tl.int32), tl.load(words + 2)
    first_stop, end_stop = tl.load(words + 3).to(tl.int32), tl.load(words + 4).to(tl.int32)
    return row, start, chunk, first_stop, end_stop, tl.load(words + 5)


@triton.jit
def _layer_state(address: Scalar, layer_offset: Pointer) -> Pointer:
    return as_pointer(address + tl.load(layer_offset), tl.float32)


@triton.jit
def _heads(qkv: Pointer, head: Scalar, C: Constants) -> tl.tuple:
    """A value head's q, k and v, as `scan_chunks` takes them."""
    K_SIZE: tl.constexpr = C.k_heads * C.k_dim
    STRIDE: tl.constexpr = 2 * K_SIZE + C.v_heads * C.v_dim
    q = qkv + head // (C.v_heads // C.k_heads) * C.k_dim
    return (q, STRIDE, 1), (q + K_SIZE, STRIDE, 1), (qkv + 2 * K_SIZE + head * C.v_dim, STRIDE, 1)


@triton.jit
def _softplus(x: Block) -> Block:
    """It keeps its digits far below 0, where the heads with the longest memory are."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded
