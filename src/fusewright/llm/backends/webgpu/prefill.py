"""Prefill, and what probes record of it."""

from collections.abc import Sequence

import torch

from fusewright.llm.backends.webgpu import kv_cache
from fusewright.llm.backends.webgpu.logprobs import logprobs
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.projections import WebGPUProjections
from fusewright.llm.backends.webgpu.steps import PrefillSteps
from fusewright.llm.engine.request import Probe
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.forward import forward
from fusewright.webgpu import Tensor

LOGITS_CHUNK = 128  # the most rows of logits that exist on the device at once


def prefill(model: WebGPUModel, items: Sequence[WorkItem]) -> None:
    for item in items:
        kv_cache.reserve(item)
    cache_only = not any(item.request.probe for item in items)
    hidden, first_row = forward(model.weights, PrefillSteps(model, items), cache_only=cache_only), 0
    for item in items:
        if item.request.probe is not None:
            _record(model, item.request.probe, item, hidden, first_row)
        first_row += item.count


def _record(model: WebGPUModel, probe: Probe, item: WorkItem, hidden: Tensor, first_row: int) -> None:
    """The item's hidden states begin at `first_row`."""
    engine, width = model.engine, model.spec.hidden_size
    chunk = min(LOGITS_CHUNK, engine.limits.binding_bytes // (4 * model.spec.vocab_size))
    for start in range(item.start, item.end, chunk):
        end, offset = min(start + chunk, item.end), (first_row + start - item.start) * width
        rows = engine.gather(hidden, (end - start, width), (width, 1), offset)
        result = WebGPUProjections(model).norm_logits(rows)
        if probe.kind == "logprobs":
            targets = engine.tensor(item.request.tokens[start + 1 : end + 1], "int32")
            result = logprobs(engine, result, targets).reshape(-1)
        probe.out[start:end] = torch.from_numpy(result.numpy())
