"""Decoding by replaying one CUDA graph. The host only queues steps, and reads tokens that are ready."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusewright.llm.backends import kv_cache, torch_backend
from fusewright.llm.backends.cuda.decode import DecodeSteps
from fusewright.llm.backends.cuda.prefill import PrefillSteps
from fusewright.llm.backends.cuda.sampler import upload
from fusewright.llm.backends.rows import RowTable
from fusewright.llm.backends.torch_backend import TorchBackend
from fusewright.llm.engine.runner import Batch, PendingTokens, WorkItem
from fusewright.llm.models.forward import forward
from fusewright.runtime.launch import recorded_launches


class CudaBackend(TorchBackend):
    name = "triton"

    def new_runner(self, max_batch: int) -> "CudaRunner":
        return CudaRunner(self, max_batch)


class CudaRunner:
    """See `ModelRunner`. In Triton's interpreter it launches each step, as there is no graph."""

    def __init__(self, backend: TorchBackend, max_batch: int) -> None:
        self.backend, self.max_batch = backend, max_batch
        self.max_prefill_tokens = torch_backend.MAX_PREFILL_TOKENS
        self.steps = DecodeSteps(backend, max_batch)
        self.num_launches: int | None = None
        self._rows = RowTable(max_batch)
        self._has_stale_rows = False  # which the device still takes for occupied
        self._last_step: torch.cuda.Event | None = None
        self._graph = self._capture() if backend.device.type == "cuda" else None
        # Two queued steps ride out a slow moment on the host. More would be wasted after an end token.
        self.queue_depth = 1 if self._graph is None else 3

    def submit(self, batch: Batch) -> PendingTokens:
        if batch.prefill:
            forward(self.backend.model, self._prefill_steps(batch.prefill), kv_only=True)
        return self._decode(batch.decode) if batch.decode else list

    def prefill_logits(self, item: WorkItem) -> Iterator[Tensor]:
        return self._prefill_steps([item]).logits_on_host()

    def decode_logits(self) -> Tensor:
        return self.steps.buffers.logits(self.backend.model.spec)[0].cpu()

    def reset(self) -> None:
        self._has_stale_rows = True
        self._rows.clear()
        if self._last_step is not None:  # the pinned ring must not be freed while steps still write to it
            self._last_step.synchronize()

    def _capture(self) -> torch.cuda.CUDAGraph:
        with recorded_launches() as names:
            self.steps.run()  # compiles and allocates; every row is vacant
        self.num_launches = len(names)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronises the whole GPU and forbids other threads to allocate.
        try:
            graph.capture_begin(capture_error_mode="relaxed")
            self.steps.run()
        finally:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        return graph

    def _prefill_steps(self, items: Sequence[WorkItem]) -> PrefillSteps:
        kv_cache.reserve(items, self.backend.new_kv_cache)
        return PrefillSteps(self.backend, items)

    def _decode(self, items: Sequence[WorkItem]) -> PendingTokens:
        self._update_rows(items)
        done = None
        if self._graph is None:
            self.steps.run()
        else:
            self._graph.replay()
            done = self._last_step = torch.cuda.Event()
            done.record()
        places = [(self._rows.row_of[item.request], item.start) for item in items]

        def wait() -> list[int]:
            if done is not None:
                done.synchronize()
            return [self.steps.sampler.sampled_at(row, position) for row, position in places]

        return wait

    def _update_rows(self, items: Sequence[WorkItem]) -> None:
        sampler = self.steps.sampler
        if self._has_stale_rows:
            sampler.positions.fill_(-1)
            self._has_stale_rows = False
        joined, vacated = self._rows.update(items)
        for row in vacated:
            sampler.positions[row].fill_(-1)
        for item in joined:
            sampler.set_row(self._rows.row_of[item.request], item)
        for request, _, _ in {*joined, *kv_cache.reserve(items, self.backend.new_kv_cache)}:
            layers = [(layer.data_ptr(), layer.shape[2]) for layer in request.kv_cache.layers]
            upload(self.steps.kv_caches[:, self._rows.row_of[request]], layers)
