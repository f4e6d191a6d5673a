"""Decoding by replaying CUDA graphs. The host only queues steps, and reads results that are ready."""

import contextlib
import dataclasses
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch

from fusewright.llm.backends.cuda import decode_attention, prefill, projections, sampler
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode import DecodeSteps
from fusewright.llm.backends.cuda.prefill import PrefillSteps
from fusewright.llm.backends.cuda.row_table import RowTable
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.pages import Page
from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.runner import PendingOutput, StepOutput, WorkItem
from fusewright.llm.models.forward import forward
from fusewright.llm.models.weights import Linear, Model
from fusewright.runtime import cuda_driver
from fusewright.runtime.launch import DeferredLaunch, compile_in_parallel, deferred_launches
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.target import target_of


class DecodeGraph:
    """One bucket's step. It is launched kernel by kernel until it has been captured, and always on a CPU."""

    def __init__(self, launches: Sequence[DeferredLaunch], can_capture: bool) -> None:
        self.launches, self._can_capture = launches, can_capture
        self._replay: Callable[[], None] | None = None

    def run(self) -> None:
        if self._replay is not None:
            self._replay()
            return
        self._launch_all()
        if self._can_capture:  # now that the launches are direct, it takes about a millisecond
            # If another thread synchronises the device meanwhile, the next step tries again.
            with contextlib.suppress(RuntimeError):
                self._replay = cuda_driver.capture(self._launch_all)

    def _launch_all(self) -> None:
        for launch, tensors in self.launches:
            launch(*tensors)


