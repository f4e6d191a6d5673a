"""Device code that the forward, dq and dk/dv kernels share: scheduling, loop bounds, tile loads and masking.

A program holds one block of the outer side (queries, or keys in the dk/dv kernel) and loops over tiles of
the inner side. Under causal, sliding-window and varlen masking each outer row attends to one contiguous range
of inner rows, whose start and stop are non-decreasing from row to row. So a program visits only the tiles
from its first row's start to its last row's stop, and masks only the tiles at either boundary.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.ops.common.activations import tanh_with_grad
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, Strides

LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)  # the initial row_max; -inf would give inf - inf
# Lengths and whatever is derived from them, so that a new length does not recompile.
DO_NOT_SPECIALIZE = (
    "seqlen_q", "seqlen_k", "window_left", "window_right", "batch_heads", "swizzle", "dropout_threshold",
)  # fmt: skip


class KernelConfig(NamedTuple):
    block_m: int  # queries per tile
    block_n: int  # keys per tile
    num_heads: int
    group_size: int  # query heads per KV head
    head_dim: int
    block_d: int  # head_dim, padded to a power of two
    vector_size: int  # divides every stride
    precision: str
    softcap_mode: str  # "none", "fast" or "exact"
    fold_scale: bool  # whether the scale is folded into exp2, which saves two operations per score
    per_query_mask: bool  # whether the attention mask has a row for each query
    use_tma: bool  # whether tiles are loaded through TMA descriptors, and matmuls are asynchronous


@triton.jit
def schedule(num_blocks: Scalar, batch_heads: Scalar, swizzle: Scalar) -> tl.tuple:
    """This program's flat (batch, head) index and block index.

    Heads run in sections of `swizzle`, as many as fit in L2. Within a section, low block indices start first.
    """
    section, index = tl.program_id(0) // (swizzle * num_blocks), tl.program_id(0) % (swizzle * num_blocks)
    section_size = tl.minimum(swizzle, batch_heads - section * swizzle)
    return section * swizzle + index % section_size, index // section_size


@triton.jit
def _attended_range(rows: Block, band: tl.tuple, seq_bounds: Pointer) -> tl.tuple:
    """The start and stop of the inner rows that each of these outer rows attends to."""
    outer_len, inner_len, left, right = band
    rows = tl.minimum(rows, outer_len - 1)
    diagonal = rows + (inner_len - outer_len)
    start, stop = tl.maximum(diagonal - left, 0), tl.minimum(diagonal + right + 1, inner_len)
    if seq_bounds is not None:
        start = tl.maximum(start, tl.load(seq_bounds + 2 * rows))
        stop = tl.minimum(stop, tl.load(seq_bounds + 2 * rows + 1))
    return start, stop


@triton.jit
def loop_bounds(
    first_row: Scalar, band: tl.tuple, seq_bounds: Pointer, OUTER: tl.constexpr, INNER: tl.constexpr
) -> tl.tuple:
    """For a block of OUTER rows: where its first tile of INNER rows starts, the tile count, and `limits`.

    `band` is (outer length, inner length, left window, right window). `limits` is for `mask_boundary`.
    """
    min_start, min_stop = _attended_range(first_row, band, seq_bounds)
    max_start, max_stop = _attended_range(first_row + OUTER - 1, band, seq_bounds)
    loop_start = min_start // 16 * 16
    # At least one: if the loop may be skipped, ptxas serialises the matmuls.
    num_tiles = tl.cdiv(tl.maximum(max_stop - loop_start, 1), INNER)
    tl.assume(num_tiles > 0)
    row_start, row_stop = _attended_range(first_row + tl.arange(0, OUTER), band, seq_bounds)
    return loop_start, num_tiles, (max_start, min_stop, row_start, row_stop)


@triton.jit
def mask_boundary(scores: Block, tile_start: Scalar, limits: tl.tuple) -> Block:
    """Apply causal, sliding-window and varlen masking, unless every row attends to the whole tile."""
    max_start, min_stop, row_start, row_stop = limits
    if (tile_start < max_start) | (tile_start + scores.shape[1] > min_stop):
        columns = tl.arange(0, scores.shape[1])[None, :]
        visible = (columns >= (row_start - tile_start)[:, None]) & (
            columns < (row_stop - tile_start)[:, None]
        )
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def _tile_pointers(
    x: Pointer, strides: Strides, coords: tl.tuple, seqlen: Scalar, ROWS: tl.constexpr, CFG: Constants
) -> tl.tuple:
    b, h, start = coords
    stride_b, stride_h, stride_row = strides
    rows, d = tl.arange(0, ROWS), tl.arange(0, CFG.block_d)[None, :]
    base = b.to(tl.int64) * stride_b + h.to(tl.int64) * stride_h + tl.cast(start, tl.int64) * stride_row
    mask = (rows < seqlen - start)[:, None]
    if CFG.head_dim < CFG.block_d:
        mask &= d < CFG.head_dim
    x += tl.multiple_of(base, CFG.vector_size)
    return x + (tl.multiple_of(rows * stride_row, CFG.vector_size)[:, None] + d), mask


@triton.jit
def load_rows(
    x: Pointer, strides: Strides, coords: tl.tuple, seqlen: Scalar, ROWS: tl.constexpr, CFG: Constants
) -> Block:
    """ROWS rows of one head, from `coords` = (batch, head, first row). Out-of-bounds elements are zero."""
    pointers, mask = _tile_pointers(x, strides, coords, seqlen, ROWS, CFG)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def load_tile(
    x: Pointer, strides: Strides, coords: tl.tuple, seqlen: Scalar, ROWS: tl.constexpr, CFG: Constants
) -> Block:
    """`load_rows` for a matmul operand, which may be a TMA descriptor."""
    if CFG.use_tma:
        b, h, start = coords
        return x.load([b, h, start, 0]).reshape(ROWS, CFG.block_d)
    else:
        return load_rows(x, strides, coords, seqlen, ROWS, CFG)


@triton.jit
def store_rows(
    x: Pointer, strides: Strides, coords: tl.tuple, seqlen: Scalar, rows: Block, CFG: Constants
) -> None:
    pointers, mask = _tile_pointers(x, strides, coords, seqlen, rows.shape[0], CFG)
    tl.store(pointers, rows, mask=mask)


@triton.jit
def score_mod(
    qk: Block, scale: Scalar, softcap: Scalar, attn_mask: Pointer, mask_layout: tl.tuple, index: tl.tuple,
    seqlen_q: Scalar, CFG: Constants,
) -> tl.tuple:  # fmt: skip
    """Apply the scale, the softcap and `attn_mask`. Also returns the softcap's derivative.

    `index` is (batch, head, queries, keys).
    """
    scores, dsoftcap = qk, 1.0
    if CFG.softcap_mode == "exact":
        scores, dsoftcap = tanh_with_grad(scores * (scale / softcap))
        scores *= softcap
    elif CFG.softcap_mode == "fast":  # absolute error 1e-7 · softcap
        scores = 1 - 2 / (1 + tl.exp2(scores * (2 * LOG2_E * scale / softcap)))
        scores, dsoftcap = scores * softcap, 1 - scores * scores
    elif not CFG.fold_scale:
        scores *= scale
    if attn_mask is not None:
        b, h, m, n = index
        stride_b, stride_h, stride_m, stride_n, seqlen_k = mask_layout
        attn_mask += b.to(tl.int64) * stride_b + h.to(tl.int64) * stride_h + n.to(tl.int64) * stride_n
        if CFG.per_query_mask:
            bias = tl.load(
                attn_mask + m.to(tl.int64) * stride_m, mask=(m < seqlen_q) & (n < seqlen_k), other=0
            )
        else:
            bias = tl.load(attn_mask, mask=n < seqlen_k, other=0)
        if bias.dtype.is_floating():
            scores += bias.to(tl.float32)
        else:
            scores = tl.where(bias != 0, scores, float("-inf"))
    return scores, dsoftcap
