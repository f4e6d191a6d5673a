"""The MTP head's input, and the entries that a decode step adds to its cache. See `backends/mtp.py`.

An entry needs only `fc` and the key and value projections, which are a seventh of the head's weights. Every
row of a verifying step makes one from the token that it drew. Later steps overwrite the rejected ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends import paged_kv
from fusewright.llm.backends.cuda import decode_attention
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode_attention import (
    key_pointer,
    load_norm_weight,
    load_pair,
    norm_rope,
)
from fusewright.llm.backends.cuda.heads import Heads
from fusewright.llm.backends.cuda.projections.decode import DecodeProjections
from fusewright.llm.backends.cuda.row_table import PAGES, POSITION, STEP, Rows, as_pointer
from fusewright.llm.models.spec import RopeSpec
from fusewright.llm.models.weights import Attention
from fusewright.runtime.language import (
    Block,
    Constants,
    Pointer,
    Scalar,
    norm_scale,
    pdl_launch_dependents,
    pdl_wait,
)
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import clamp, next_power_of_2

HIDDEN_ROWS = tl.constexpr(paged_kv.HIDDEN_ROWS)


class Config(NamedTuple):
    size: int
    block: int  # `size`, padded
    eps: float
    norm_offset: float
    page_size: int
    num_groups: int  # of layers, in the page table
    hidden_offset: int  # see `PagedKV.hidden_view`
    is_drafting: bool
    use_pdl: bool


class HeadSteps:
    """The launches that are particular to the head."""

    def __init__(self, rows: Rows, buffers: Buffers, projections: DecodeProjections) -> None:
        assert rows.runner.model.mtp is not None
        self._head, self._kv = rows.runner.model.mtp, rows.runner.allocator
        self._rows, self._buffers, self._projections = rows, buffers, projections
        self._residual = buffers.get("mtp_hidden", rows.runner.model.spec.hidden_size)

    def draft_inputs(self, embedded: Tensor) -> Tensor:
        """The head's residual, which still holds its last output."""
        self._project((None, embedded), self._residual, is_drafting=True)
        return self._residual

    def record(
        self, embedding: tuple[Tensor | None, Tensor], x: Tensor, cos_sin: Callable[[RopeSpec], Tensor]
    ) -> None:
        """After the model's sampler, which has advanced each row and left its token."""
        attention, projections = self._head.model.layers[0].mixer, self._projections
        assert isinstance(attention, Attention)
        spec, slot, (_, k, v) = (
            attention.spec,
            self._kv.slots[attention.cache_index],
            self._buffers.inputs(attention),
        )
        self._project(embedding, x, is_drafting=False)
        projections.linears(self._residual, attention.norm, attention.inputs[1:], (k, v))
        launch = Launch(
            mtp_append_kernel,
            (spec.num_kv_heads, len(x)),
            x.device,
            row_stride=self._rows.stride,
            page_group=slot.group,
            layer_offset=slot.offset,
            C=decode_attention.config(spec, 1, self._kv, projections.target),
            HEADS=Heads.of(attention),
            num_warps=1,
            launch_pdl=projections.use_pdl,
        )
        launch(k, v, attention.k_norm, cos_sin(spec.rope), self._rows.table)

    def _project(self, embedding: tuple[Tensor | None, Tensor], x: Tensor, *, is_drafting: bool) -> None:
        head, kv, projections, (num_rows, size) = self._head, self._kv, self._projections, x.shape
        norm, layout = projections.model.norm, (kv.page_size, len(kv.windows), kv.hidden_offset)
        config = Config(
            size, next_power_of_2(size), norm.eps, norm.offset, *layout, is_drafting, projections.use_pdl
        )
        options = {"num_warps": clamp(config.block // 256, 1, 16), "launch_pdl": config.use_pdl}
        launch = Launch(
            mtp_inputs_kernel, (num_rows,), x.device, row_stride=self._rows.stride, C=config, **options
        )
        joined = self._buffers.get("mtp_inputs", 2 * size)
        launch(
            *embedding,
            x,
            self._rows.table,
            norm.weight,
            head.embedding_norm.weight,
            head.hidden_norm.weight,
            joined,
        )
        projections.linears(joined, None, [head.fc], [self._residual])


@triton.jit(do_not_specialize=["row_stride"])
def mtp_inputs_kernel(
    tokens: Pointer, embedding: Pointer, x: Pointer, table: Pointer, final_norm: Pointer,
    embedding_norm: Pointer, hidden_norm: Pointer, out: Pointer, row_stride: Scalar, C: Constants,
) -> None:  # fmt: skip
    """Both halves of `fc`'s input. The model's step leaves h in its page, for the first draft to read."""
    pdl_launch_dependents(C.use_pdl)
    index, n = tl.program_id(0).to(tl.int64), tl.arange(0, C.block)
    row, mask = table + index * row_stride, n < C.size
    final_scale = tl.load(final_norm + n, mask=mask)
    scales = tl.load(embedding_norm + n, mask=mask), tl.load(hidden_norm + n, mask=mask)
    pdl_wait(C.use_pdl)
    position = tl.load(row + POSITION) - (0 if C.is_drafting else 1)
    if position < 0:  # a vacant row
        return
    token = index if tokens is None else tl.load(tokens + index)
    embedded = tl.load(embedding + token * C.size + n, mask=mask, other=0.0)
    hidden = _norm(tl.load(x + index * C.size + n, mask=mask, other=0.0), final_scale, C)
    page = tl.load(row + PAGES + position // C.page_size * C.num_groups)
    kept = as_pointer(page, x.dtype.element_ty) + C.hidden_offset + position % HIDDEN_ROWS * C.size
    if not C.is_drafting:
        tl.store(kept + n, hidden, mask=mask)
    elif tl.load(row + STEP) == 0:
        hidden = tl.load(kept + n, mask=mask, other=0.0)
    tl.store(out + 2 * index * C.size + n, _norm(embedded, scales[0], C), mask=mask)
    tl.store(out + (2 * index + 1) * C.size + n, _norm(hidden, scales[1], C), mask=mask)


@triton.jit(do_not_specialize=["row_stride", "page_group", "layer_offset"])
def mtp_append_kernel(
    k: Pointer, v: Pointer, k_norm: Pointer, cos_sin: Pointer, table: Pointer, row_stride: Scalar,
    page_group: Scalar, layer_offset: Scalar, C: Constants, HEADS: Constants,
) -> None:  # fmt: skip
    """One KV head's norm, RoPE and cache write, at the position that its row has just left."""
    kv_head, row, d = tl.program_id(0), tl.program_id(1), tl.arange(0, C.block_d)[None, :]
    weight = load_norm_weight(k_norm, d, C, HEADS)
    pdl_wait(C.use_pdl)
    table += row.to(tl.int64) * row_stride
    position = tl.load(table + POSITION).to(tl.int32) - 1
    if position < 0:
        return
    offset, mask = (row * C.num_kv_heads + kv_head) * C.head_dim, d < C.head_dim
    cos = tl.load(cos_sin + 2 * row * HEADS.rotary_dim + d, mask=d < HEADS.rotary_dim, other=1.0)
    sin = tl.load(cos_sin + (2 * row + 1) * HEADS.rotary_dim + d, mask=d < HEADS.rotary_dim, other=0.0)
    key = norm_rope(load_pair(k + offset, d, mask, HEADS), weight, cos, sin, d, k_norm is not None, C, HEADS)
    pages, head_offset = (
        table + PAGES + page_group,
        (layer_offset + kv_head * C.head_dim) * C.page_size,
    )
    slot = key_pointer(k, pages, head_offset, position, C) + position % C.page_size * C.head_dim + d
    tl.store(slot, key, mask=mask)
    tl.store(slot + C.num_kv_heads * C.page_size * C.head_dim, tl.load(v + offset + d, mask=mask), mask=mask)


@triton.jit
def _norm(x: Block, weight: Block, C: Constants) -> Block:
    y = x.to(tl.float32)
    return (y * tl.rsqrt(tl.sum(y * y) / C.size + C.eps) * norm_scale(weight, C.norm_offset)).to(x.dtype)
