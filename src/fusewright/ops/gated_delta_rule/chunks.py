"""The gated delta rule by chunks, for the op's kernels and the generator's.

Take a chunk with unit rows Q and K, and the state S before it. Let γ be the running sum of g, and
D[i, j] = exp(γ[i] − γ[j]) for i ≥ j, else 0. What a token adds to the state depends on what those before it
added, through a triangular system whose inverse is T = (I + β · tril(K Kᵀ, −1))⁻¹. Then, with R as the part
of V that S does not yet predict:

                                            R = V − exp(γ) · K S
    scores = (tril(Q Kᵀ) T ⊙ D) diag(β)     out = exp(γ) · Q S + scores R
    writes = T diag(β · D[−1])              S = exp(γ[−1]) S + Kᵀ (writes R)

`prepare_chunk` computes the left column, which needs no state, for every chunk at once. `scan_chunks` then
carries the state through the chunks in registers. Its columns are independent, so programs can share a head.

The state is float32, and so is all else unless the inputs are bfloat16. Then the left column, which is
bounded, is computed in float16, and the scan's operands are bfloat16. Where keys repeat, the rows of T R
cancel and their rounding errors do not. So T joins the scores before they are rounded, unlike in the usual WY
form; `writes` and `writes R` are each kept as a sum of two; and K enters the state as it was given.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.ops.gated_delta_rule import reference
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, dot
from fusewright.runtime.layout import cdiv, mma_size
from fusewright.runtime.target import Target

NORM_EPS, MIN_LOG_DECAY = tl.constexpr(reference.NORM_EPS), tl.constexpr(reference.MIN_LOG_DECAY)
NUM_MATRICES = tl.constexpr(3)  # scores, writes, and what rounding to bfloat16 took from the writes
NUM_SCALES = tl.constexpr(3)  # rows: exp(γ) over the length of q, the same for k, and exp(γ[−1]) alone


class Config(NamedTuple):
    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    block_k: int  # `k_dim`, padded
    block_v: int
    columns: int  # of the state, in one program of the scan
    chunk: int
    precision: str  # of float32 matmuls
    num_stages: int  # of the scan

    @property
    def scan_programs(self) -> int:
        """For each sequence."""
        return self.v_heads * cdiv(self.v_dim, self.columns)


def chunk_size(dtype: torch.dtype) -> int:
    return 64 if dtype == torch.bfloat16 else 16


def config(k_heads: int, v_heads: int, k_dim: int, v_dim: int, dtype: torch.dtype, target: Target) -> Config:
    block_k, block_v = mma_size(k_dim), mma_size(v_dim)
    return Config(
        k_heads, v_heads, k_dim, v_dim, block_k, block_v,
        columns=min(64 if dtype == torch.bfloat16 else 32, block_v),
        chunk=chunk_size(dtype),
        precision=target.float32_precision,
        num_stages=3 if target.has_large_smem else 2 if target.is_nvidia else 1,
    )  # fmt: skip


def scratch_layout(config: Config, dtype: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """What `prepare_chunk` leaves for the scan: matrices and scales, for each chunk and value head."""
    operand = dtype if dtype == torch.bfloat16 else torch.float32  # a state could overflow float16
    return [(NUM_MATRICES.value * config.chunk**2, operand), (NUM_SCALES.value * config.chunk, torch.float32)]


@triton.jit
def prepare_chunk(
    q: tl.tuple, k: tl.tuple, g: Block, beta: Block, scratch: tl.tuple, slot: Scalar, first: Scalar,
    end: Scalar, C: Constants,
) -> None:  # fmt: skip
    """Fill the scratch for the chunk from token `first`. `g` and `beta` are float32, and 0 from `end` on.

    q and k are each the head's address at token 0, and its strides for tokens and channels. `slot` counts
    the value heads of all chunks.
    """
    matrices, scales = _scratch_pointers(scratch, slot, C)
    OPERAND: tl.constexpr = tl.float16 if scratch[0].dtype.element_ty == tl.bfloat16 else tl.float32
    i, j = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
    keys, k_norm = _normalize(_load_keys(k, first, end, C), OPERAND)
    queries, q_norm = _normalize(_load_keys(q, first, end, C), OPERAND)

    # γ is kept as two floats, of which the first is summed exactly. A difference of two running sums would
    # else lose its digits after a strong decay.
    g = tl.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g)
    coarse = tl.ceil(g * 1024) / 1024
    high, low = tl.cumsum(coarse, 0), tl.cumsum(g - coarse, 0)
    total_high, total_low = tl.sum(coarse, 0), tl.sum(g - coarse, 0)
    from_start, to_end = tl.exp(high + low), tl.exp((total_high - high) + (total_low - low))
    tokens = tl.arange(0, C.chunk)
    tl.store(scales + tokens, from_start * q_norm * C.k_dim**-0.5)
    tl.store(scales + C.chunk + tokens, from_start * k_norm)
    tl.store(scales + 2 * C.chunk, tl.exp(total_high + total_low))

    products = tl.where(i >= j, dot(queries, tl.trans(keys), None, C.precision), 0.0).to(OPERAND)
    gram = dot(keys, tl.trans(keys), None, C.precision) * beta[:, None]
    inverse = _invert(tl.where(i > j, gram, 0.0).to(OPERAND), C)
    spans = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    weights = tl.exp(tl.where(i >= j, spans, float("-inf"))) * (beta * C.k_dim**-0.5)[None, :]
    tl.store(matrices, dot(products, inverse, None, C.precision) * weights)
    writes = inverse * k_norm[:, None] * (beta * to_end)[None, :]
    if tl.float16 == OPERAND:
        writes, rest = _split(writes)
        tl.store(matrices + 2 * C.chunk**2, rest)
    tl.store(matrices + C.chunk**2, writes)


@triton.jit
def scan_position(program: Scalar, C: Constants) -> tl.tuple:
    """A scan program's value head and columns, and the offsets and mask of its part of a state."""
    PER_HEAD: tl.constexpr = (C.v_dim + C.columns - 1) // C.columns
    head, rows = program // PER_HEAD, tl.arange(0, C.block_k)[None, :]
    columns = program % PER_HEAD * C.columns + tl.arange(0, C.columns)[:, None]
    return head, columns, (head * C.k_dim + rows) * C.v_dim + columns, (rows < C.k_dim) & (columns < C.v_dim)


