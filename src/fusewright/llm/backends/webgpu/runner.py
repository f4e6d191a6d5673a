"""Decoding by running one recorded plan. Tokens stay on the device, and the host reads them steps later."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusewright.llm.backends import kv_cache
from fusewright.llm.backends.rows import RowTable
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.sampler import Sampler
from fusewright.llm.backends.webgpu.steps import DecodeSteps, PrefillSteps
from fusewright.llm.engine.runner import Batch, PendingTokens, WorkItem
from fusewright.llm.models.forward import forward
from fusewright.webgpu import Plan

MAX_PREFILL_TOKENS = 512  # whose activations fit the default binding limit
LOGITS_CHUNK = 128  # rows of logits that exist on the device at once


class WebGPURunner:
    """See `ModelRunner`. A plan names its buffers, so any change of KV caches records it again."""

    queue_depth = 3

    def __init__(self, model: WebGPUModel, max_batch: int) -> None:
        self.model, self.max_batch, self.max_prefill_tokens = model, max_batch, MAX_PREFILL_TOKENS
        self.sampler = Sampler(model.engine, max_batch, model.spec.vocab_size)
        self.num_launches: int | None = None
        self._rows = RowTable(max_batch)
        self._plan: Plan | None = None
        self._logits: Any = None

    def submit(self, batch: Batch) -> PendingTokens:
        if batch.prefill:
            forward(self.model.weights, self._prefill_steps(batch.prefill), kv_only=True)
        return self._decode(batch.decode) if batch.decode else list

    def prefill_logits(self, item: WorkItem) -> Iterator[torch.Tensor]:
        steps = self._prefill_steps([item])
        hidden, hidden_size = forward(self.model.weights, steps), self.model.spec.hidden_size
        for first in range(0, item.count, LOGITS_CHUNK):
            shape = (min(LOGITS_CHUNK, item.count - first), hidden_size)
            rows = self.model.engine.gather(hidden, shape, (hidden_size, 1), first * hidden_size)
            yield torch.from_numpy(steps.projections.norm_logits(rows).numpy())

    def decode_logits(self) -> torch.Tensor:
        return torch.from_numpy(self._logits.numpy())[0]

    def reset(self) -> None:
        self._rows.clear()
        self._plan = None

    def _prefill_steps(self, items: Sequence[WorkItem]) -> PrefillSteps:
        kv_cache.reserve(items, self.model.new_kv_cache)
        return PrefillSteps(self.model, items)

    def _decode(self, items: Sequence[WorkItem]) -> PendingTokens:
        joined, vacated = self._rows.update(items)
        for item in joined:
            self.sampler.set_row(self._rows.row_of[item.request], item)
        if kv_cache.reserve(items, self.model.new_kv_cache) or joined or vacated or self._plan is None:
            self._plan = self._record()
        self._plan()
        read, rows = self.sampler.tokens.numpy_later(), [self._rows.row_of[item.request] for item in items]
        return lambda: read()[rows].tolist()

    def _record(self) -> Plan:
        kv_caches = {row: request.kv_cache for request, row in self._rows.row_of.items()}
        steps = DecodeSteps(self.model, self.sampler.tokens, self.sampler.positions, kv_caches)
        with self.model.engine.record() as plan:
            self._logits = steps.projections.norm_logits(forward(self.model.weights, steps))
            self.sampler(self._logits)
        self.num_launches = len(plan)
        return plan