class CudaRunner(TorchRunner):
    """A batch runs in the graph of its bucket, the next power of two. All graphs share one row table."""

    backend = "triton"

    def __init__(self, model: Model, max_context: int, cache_bytes: int | None) -> None:
        super().__init__(model, max_context, cache_bytes)
        # Two queued steps ride out a slow moment on the host. More would be wasted after an end token.
        self.queue_depth = 1 if self.stream is None else 3
        is_large = (
            self.stream is not None and torch.cuda.get_device_properties(self.device).total_memory >= 2**35
        )
        self.max_prefill_tokens = 8192 if is_large else 2048
        self._rows, self._ring = RowTable(self), sampler.new_ring(self.max_batch, self.device)
        slots = [self.allocator.slots[index] for index in range(len(model.layers))]
        self._layer_slots = torch.tensor(slots, dtype=torch.int64, device=self.device).unbind()
        self._buffers: dict[int, Buffers] = {}
        self._graphs: dict[tuple[int, bool], DecodeGraph] = {}
        self._compiled_prefills: set[tuple[bool, bool]] = set()
        self._num_steps = 0
        self._unread: deque[PendingOutput] = deque()
        if self.stream is not None:  # steps that were queued past an end token still use these
            weakref.finalize(self, _wait_for, self.stream, self._ring, self._graphs).atexit = False

    def prefill(self, items: Sequence[WorkItem]) -> None:
        is_short = sum(item.count for item in items) <= self._max_short_prefill
        if (variant := (is_short, prefill.is_unpaged(items))) not in self._compiled_prefills:
            # A first call has its decode step still to compile, and that can be done meanwhile.
            bucket = next_power_of_2(len(items))
            decode = (
                []
                if self._graphs or items[0].request.probe
                else self._graph(bucket, False, compile=False).launches
            )
            compile_in_parallel([*decode, *self._dry_prefill(items)])
            self._compiled_prefills.add(variant)
        PrefillSteps(self, items, self._layer_slots).prefill()

    def decode(self, items: Sequence[WorkItem]) -> PendingOutput:
        bucket = next_power_of_2(len(items))
        limit = self._long_row_length(bucket)
        graph = self._graph(bucket, limit is not None and max(item.start for item in items) > limit)
        if (
            len(self._unread) == sampler.RING_SIZE.value
        ):  # a paused stream's result is about to be overwritten
            self._unread.popleft()()
        self._rows.update(items, bucket, self._num_steps)
        graph.run()
        pending = self._pending_output(items)
        self._rows.rows.pending = pending
        self._unread.append(pending)
        self._num_steps += 1
        for row, (request, position, _) in enumerate(items):
            if request.probe is not None:
                request.probe.out[position] = self._buffers[bucket].logits(self.model.spec)[row]
        return pending

    def warmup(self, max_batch: int) -> None:
        buckets = [2**power for power in range(next_power_of_2(max_batch).bit_length())]
        keys = [(rows, False) for rows in buckets]
        keys += [
            (rows, True)
            for rows in buckets
            if (self._long_row_length(rows) or self.max_context) < self.max_context
        ]
        graphs = [self._graph(*key, compile=False) for key in keys]
        batches = list(self._example_prefills(max_batch))
        launches = [launch for graph in graphs for launch in graph.launches]
        compile_in_parallel(
            [*launches, *[launch for items in batches for launch in self._dry_prefill(items)]]
        )
        self._rows.vacate()
        for graph in graphs:
            graph.run()

    def num_launches(self, rows: int) -> int | None:
        graph = self._graphs.get((next_power_of_2(rows), False)) or self._graphs.get(
            (next_power_of_2(rows), True)
        )
        return None if graph is None else len(graph.launches)

    @functools.cached_property
    def _max_short_prefill(self) -> int:
        return projections.max_short_prefill(self.model)

    def _long_row_length(self, rows: int) -> int | None:
        return decode_attention.long_row_length(
            rows, self.model.spec.layers[0].mixer.num_kv_heads, target_of(self.device)
        )

    def _graph(self, rows: int, has_long_row: bool, *, compile: bool = True) -> DecodeGraph:
        if (graph := self._graphs.get((rows, has_long_row))) is None:
            buffers = self._buffers.setdefault(rows, Buffers(rows, self.dtype, self.device, zeroed=True))
            launches = DecodeSteps(self._rows, buffers, has_long_row).plan(self._ring)
            graph = self._graphs[rows, has_long_row] = DecodeGraph(launches, self.stream is not None)
            if compile:
                compile_in_parallel(launches)
        return graph

    def _pending_output(self, items: Sequence[WorkItem]) -> PendingOutput:
        done = None if self.stream is None else self.stream.record_event()
        ring, step = self._ring.numpy(), self._num_steps
        logprobs = [item.request.params.logprobs for item in items]

        @functools.cache
        def wait() -> StepOutput:
            if done is not None:
                done.synchronize()
            return sampler.read_results(ring, step, logprobs)

        return wait

    def _dry_prefill(self, items: Sequence[WorkItem]) -> list[DeferredLaunch]:
        """Its launches that have never run. PyTorch's own kernels do run, and their results are dropped."""
        distinct = {(layer.mixer.spec, *map(_format, layer.linears)): layer for layer in self.model.layers}
        model = dataclasses.replace(
            self.model, layers=tuple(distinct.values())
        )  # the launches hold every tensor
        with deferred_launches() as launches:
            if self.stream is not None:
                forward(model, PrefillSteps(self, items, self._layer_slots))
        return launches

    def _example_prefills(self, max_batch: int) -> Iterable[list[WorkItem]]:
        """A batch for each choice of kernels. Every position shares one scratch page."""
        page, unpaged = Page(self.allocator.allocate()), prefill.MIN_UNPAGED_TOKENS
        lengths = [
            [1],
            [8],
            [16],
            [17],
            [self._max_short_prefill + 1],
            [unpaged],
            [unpaged + 1],
            [self.max_prefill_tokens],
        ]
        for counts in lengths + [[unpaged, 1], [unpaged, 16]] * (max_batch > 1):
            if max(counts) < self.max_context and sum(counts) <= self.max_prefill_tokens:
                request = Request([0] * max(counts), 1, SamplingParams())
                request.pages.groups = [
                    [page] * cdiv(max(counts), self.allocator.page_size) for _ in self.allocator.windows
                ]
                yield [WorkItem(request, 0, count) for count in counts]


def _format(linear: Linear) -> object:
    return linear.weight.shape, getattr(linear.weight, "format", None)


def _wait_for(stream: torch.cuda.Stream, *in_use: object) -> None:
    stream.synchronize()
