"""The gated delta rule in a verifying step, token by token in float32, from what `verify_conv` has logged."""

import triton
import triton.language as tl

from fusewright.llm.backends.cuda.decode_recurrent import load_float32
from fusewright.llm.backends.cuda.row_table import COUNT, KEPT, START, state_at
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

COLUMNS = tl.constexpr(8)  # of a head's state, in one warp
UNROLL = tl.constexpr(4)  # tokens that are loaded together
COMMIT_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["row_stride", "num_rows", "layer_bytes"])
def delta_verify_kernel(
    table: Pointer, log: Pointer, out: Pointer, row_stride: Scalar, num_rows: Scalar, layer_bytes: Scalar,
    LOG: Constants, C: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A state's columns are independent. So a program is one warp, and no sum needs a barrier."""
    pdl_launch_dependents(USE_PDL)
    head, row = tl.program_id(1), find_tile(table, row_stride, num_rows, tl.program_id(2), MAX_TOKENS)
    if row == MAX_ROWS:
        if tl.program_id(2) == 0:  # a step with no rows, as in warm-up
            pdl_wait(USE_PDL)
        return
    table += row.to(tl.int64) * row_stride
    start, count = tl.load(table + START), tl.load(table + COUNT).to(tl.int32)
    d, columns = tl.arange(0, C.block)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask_k, mask_v, values = d < C.k_dim, columns < C.v_dim, head * C.v_dim + columns
    source = state_at(table, start, layer_bytes) + (head * C.k_dim + d) * C.v_dim + columns
    state = tl.load(source, mask=mask_k & mask_v & (start > 0), other=0.0)
    K_SIZE: tl.constexpr = C.num_k_heads * C.k_dim
    keys = _keys(head, d, LOG, C)

    pdl_wait(USE_PDL)
    for first in range(0, count, UNROLL):
        tokens: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            entry = log + (row + tl.minimum(first + i, count - 1)).to(tl.int64) * LOG.token_stride
            q, k = load_float32(entry + keys - K_SIZE, mask_k), load_float32(entry + keys, mask_k)
            v, gates = (
                load_float32(entry + LOG.qkv + 2 * K_SIZE + values, mask_v),
                entry + LOG.gates + 2 * head,
            )
            tokens += ((q, k, v, tl.load(gates), tl.load(gates + 1)),)
        for i in tl.static_range(UNROLL):
            q, k, v, alpha, beta = tokens[i]
            update = beta * (v - alpha * tl.sum(state * k, 0, keep_dims=True))
            state = alpha * state + k * update
            token, mask = (row + first + i).to(tl.int64), mask_v & (first + i < count)
            tl.store(
                out + token * (C.num_v_heads * C.v_dim) + values,
                tl.sum(state * q, 0, keep_dims=True),
                mask=mask,
            )
            tl.store(log + token * LOG.token_stride + LOG.updates + values, update, mask=mask)


@triton.jit
def delta_norm_kernel(
    x: Pointer, z: Pointer, weight: Pointer, out: Pointer, C: Constants, USE_PDL: tl.constexpr
) -> None:
    """`rms_norm(x) · silu(z)`, for one value head of one token."""
    pdl_launch_dependents(USE_PDL)
    d = tl.arange(0, C.block)
    offsets, mask = tl.program_id(0) * C.v_dim + d, d < C.v_dim
    scale = load_float32(weight + d, mask)
    pdl_wait(USE_PDL)
    y, gate = load_float32(x + offsets, mask), load_float32(z + offsets, mask)
    tl.store(out + offsets, y * tl.rsqrt(tl.sum(y * y) / C.v_dim + C.eps) * scale * silu(gate), mask=mask)


@triton.jit(do_not_specialize=["row_stride", "num_rows"])
def commit_delta_kernel(
    table: Pointer, log: Pointer, layer_bytes: Pointer, row_stride: Scalar, num_rows: Scalar, LOG: Constants,
    C: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves some rows of one head's state as after a request's last kept token."""
    pdl_launch_dependents(USE_PDL)
    layer, row = tl.program_id(1), find_tile(table, row_stride, num_rows, tl.program_id(2), MAX_TOKENS)
    pdl_wait(USE_PDL)
    if row == MAX_ROWS:
        return
    table += row.to(tl.int64) * row_stride
    start, kept = tl.load(table + START), tl.load(table + KEPT)
    PER_HEAD: tl.constexpr = (C.k_dim + COMMIT_ROWS - 1) // COMMIT_ROWS
    head, columns = tl.program_id(0) // PER_HEAD, tl.arange(0, C.block)[None, :]
    d = tl.program_id(0) % PER_HEAD * COMMIT_ROWS + tl.arange(0, COMMIT_ROWS)[:, None]
    cells, mask_k, mask_v = (head * C.k_dim + d) * C.v_dim + columns, d < C.k_dim, columns < C.v_dim
    source = state_at(table, start, tl.load(layer_bytes + layer))
    state = tl.load(source + cells, mask=mask_k & mask_v & (start > 0), other=0.0)
    for token in range(row, row + kept.to(tl.int32)):
        entry = log + tl.cast(token, tl.int64) * LOG.token_stride + layer * LOG.size
        k = load_float32(entry + _keys(head, d, LOG, C), mask_k)
        update = load_float32(entry + LOG.updates + head * C.v_dim + columns, mask_v)
        state = tl.load(entry + LOG.gates + 2 * head) * state + k * update
    target = state_at(table, start + kept, tl.load(layer_bytes + layer))
    tl.store(target + cells, state, mask=mask_k & mask_v)


@triton.jit
def _keys(head: Scalar, d: Block, LOG: Constants, C: Constants) -> Block:
    """Where an entry has the key that a value head reads."""
    return LOG.qkv + (C.num_k_heads + head // (C.num_v_heads // C.num_k_heads)) * C.k_dim + d
