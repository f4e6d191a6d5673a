"""The recurrent layers in a verifying step, where a request has up to 16 new tokens and may keep only some.

A layer leaves its state as it is, and logs what each token would add. Once the drafts have been checked,
`commit` applies the part of every layer's log that is kept. So a rejection has nothing to undo.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import row_table
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode_recurrent import CONV_BLOCK, Conv, load_float32, softplus
from fusewright.llm.backends.cuda.token_table import MAX_ROWS, MAX_TOKENS, TokenTable, find_tile
from fusewright.llm.models.spec import GatedDeltaSpec, RecurrentSpec
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.ops.gated_delta_rule.chunks import MIN_LOG_DECAY, NORM_EPS, invert_unit_lower
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    dot,
    pdl_launch_dependents,
    pdl_wait,
    silu,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, mma_size
from fusewright.runtime.target import Target

COMMIT_COLUMNS = 32  # of a head's state, in one program


class Delta(NamedTuple):
    num_k_heads: int
    num_v_heads: int
    k_dim: int
    v_dim: int
    block: int  # the larger of the two, padded
    chunk: int
    precision: str  # of the matmuls among the new tokens
    state_precision: str  # of those with the state


class Log(NamedTuple):
    """Offsets in a token's float32 entry for one layer, which begins with the convolution's input."""

    keys: int  # unit vectors, for each value head
    updates: int  # δ, such that the token adds k δᵀ to the decayed state
    decays: int  # the log of the decay since the request's first token
    size: int
    token_stride: int


class RecurrentLayers:
    """Those of one spec, which share a log and one `commit`."""

    def __init__(
        self, spec: RecurrentSpec, rows: TokenTable, buffers: Buffers, max_requests: int, target: Target
    ) -> None:
        self._spec, self._rows, self._num_rows, self._max_requests = spec, rows, buffers.rows, max_requests
        self._use_pdl, runner = target.supports_pdl, rows.runner
        self._layers = [i for i, each in runner.model.spec.recurrent_layers.items() if each == spec]
        offsets = [4 * runner.allocator.state_offsets[index] for index in self._layers]
        self._layer_bytes = runner.upload(torch.tensor(offsets, device="cpu"))
        self._delta, sizes = None, (0, 0, 0)
        if isinstance(spec, GatedDeltaSpec):
            heads, dims = (spec.num_k_heads, spec.num_v_heads), (spec.k_head_dim, spec.v_head_dim)
            exact = target.float32_precision
            precisions = (exact, "tf32" if target.is_nvidia and runner.dtype.itemsize == 2 else exact)
            self._delta = Delta(*heads, *dims, mma_size(max(dims)), MAX_TOKENS.value, *precisions)
            sizes = (spec.num_v_heads * spec.k_head_dim, spec.v_size, spec.num_v_heads)
        ends = [cdiv(spec.conv_channels + sum(sizes[:i]), 16) * 16 + 16 * i for i in range(4)]
        self._layout = Log(*ends, token_stride=ends[-1] * len(self._layers))
        self._log = buffers.get(("log", spec), len(self._layers), ends[-1], dtype=torch.float32)

    def gated_delta(self, inputs: tuple[Tensor, ...], layer: GatedDelta, out: Tensor) -> None:
        delta = self._delta
        assert delta is not None
        launch = self._launcher(
            gated_delta_verify_kernel,
            delta.num_v_heads,
            layer,
            eps=layer.out_norm.eps,
            C=delta,
            num_warps=clamp(delta.block // 16, 1, 8),
        )
        weights = (layer.conv, layer.a_log, layer.dt_bias, layer.out_norm.weight)
        launch(*inputs, *weights, self._rows.table, self._log_of(layer), out)

    def short_conv(self, bcx: Tensor, layer: ShortConv, out: Tensor) -> None:
        launch = self._launcher(short_conv_verify_kernel, self._conv_blocks, layer)
        launch(bcx, layer.conv, layer.conv_bias, self._rows.table, self._log_of(layer), out)

    def commit(self) -> None:
        """After `TokenTable.accept`."""
        delta, columns, matrix_programs = self._delta, 0, 0
        if delta is not None:
            columns = min(COMMIT_COLUMNS, delta.block)
            matrix_programs = delta.num_v_heads * cdiv(delta.v_dim, columns)
        launch = Launch(
            commit_kernel,
            (matrix_programs + self._conv_blocks, self._max_requests, len(self._layers)),
            self._log.device,
            C=delta,
            COLUMNS=columns,
            MATRIX_PROGRAMS=matrix_programs,
            MATRICES=self._spec.matrix_elements,
            **self._common(),
        )
        launch(self._rows.table, self._log, self._layer_bytes)

    @property
    def _conv_blocks(self) -> int:
        return cdiv(self._spec.conv_channels, CONV_BLOCK.value)

    def _log_of(self, layer: GatedDelta | ShortConv) -> Tensor:
        return self._log[:, self._layers.index(layer.cache_index)]

    def _launcher(
        self, kernel: object, programs: int, layer: GatedDelta | ShortConv, **more: object
    ) -> Launch:
        layer_bytes = 4 * self._rows.runner.allocator.state_offsets[layer.cache_index]
        grid = (programs, self._max_requests)
        return Launch(kernel, grid, self._log.device, layer_bytes=layer_bytes, **self._common(), **more)

    def _common(self) -> dict[str, object]:
        return {
            "row_stride": self._rows.stride,
            "num_rows": self._num_rows,
            "CONV": Conv(self._spec.conv_channels, self._spec.conv_width),
            "LOG": self._layout,
            "USE_PDL": self._use_pdl,
            "launch_pdl": self._use_pdl,
        }


@triton.jit(do_not_specialize=["row_stride", "num_rows", "layer_bytes"])
def gated_delta_verify_kernel(
    qkv: Pointer, z: Pointer, b: Pointer, a: Pointer, conv: Pointer, a_log: Pointer, dt_bias: Pointer,
    norm_weight: Pointer, table: Pointer, log: Pointer, out: Pointer, row_stride: Scalar, num_rows: Scalar,
    layer_bytes: Scalar, eps: Scalar, CONV: Constants, LOG: Constants, C: Constants, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one value head of one request, as one chunk.

    With γ as the running sum of the log decay and D[i, j] = exp(γ[i] − γ[j]), the updates solve
    (I + β · tril(K Kᵀ ⊙ D, −1)) Δ = β · (V − exp(γ) · K S).
    The output is exp(γ) · Q S + tril(Q Kᵀ ⊙ D) Δ.
    """
    pdl_launch_dependents(USE_PDL)
    head, row = tl.program_id(0), find_tile(table, row_stride, num_rows, tl.program_id(1), MAX_TOKENS)
    if row == MAX_ROWS:
        _leave(USE_PDL)
        return
    start, count, source = _load_request(table + row.to(tl.int64) * row_stride, layer_bytes)
    GROUP: tl.constexpr = C.num_v_heads // C.num_k_heads
    t, d = tl.arange(0, MAX_TOKENS), tl.arange(0, C.block)
    i, j, mask_k, mask_v = t[:, None], t[None, :], (d < C.k_dim)[None, :], (d < C.v_dim)[None, :]
    cells = (head * C.k_dim + d[:, None]) * C.v_dim + d[None, :]
    state = tl.load(source + cells, mask=(d < C.k_dim)[:, None] & mask_v & (start > 0), other=0.0)
    ring = source + C.num_v_heads * C.k_dim * C.v_dim
    q_channels = head // GROUP * C.k_dim + d[None, :]
    k_channels = C.num_k_heads * C.k_dim + q_channels
    v_channels = 2 * C.num_k_heads * C.k_dim + head * C.v_dim + d[None, :]
    q_taps = _load_taps(conv, ring, q_channels, mask_k, start, CONV)
    k_taps = _load_taps(conv, ring, k_channels, mask_k, start, CONV)
    v_taps = _load_taps(conv, ring, v_channels, mask_v, start, CONV)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    scale = load_float32(norm_weight + d[None, :], mask_v)

    pdl_wait(USE_PDL)
    heads, is_token = (row + t) * C.num_v_heads + head, i < count
    inputs, entries = qkv + (row + i) * CONV.channels, log + (row + i).to(tl.int64) * LOG.token_stride
    q, raw_q = _convolve(q_taps, inputs + q_channels, mask_k & is_token, CONV.channels, 0)
    k, raw_k = _convolve(k_taps, inputs + k_channels, mask_k & is_token, CONV.channels, 0)
    v, raw_v = _convolve(v_taps, inputs + v_channels, mask_v & is_token, CONV.channels, 0)
    gate = load_float32(z + heads[:, None] * C.v_dim + d[None, :], mask_v & is_token)
    beta = tl.where(t < count, tl.sigmoid(load_float32(b + heads, t < count)), 0.0)[:, None]
    decay = tl.cumsum(
        tl.maximum(-rate * softplus(load_float32(a + heads, t < count) + bias), MIN_LOG_DECAY), 0
    )
    q, k, v = _normalize(silu(q)) * C.k_dim**-0.5, _normalize(silu(k)), silu(v)

    spans = tl.exp(tl.where(i >= j, decay[:, None] - decay[None, :], float("-inf")))
    gram = tl.where(i > j, dot(k, tl.trans(k), None, C.precision) * spans * beta, 0.0)
    scores = dot(q, tl.trans(k), None, C.precision) * spans
    from_start = tl.exp(decay)[:, None]
    unpredicted = beta * (v - from_start * dot(k, state, None, C.state_precision))
    y = from_start * dot(q, state, None, C.state_precision)
    updates = dot(invert_unit_lower(gram, C), unpredicted, None, C.precision)
    y = dot(scores, updates, y, C.precision)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / C.v_dim + eps) * scale * silu(gate)
    tl.store(out + heads[:, None] * C.v_dim + d[None, :], y, mask=mask_v & is_token)

    # The first of the value heads that share q and k logs their inputs.
    tl.store(entries + q_channels, raw_q, mask=mask_k & is_token & (head % GROUP == 0))
    tl.store(entries + k_channels, raw_k, mask=mask_k & is_token & (head % GROUP == 0))
    tl.store(entries + v_channels, raw_v, mask=mask_v & is_token)
    tl.store(entries + LOG.keys + head * C.k_dim + d[None, :], k, mask=mask_k & is_token)
    tl.store(entries + LOG.updates + head * C.v_dim + d[None, :], updates, mask=mask_v & is_token)
    tl.store(entries + LOG.decays + head, decay[:, None], mask=is_token)


