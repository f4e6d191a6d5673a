"""Decoding by running recorded plans. Tokens stay on the device, and the host reads them steps later."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from fusewright.llm.backends.rows import DecodeRows
from fusewright.llm.backends.webgpu import kv_cache
from fusewright.llm.backends.webgpu.decode import DecodePlan, DecodeState
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.prefill import prefill
from fusewright.llm.backends.webgpu.sampler import Adjustments
from fusewright.llm.backends.webgpu.warmup import example_batches
from fusewright.llm.engine.runner import Batch, Masks, PendingOutput, StepOutput, WorkItem
from fusewright.webgpu.ops.gemm import MAX_GEMV_ROWS

MAX_PREFILL_TOKENS = 512  # whose activations fit the default binding limit

Plans = dict[tuple[int, ...], DecodePlan]  # by the `id` of each row's state


class WebGPURunner:
    """See `ModelRunner`. A batch keeps its plan until a request joins or leaves it, or its buffers change."""

    max_batch = MAX_GEMV_ROWS
    queue_depth = 3  # at most 4: a shader binds a whole ring of recurrent states
    max_cached_pages = 0

    def __init__(self, model: WebGPUModel) -> None:
        self.model, self.allocator, self.max_prefill_tokens = model, model.new_allocator(), MAX_PREFILL_TOKENS
        self.short_context = model.spec.short_context
        self._rows, self._plans = DecodeRows(), Plans()
        self._sampled = model.engine.empty((0,), "int32")  # the previous step's tokens
        self._num_launches: dict[int, int] = {}

    def submit(self, batch: Batch) -> PendingOutput:
        if batch.prefill:
            prefill(self.model, batch.prefill)
        return self._decode(batch.decode, batch.build_masks) if batch.decode else StepOutput

    def warmup(self, max_batch: int) -> None:
        """The batches are run, since some drivers compile a shader only at its first dispatch."""
        for batch in example_batches(self.model, max_batch, self.max_prefill_tokens, self.queue_depth):
            self.submit(batch)()
        self._rows.clear()

    def num_launches(self, rows: int) -> int | None:
        return self._num_launches.get(rows)

    def begin_call(self) -> Callable[[], None]:
        return lambda: None  # the weights are a copy

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        yield
        if any(request.finish_reason for request in self._rows.requests):
            self._rows.clear()  # the table would keep a finished request, and so its KV cache, alive

    def _decode(self, items: Sequence[WorkItem], build_masks: Callable[[], Masks] | None) -> PendingOutput:
        for item in items:
            if item.request.runner_state is None:
                item.request.runner_state = self._new_state(item)
            state, ring = item.request.runner_state, item.request.pages.states
            if kv_cache.reserve(item) or state.ring != ring:
                state.ring = list(ring)
                _drop_plans(self._plans, id(state))
        key = tuple(id(item.request.runner_state) for item in items)
        if is_new := key not in self._plans:
            _drop_plans(self._plans, *key)
            self._plans[key] = DecodePlan(self.model, [item.request for item in items])
        plan = self._plans[key]
        if is_new or not self._rows.is_unchanged(items):
            plan.feed([item.start for item in items], self._rows.reassign(items), self._sampled)
        self._rows.pending, self._sampled = plan.run(build_masks), plan.tokens
        self._num_launches[len(items)] = len(plan)
        for row, (request, position, _) in enumerate(items):
            if request.probe is not None:
                request.probe.out[position] = torch.from_numpy(plan.logits.numpy()[row])
        return self._rows.pending

    def _new_state(self, item: WorkItem) -> DecodeState:
        state, model = DecodeState(), self.model
        if item.request.params.adjusts_logits:
            state.adjustments = Adjustments(model.engine, item.request, item.start, model.spec.vocab_size)
        weakref.finalize(state, _drop_plans, self._plans, id(state)).atexit = False
        return state


def _drop_plans(plans: Plans, *state_ids: int) -> None:
    for key in list(plans):
        if any(state_id in key for state_id in state_ids):
            plans.pop(key, None)
