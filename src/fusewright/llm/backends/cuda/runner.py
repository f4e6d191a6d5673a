"""Decoding by replaying CUDA graphs. The host only queues steps, and reads results that are ready."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch

from fusewright.llm.backends.cuda import decode_attention, prefill, prefill_graph, sampler, warmup
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode import DecodeSteps
from fusewright.llm.backends.cuda.graph import LaunchGraph
from fusewright.llm.backends.cuda.prefill import PrefillPlan, PrefillSteps
from fusewright.llm.backends.cuda.prefill_graph import PrefillGraph
from fusewright.llm.backends.cuda.row_table import RowTable
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import Masks, PendingOutput, StepOutput, WorkItem
from fusewright.llm.models.weights import Model
from fusewright.runtime.launch import compile_in_parallel
from fusewright.runtime.layout import next_power_of_2
from fusewright.runtime.target import target_of


class CudaRunner(TorchRunner):
    """A batch runs in the graph of its bucket, the next power of two. All graphs share one row table.

    A batch with a grammar runs in two graphs, and the host builds its masks while the first one runs.
    """

    backend = "triton"

    def __init__(self, model: Model, max_context: int, cache_bytes: int | None) -> None:
        super().__init__(model, max_context, cache_bytes)
        # Two queued steps ride out a slow moment on the host. More would be wasted after an end token.
        self.queue_depth = 1 if self.stream is None else 3
        total_memory = (
            0 if self.stream is None else torch.cuda.get_device_properties(self.device).total_memory
        )
        self.max_prefill_tokens = 8192 if total_memory >= 2**35 else 2048
        self._prefill_plan = PrefillPlan(self)
        self._compiled_prefills: set[object] = set()
        self._prefill_buckets = prefill_graph.buckets(self, self._prefill_plan)
        self._prefill_graphs: dict[int, PrefillGraph] = {}
        self._rows, self._ring = RowTable(self), sampler.new_ring(self.max_batch, self.device)
        self._buffers: dict[int, Buffers] = {}
        self._graphs: dict[tuple[int, bool], LaunchGraph] = {}  # by bucket, and whether a row is long
        self._halves: dict[tuple[int, bool], tuple[LaunchGraph, LaunchGraph]] = {}  # cut before the sampler
        self._num_kv_heads = max(mixer.num_kv_heads for mixer in model.spec.attentions.values())
        self._num_steps = 0
        self._in_ring: deque[PendingOutput] = deque()
        if self.stream is not None:  # steps that were queued past an end token still use these
            in_use = (self._ring, self._graphs, self._halves, self._prefill_graphs)
            weakref.finalize(self, _wait_for, self.stream, *in_use).atexit = False

    def prefill(self, items: Sequence[WorkItem]) -> None:
        plan, rows = self._prefill_plan, prefill_graph.bucket_for(items, self._prefill_buckets)
        variant = rows or (sum(item.count for item in items) <= plan.max_short, prefill.is_unpaged(items))
        if variant not in self._compiled_prefills:
            launches = list(
                self._prefill_graph(rows).graph.launches
                if rows
                else warmup.prefill_launches(self, items, plan)
            )
            if not self._graphs and items[0].request.probe is None:  # a first call will need this next
                launches += self._graph(next_power_of_2(len(items)), False).launches
            compile_in_parallel(launches)
            self._compiled_prefills.add(variant)
        if rows:
            self._prefill_graph(rows).run(self, items)
        else:
            PrefillSteps(self, items, plan).prefill()

    def decode(self, items: Sequence[WorkItem], build_masks: Callable[[], Masks] | None) -> PendingOutput:
        bucket = next_power_of_2(len(items))
        key = (bucket, max(item.start for item in items) > self._long_row_length(bucket))
        if key not in self._graphs:
            compile_in_parallel(self._graph(*key).launches)
        if len(self._in_ring) == sampler.RING_SIZE.value:
            self._in_ring.popleft()()  # read it before it is overwritten, as its stream may be paused
        self._rows.update(items, bucket, self._num_steps)
        if build_masks is None:
            self._graphs[key].run()
        else:
            self._run_masked(key, items, build_masks)
        pending = self._rows.rows.pending = self._pending_output(items)
        self._in_ring.append(pending)
        self._num_steps += 1
        for row, (request, position, _) in enumerate(items):
            if request.probe is not None:
                request.probe.out[position] = self._buffers[bucket].logits(self.model.spec)[row]
        return pending

    def warmup(self, max_batch: int) -> None:
        buckets = [2**power for power in range(next_power_of_2(max_batch).bit_length())]
        graphs = [self._graph(rows, False) for rows in buckets]
        graphs += [
            self._graph(rows, True) for rows in buckets if self._long_row_length(rows) < self.max_context
        ]
        graphs += [self._prefill_graph(rows).graph for rows in self._prefill_buckets]
        launches = [launch for graph in graphs for launch in graph.launches]
        for items in warmup.example_prefills(self, self._prefill_plan, max_batch):
            launches += warmup.prefill_launches(self, items, self._prefill_plan)
        compile_in_parallel(launches)
        self._rows.clear()
        for prefill_bucket in self._prefill_graphs.values():
            prefill_bucket.clear()
        if self.stream is not None:  # the halves have the same kernels, and need only be captured
            graphs += [half for halves in self._halves.values() for half in halves]
        for graph in graphs:
            graph.run()

    def num_launches(self, rows: int) -> int | None:
        graphs = (graph for (bucket, _), graph in self._graphs.items() if bucket == next_power_of_2(rows))
        return min((len(graph.launches) for graph in graphs), default=None)

    def _run_masked(
        self, key: tuple[int, bool], items: Sequence[WorkItem], build_masks: Callable[[], Masks]
    ) -> None:
        forward, sample = self._halves[key]
        # A request may end while the masks are built, and the sampler still writes to its adjustments.
        in_use = [item.request.runner_state for item in items]
        forward.run()
        self._rows.write_masks(build_masks())
        sample.run()
        del in_use

    def _long_row_length(self, rows: int) -> int:
        return (
            decode_attention.long_row_length(rows, self._num_kv_heads, target_of(self.device))
            or self.max_context
        )

    def _prefill_graph(self, rows: int) -> PrefillGraph:
        if rows not in self._prefill_graphs:
            self._prefill_graphs[rows] = PrefillGraph(self, self._prefill_plan, rows)
        return self._prefill_graphs[rows]

    def _graph(self, rows: int, has_long_row: bool) -> LaunchGraph:
        if (key := (rows, has_long_row)) not in self._graphs:
            buffers = self._buffers.setdefault(rows, Buffers(rows, self.dtype, self.device, zeroed=True))
            launches = DecodeSteps(self._rows, buffers, has_long_row).plan(self._ring)
            graph, cut = (
                functools.partial(LaunchGraph, can_capture=self.stream is not None),
                -sampler.NUM_LAUNCHES,
            )
            self._graphs[key], self._halves[key] = (
                graph(launches),
                (graph(launches[:cut]), graph(launches[cut:])),
            )
        return self._graphs[key]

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


def _wait_for(stream: torch.cuda.Stream, *in_use: object) -> None:
    stream.synchronize()
