"""The start of a decode step: each row's embeddings, and the cos and sin of its position."""

import triton
import triton.language as tl

from fusewright.llm.backends.cuda.row_table import IS_LONG, POSITION
from fusewright.ops.quantized_linear.blocks import dequantize8, load_block
from fusewright.runtime.language import (
    Constants,
    Pointer,
    Scalar,
    block_indices,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)

BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["row_stride"])
def embed_kernel(
    tokens: Pointer, table: Pointer, embedding: Pointer, inv_freq: Pointer, x: Pointer, cos_sin: Pointer,
    row_stride: Scalar, scale: Scalar, attention_factor: Scalar, HIDDEN_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr, LONG_ROPE: tl.constexpr, LAYOUT: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """It is launched without PDL, so the whole step comes after everything queued before it."""
    pdl_launch_dependents(USE_PDL)
    n, row = block_indices(tl.program_id(0), BLOCK), tl.program_id(1).to(tl.int64)
    table += row * row_stride
    if LONG_ROPE:
        inv_freq += tl.load(table + IS_LONG) * ROTARY_DIM
    position = tl.load(table + POSITION)
    frequency = tl.load(inv_freq + n, mask=n < ROTARY_DIM, other=0.0)
    if embedding is not None and LAYOUT.bits > 0:
        _embed_quantized(embedding, tl.load(tokens + row), x + row * HIDDEN_SIZE, scale, HIDDEN_SIZE, LAYOUT)
    elif embedding is not None:
        values = tl.load(embedding + tl.load(tokens + row) * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE)
        tl.store(x + row * HIDDEN_SIZE + n, values.to(tl.float32) * scale, mask=n < HIDDEN_SIZE)
    angle = position.to(tl.float32) * frequency
    tl.store(cos_sin + 2 * row * ROTARY_DIM + n, tl.cos(angle) * attention_factor, mask=n < ROTARY_DIM)
    tl.store(cos_sin + (2 * row + 1) * ROTARY_DIM + n, tl.sin(angle) * attention_factor, mask=n < ROTARY_DIM)


@triton.jit
def _embed_quantized(
    embedding: Pointer, token: Scalar, out: Pointer, scale: Scalar, K: tl.constexpr, LAYOUT: Constants
) -> None:
    block = tl.program_id(0) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
    rows = tl.broadcast_to(token.to(tl.int64), block.shape)
    words = load_block(embedding, rows, tl.minimum(block, (K - 1) // 32), LAYOUT)
    for i in tl.static_range(4):
        k = (32 * block + 8 * i)[:, None] + tl.arange(0, 8)[None, :]
        values = dequantize8(words, i, LAYOUT).to(out.dtype.element_ty)
        tl.store(out + k, values.to(tl.float32) * scale, mask=k < K)


@triton.jit
def embed_per_layer_kernel(
    tokens: Pointer, embedding: Pointer, projected: Pointer, norm_weight: Pointer, out: Pointer,
    projection_scale: Scalar, embedding_scale: Scalar, eps: Scalar, OFFSET: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One layer of one row, as `PerLayerEmbedding` says."""
    pdl_launch_dependents(USE_PDL)
    layer, row, n = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_N)
    row_size, columns, mask = tl.num_programs(0) * SIZE, layer * SIZE + n, n < SIZE
    weight = norm_scale(tl.load(norm_weight + n, mask=mask), OFFSET)
    pdl_wait(USE_PDL)
    own = tl.load(embedding + _index(tokens, row) * row_size + columns, mask=mask).to(tl.float32)
    x = tl.load(projected + row * row_size + columns, mask=mask, other=0.0).to(tl.float32) * projection_scale
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight
    tl.store(out + row * row_size + columns, (x + own * embedding_scale) * 0.7071067811865476, mask=mask)


@triton.jit
def _index(tokens: Pointer, row: Scalar) -> Scalar:
    """Without `tokens`, the embedding holds just this step's rows."""
    return row if tokens is None else tl.load(tokens + row)