@triton.jit
def scan_chunks(
    state: Block, q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, scratch: tl.tuple, slot: Scalar,
    columns: Block, first: Scalar, end: Scalar, C: Constants,
) -> Block:  # fmt: skip
    """The state after the tokens from `first` to `end`, whose first chunk has `slot`.

    All is transposed, so that whatever depends on the state is a left operand, and stays in registers.
    """
    OPERAND: tl.constexpr = scratch[0].dtype.element_ty
    tokens = tl.arange(0, C.chunk)[None, :]
    for index in tl.range(tl.cdiv(end - first, C.chunk), num_stages=C.num_stages):
        start = first + index * C.chunk
        matrices, scales = _scratch_pointers(scratch, slot + index * C.v_heads, C)
        mask = (tokens < end - start) & (columns < C.v_dim)
        queries, keys = _load_keys(q, start, end, C).to(OPERAND), _load_keys(k, start, end, C).to(OPERAND)
        values = tl.load(_pointers(v, start, tokens, columns), mask=mask, other=0.0)

        before = state.to(OPERAND)
        predicted = dot(before, tl.trans(keys), None, C.precision) * tl.load(scales + C.chunk + tokens)
        residual = (values - predicted).to(OPERAND)
        result = dot(before, tl.trans(queries), None, C.precision) * tl.load(scales + tokens)
        result = dot(residual, tl.trans(tl.load(matrices)), result, C.precision)
        tl.store(_pointers(out, start, tokens, columns), result, mask=mask)

        update = dot(residual, tl.trans(tl.load(matrices + C.chunk**2)), None, C.precision)
        state *= tl.load(scales + 2 * C.chunk)
        if tl.bfloat16 == OPERAND:
            update, rest = _split(dot(residual, tl.trans(tl.load(matrices + 2 * C.chunk**2)), update))
            state = dot(rest, keys, state)
        state = dot(update, keys, state, C.precision)
    return state


@triton.jit
def _invert(lower: Block, C: Constants) -> Block:
    """`(I + lower)⁻¹`, from the inverses of diagonal blocks that double in size.

    Each of those has entries of at most 4. The shorter product (I − L)(I + L²)(I + L⁴)… has terms of 1e17
    when keys repeat.
    """
    i, j = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(lower.dtype)
    for level in tl.static_range(1, 6):
        if 1 << level < C.chunk:
            # Only the corners that join two blocks are kept of this product.
            corners = tl.where((i ^ j) >> level == 1, -dot(inverse, lower, None, C.precision), 0.0)
            inverse = dot(corners.to(lower.dtype), inverse, inverse.to(tl.float32), C.precision)
            inverse = inverse.to(lower.dtype)
    return inverse


@triton.jit
def _normalize(x: Block, DTYPE: tl.constexpr) -> tl.tuple:
    """Unit rows, and what they were multiplied by."""
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) + NORM_EPS)
    return (x * scale[:, None]).to(DTYPE), scale


@triton.jit
def _split(x: Block) -> tl.tuple:
    """Float32 `x` as a sum of two in bfloat16."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def _load_keys(head: tl.tuple, first: Scalar, end: Scalar, C: Constants) -> Block:
    """Or queries."""
    tokens, channels = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.block_k)[None, :]
    mask = (tokens < end - first) & (channels < C.k_dim)
    return tl.load(_pointers(head, first, tokens, channels), mask=mask, other=0.0)


@triton.jit
def _pointers(head: tl.tuple, first: Scalar, tokens: Block, channels: Block) -> Pointer:
    """`tokens` count from `first`, so that only one scalar changes from chunk to chunk."""
    address, token_stride, channel_stride = head
    offsets = tokens.to(tl.int64) * token_stride + channels.to(tl.int64) * channel_stride
    return address + tl.cast(first, tl.int64) * token_stride + offsets


@triton.jit
def _scratch_pointers(scratch: tl.tuple, slot: Scalar, C: Constants) -> tl.tuple:
    """To each element of the slot's first matrix, and to its first scale."""
    slot, tokens = tl.cast(slot, tl.int64), tl.arange(0, C.chunk)
    matrix = scratch[0] + slot * (NUM_MATRICES * C.chunk**2) + (tokens[:, None] * C.chunk + tokens[None, :])
    return matrix, scratch[1] + slot * (NUM_SCALES * C.chunk)
