"""The recurrent layers of a packed prefill batch: one launch for a short convolution, four for a delta layer.

The kernels are in `prefill_recurrent_kernels.py`, which describes the tables that are built here.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusewright.llm.backends.cuda import prefill_recurrent_kernels as kernels
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import GatedDeltaSpec, RecurrentSpec, ShortConvSpec
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.ops.gated_delta_rule import chunks
from fusewright.ops.short_conv import kernels as conv
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import target_of

NORM_ELEMENTS = 2048  # in one program of the gated norm


class Capacity(NamedTuple):
    """Of tables whose sizes are fixed, for a graph. Their spare records are empty."""

    items: int
    stops: int


class RecurrentPrefill:
    """Layers that are alike share their launches and their buffers, so a result lasts until the next call."""

    def __init__(
        self,
        runner: TorchRunner,
        items: Sequence[WorkItem],
        buffers: Buffers,
        capacity: Capacity | None = None,
    ) -> None:
        kv = runner.allocator
        self._buffers, self._device, self._capacity = buffers, runner.device, capacity
        self._chunk = chunks.chunk_size(runner.dtype)
        # Each layer's offset is a tensor, and not a scalar argument, so that layers can share launches.
        offsets = [word for at in kv.state_offsets.values() for word in (at * kv.state_dtype.itemsize, 0)]
        tables = (*self._tables(items), offsets)
        self._words = words = runner.upload(torch.from_numpy(np.concatenate(tables, dtype=np.int64)))
        self._items, self._stops, self._tiles, self._chunks, layers = words.split(list(map(len, tables)))
        self._layer_offsets = dict(zip(kv.state_offsets, layers.view(-1, 2).unbind(), strict=True))
        self._plans: dict[object, Callable[..., Tensor]] = {}

    def replace_items(self, runner: TorchRunner, items: Sequence[WorkItem]) -> None:
        """With a capacity, which they must fit."""
        words = np.concatenate(self._tables(items), dtype=np.int64)
        self._words[: len(words)] = runner.upload(torch.from_numpy(words))

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        if (run := self._plans.get(key := (layer.spec, layer.out_norm.eps))) is None:
            run = self._plans[key] = self._plan_gated_delta(*key)
        return run(qkv, z, b, a, layer)

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        if (run := self._plans.get(layer.spec)) is None:
            run = self._plans[layer.spec] = self._plan_conv(layer.spec)
        return run(bcx, layer.conv, layer.conv_bias, self._layer_offsets[layer.cache_index])

    def _tables(self, work: Sequence[WorkItem]) -> Sequence[list[int]]:
        tables = build_tables(work, self._chunk)
        if (capacity := self._capacity) is None:
            return tables
        rows = self._buffers.rows
        empty = (
            [0] * kernels.ITEM_WORDS.value * capacity.items,
            [0] * kernels.STOP_WORDS.value * capacity.stops,
            [0, 1, 0, 0] * (rows // conv.BLOCK_TOKENS + capacity.items),  # a first tile would write rings
            [0] * kernels.CHUNK_WORDS.value * (rows // self._chunk + capacity.stops),
        )
        return [table + spare[len(table) :] for table, spare in zip(tables, empty, strict=True)]

    def _plan_conv(self, spec: RecurrentSpec) -> Callable[..., Tensor]:
        is_gated = isinstance(spec, ShortConvSpec)
        config = conv.Config(spec.conv_channels, spec.conv_width, silu=not is_gated)
        launch = Launch(
            kernels.packed_conv_kernel,
            (cdiv(config.channels, config.block_c), len(self._tiles) // kernels.TILE_WORDS.value),
            self._device,
            RING_OFFSET=spec.matrix_elements,
            IS_GATED=is_gated,
            C=config,
        )
        out, tables = self._buffers.get("convolved", config.channels), (self._tiles, self._items, self._stops)

        def run(x: Tensor, weight: Tensor, bias: Tensor | None, layer_offset: Tensor) -> Tensor:
            launch(x, weight, bias, *tables, layer_offset, out)
            return out

        return run

    def _plan_gated_delta(self, spec: GatedDeltaSpec, eps: float) -> Callable[..., Tensor]:
        buffers, device, heads = self._buffers, self._device, spec.num_v_heads
        config = chunks.config(
            spec.num_k_heads, heads, spec.k_head_dim, spec.v_head_dim, buffers.dtype, target_of(device)
        )
        chunk_table, items, stops, offsets = self._chunks, self._items, self._stops, self._layer_offsets
        num_chunks = len(chunk_table) // kernels.CHUNK_WORDS.value
        num_items = len(items) // kernels.ITEM_WORDS.value
        num_slots, block = buffers.rows * heads, NORM_ELEMENTS // config.block_v
        convolve = self._plan_conv(spec)
        prepare = Launch(kernels.packed_prepare_kernel, (heads, num_chunks), device, C=config)
        scan = Launch(kernels.packed_scan_kernel, (config.scan_programs, num_items), device, C=config)
        norm = Launch(
            kernels.gated_norm_kernel, (cdiv(num_slots, block),), device,
            num_slots=num_slots, eps=eps, BLOCK=block, C=config,
        )  # fmt: skip
        scratch = tuple(
            torch.empty(num_chunks, heads, size, dtype=dtype, device=device)
            for size, dtype in chunks.scratch_layout(config, buffers.dtype)
        )
        out = buffers.get("delta_out", spec.v_size)

        def run(qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
            qkv = convolve(qkv, layer.conv, None, offset := offsets[layer.cache_index])
            prepare(qkv, b, a, layer.a_log, layer.dt_bias, chunk_table, scratch)
            scan(qkv, scratch, items, stops, offset, out)
            norm(out, z, layer.out_norm.weight)
            return out

        return run


def build_tables(work: Sequence[WorkItem], chunk: int) -> tuple[list[int], ...]:
    """The words of the items, the stops, the tiles and the chunks."""
    items, stops, tiles, pieces = list[int](), list[int](), list[int](), list[int]()
    row = 0
    for index, item in enumerate(work):
        for token in range(0, item.count, conv.BLOCK_TOKENS):
            tiles += row, token, item.count, index
        state_at, first = item.request.pages.state_at, row
        items += row, item.start, len(pieces) // kernels.CHUNK_WORDS.value, len(stops)
        for position, state in (*item.snapshots, (item.end, state_at(item.end))):
            end = row + position - item.start
            for chunk_row in range(first, end, chunk):
                pieces += chunk_row, end
            stops += end, state.data_ptr()
            first = end
        items += len(stops), state_at(item.start).data_ptr()
        row += item.count
    return items, stops, tiles, pieces
