"""A short prefill as one CUDA graph. Launch by launch, the host would take longer than the GPU.

Each graph has a fixed number of rows, and tables of fixed sizes. Spare rows are computed and never read, and
spare records are empty. The GEMMs are those of a decode step with as many rows.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import prefill_attention
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.graph import LaunchGraph
from fusewright.llm.backends.cuda.prefill import PrefillAttention, PrefillPlan, Table
from fusewright.llm.backends.cuda.prefill_recurrent import Capacity, RecurrentPrefill
from fusewright.llm.backends.cuda.projections.decode import BatchedProjections
from fusewright.llm.backends.reference.projections import TorchProjections
from fusewright.llm.backends.reference.steps import TorchSteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.forward import forward
from fusewright.llm.models.weights import Attention
from fusewright.runtime.launch import deferred_launches
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import target_of

BUCKETS = (64, 128, 256)  # in rows
MAX_ITEMS, MAX_SNAPSHOTS = 4, 8


def buckets(runner: TorchRunner) -> Sequence[int]:
    """A model has none unless its activations are 16-bit, and every step is a launch planned here."""
    model = runner.model
    return () if model.mtp is not None or model.spec.per_layer_size or runner.dtype.itemsize > 2 else BUCKETS


def bucket_for(items: Sequence[WorkItem], buckets: Sequence[int]) -> int | None:
    if len(items) > MAX_ITEMS or any(item.request.probe for item in items):
        return None
    if sum(len(item.snapshots) for item in items) > MAX_SNAPSHOTS:
        return None
    num_tokens = sum(item.count for item in items)
    return next((rows for rows in buckets if rows >= num_tokens), None)


class PrefillGraph:
    def __init__(self, runner: TorchRunner, plan: PrefillPlan, rows: int) -> None:
        model, kv, buffers = (
            runner.model,
            runner.allocator,
            Buffers(rows, runner.dtype, runner.device, zeroed=True),
        )
        self._hidden = buffers.get("hidden", model.spec.hidden_size)
        self._positions = buffers.get("positions", dtype=torch.int64)  # only their signs matter
        self._cos_sin = {
            rope: [buffers.get((name, rope), rope.rotary_dim, dtype=torch.float32) for name in ("cos", "sin")]
            for rope in model.spec.ropes
        }
        self._tables: dict[int, Table] = {}  # by tile size

        def table_for(block: int) -> Table:
            num_tiles = rows // block + 2 * MAX_ITEMS - 1  # an item may begin and end within a tile
            pages = MAX_ITEMS * cdiv(runner.max_context, kv.page_size) * len(kv.windows)
            size = num_tiles * prefill_attention.TILE_WORDS.value + pages
            self._tables[block] = torch.zeros(size, dtype=torch.int64, device=runner.device), num_tiles
            return self._tables[block]

        paged = PrefillAttention(runner, plan, buffers, table_for)

        def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
            return paged.attend(q, k, v, self._cos_sin[attention.spec.rope], attention)

        projections = BatchedProjections(model, buffers, target_of(runner.device), self._positions)
        steps: Any = SimpleNamespace(projections=projections, embed=lambda: self._hidden, attend=attend)
        self._recurrent: RecurrentPrefill | None = None
        if model.spec.recurrent_layers:
            capacity = Capacity(MAX_ITEMS, MAX_ITEMS + MAX_SNAPSHOTS)
            self._recurrent = RecurrentPrefill(runner, [], buffers, capacity)
            steps.gated_delta, steps.short_conv = self._recurrent.gated_delta, self._recurrent.short_conv
        with deferred_launches() as launches:
            forward(model, steps, cache_only=True)
        self.graph = LaunchGraph(launches, can_capture=runner.stream is not None)

    def run(self, runner: TorchRunner, items: Sequence[WorkItem]) -> None:
        inputs = TorchSteps(runner, items, TorchProjections(runner.model))
        num_tokens = len(inputs.tokens)
        self._hidden[:num_tokens] = inputs.embed()
        if runner.model.spec.moe_layers:  # spare rows would read more experts
            self._positions.fill_(-1)[:num_tokens].zero_()
        for rope, (cos, sin) in self._cos_sin.items():
            cos[:num_tokens], sin[:num_tokens] = inputs.cos_sin[rope]
        for block, (table, num_tiles) in self._tables.items():
            words, _ = prefill_attention.build_table(items, runner.allocator, block, num_tiles)
            table[: len(words)] = runner.upload(torch.from_numpy(words))
        if self._recurrent is not None:
            self._recurrent.replace_items(runner, items)
        self.graph.run()

    def clear(self, runner: TorchRunner) -> None:
        """Make every record empty, so that a run of the graph writes to no page."""
        if self._recurrent is not None:
            self._recurrent.replace_items(runner, [])
        for table, _ in self._tables.values():
            table.zero_()