@triton.jit(do_not_specialize=["row_stride", "num_rows", "layer_bytes"])
def short_conv_verify_kernel(
    bcx: Pointer, conv: Pointer, bias: Pointer, table: Pointer, log: Pointer, out: Pointer,
    row_stride: Scalar, num_rows: Scalar, layer_bytes: Scalar, CONV: Constants, LOG: Constants,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    row = find_tile(table, row_stride, num_rows, tl.program_id(1), MAX_TOKENS)
    if row == MAX_ROWS:
        _leave(USE_PDL)
        return
    start, count, ring = _load_request(table + row.to(tl.int64) * row_stride, layer_bytes)
    channels, i = (
        tl.program_id(0) * CONV_BLOCK + tl.arange(0, CONV_BLOCK)[None, :],
        tl.arange(0, MAX_TOKENS)[:, None],
    )
    taps = _load_taps(conv, ring, channels, channels < CONV.channels, start, CONV)
    offset = 0.0 if bias is None else load_float32(bias + channels, channels < CONV.channels)
    pdl_wait(USE_PDL)
    inputs, mask = bcx + 3 * (row + i) * CONV.channels + channels, (channels < CONV.channels) & (i < count)
    y, raw = _convolve(taps, inputs, mask, 3 * CONV.channels, 2 * CONV.channels)
    y = load_float32(inputs + CONV.channels, mask) * (y + offset)
    tl.store(out + (row + i) * CONV.channels + channels, y, mask=mask)
    tl.store(log + (row + i).to(tl.int64) * LOG.token_stride + channels, raw, mask=mask)


@triton.jit(do_not_specialize=["row_stride", "num_rows"])
def commit_kernel(
    table: Pointer, log: Pointer, layer_bytes: Pointer, row_stride: Scalar, num_rows: Scalar, CONV: Constants,
    LOG: Constants, C: Constants, COLUMNS: tl.constexpr, MATRIX_PROGRAMS: tl.constexpr,
    MATRICES: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program advances a part of one layer's state: some columns of a head, or channels of the ring."""
    pdl_launch_dependents(USE_PDL)
    part, row = tl.program_id(0), find_tile(table, row_stride, num_rows, tl.program_id(1), MAX_TOKENS)
    if row == MAX_ROWS:
        _leave(USE_PDL)
        return
    table += row.to(tl.int64) * row_stride
    offset = tl.load(layer_bytes + tl.program_id(2))
    start, _, source = _load_request(table, offset)
    pdl_wait(USE_PDL)
    kept = tl.load(table + row_table.KEPT).to(tl.int32)
    target = row_table.state_at(table, start + kept, offset)
    log += row.to(tl.int64) * LOG.token_stride + tl.program_id(2) * LOG.size
    if part >= MATRIX_PROGRAMS:
        channels = (part - MATRIX_PROGRAMS) * CONV_BLOCK + tl.arange(0, CONV_BLOCK)
        for back in tl.static_range(1, CONV.width):
            position, mask = start + kept - back, (channels < CONV.channels) & (start + kept >= back)
            slot = MATRICES + position % CONV.width * CONV.channels + channels
            old = tl.load(source + slot, mask=mask & (back > kept))
            new = tl.load(log + (kept - back) * LOG.token_stride + channels, mask=mask & (back <= kept))
            tl.store(target + slot, tl.where(back > kept, old, new), mask=mask)
    elif MATRIX_PROGRAMS > 0:
        _commit_matrix(source, target, log, part, start > 0, kept, COLUMNS, LOG, C)


@triton.jit
def _commit_matrix(
    source: Pointer, target: Pointer, log: Pointer, part: Scalar, has_state: Scalar, kept: Scalar,
    COLUMNS: tl.constexpr, LOG: Constants, C: Constants,
) -> None:  # fmt: skip
    PER_HEAD: tl.constexpr = (C.v_dim + COLUMNS - 1) // COLUMNS
    head, columns = part // PER_HEAD, part % PER_HEAD * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    d, t = tl.arange(0, C.block), tl.arange(0, MAX_TOKENS)[:, None]
    cells, mask = (
        (head * C.k_dim + d[:, None]) * C.v_dim + columns,
        (d < C.k_dim)[:, None] & (columns < C.v_dim),
    )
    state, entries = tl.load(source + cells, mask=mask & has_state, other=0.0), log + t * LOG.token_stride
    keys = load_float32(entries + LOG.keys + head * C.k_dim + d[None, :], (t < kept) & (d < C.k_dim)[None, :])
    updates = load_float32(entries + LOG.updates + head * C.v_dim + columns, (t < kept) & (columns < C.v_dim))
    total = tl.load(log + (kept - 1) * LOG.token_stride + LOG.decays + head)
    updates *= tl.exp(total - load_float32(entries + LOG.decays + head, t < kept))
    tl.store(target + cells, dot(tl.trans(keys), updates, state * tl.exp(total), C.precision), mask=mask)


@triton.jit
def _leave(USE_PDL: tl.constexpr) -> None:
    """Of a program with no request. In a step with none at all, some program must still wait."""
    if tl.program_id(1) == 0:
        pdl_wait(USE_PDL)


@triton.jit
def _load_request(row: Pointer, layer_bytes: Scalar) -> tl.tuple:
    """Its first position, its number of tokens, and the layer's state before them."""
    start, count = tl.load(row + row_table.START).to(tl.int32), tl.load(row + row_table.COUNT).to(tl.int32)
    return start, count, row_table.state_at(row, start, layer_bytes)


@triton.jit
def _load_taps(
    weight: Pointer, ring: Pointer, channels: Block, mask: Block, start: Scalar, CONV: Constants
) -> tl.tuple:
    """What the inputs before `start` add to each token's sum, and the weights, the latest input's first."""
    i = tl.arange(0, MAX_TOKENS)[:, None]
    total = tl.zeros((MAX_TOKENS, channels.shape[1]), tl.float32)
    weights: tl.tuple = ()
    for back in tl.static_range(CONV.width):
        weights += (load_float32(weight + channels * CONV.width + (CONV.width - 1 - back), mask),)
        if back > 0:
            slots, is_old = (start + i - back) % CONV.width, (i < back) & (start + i >= back)
            total += weights[back] * load_float32(ring + slots * CONV.channels + channels, mask & is_old)
    return total, weights


@triton.jit
def _convolve(
    taps: tl.tuple, inputs: Pointer, mask: Block, STRIDE: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tuple:
    """Each token's sum, and its own input. That is multiplied by the number FACTOR places on, unless 0."""
    total, weights = taps
    i = tl.arange(0, MAX_TOKENS)[:, None]
    for back in tl.static_range(len(weights) - 1, -1, -1):
        x = load_float32(inputs - back * STRIDE, mask & (i >= back))
        if FACTOR:
            x *= load_float32(inputs - back * STRIDE + FACTOR, mask & (i >= back))
        total += weights[back] * x
    return total, x


@triton.jit
def _normalize(x: Block) -> Block:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + NORM_EPS)
