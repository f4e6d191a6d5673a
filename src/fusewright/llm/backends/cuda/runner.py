"""Decoding by replaying CUDA graphs. The host only queues steps, and reads results that are ready."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import torch

from fusewright.llm.backends.cuda import cost, decode_attention, prefill, prefill_graph, sampler, warmup
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.decode import DecodeSteps
from fusewright.llm.backends.cuda.draft import DraftSteps, DraftTable
from fusewright.llm.backends.cuda.graph import LaunchGraph
from fusewright.llm.backends.cuda.prefill import PrefillPlan, PrefillSteps
from fusewright.llm.backends.cuda.prefill_graph import PrefillGraph
from fusewright.llm.backends.cuda.row_table import RowTable
from fusewright.llm.backends.cuda.token_table import MAX_ROWS, MAX_TOKENS, TokenTable
from fusewright.llm.backends.cuda.verify import VerifySteps
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import Masks, PendingOutput, StepOutput, WorkItem
from fusewright.llm.engine.speculation import MAX_REQUESTS
from fusewright.llm.models.weights import Model
from fusewright.runtime.launch import compile_in_parallel
from fusewright.runtime.layout import next_power_of_2
from fusewright.runtime.target import target_of

Kind = Literal["decode", "draft", "verify_one", "verify_many"]  # the last two by their number of requests
# Fewer would be no quicker.
MIN_ROWS: dict[Kind, int] = {"decode": 1, "draft": 1, "verify_one": 4, "verify_many": 8}


class GraphKey(NamedTuple):
    rows: int
    has_long_row: bool
    kind: Kind = "decode"


class CudaRunner(TorchRunner):
    """A batch runs in the graph of its bucket, the next power of two. All graphs share one row table.

    A batch with a grammar runs in two graphs, and the host builds its masks while the first one runs.
    """

    backend = "triton"
    max_verified = MAX_ROWS.value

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
        self._prefill_buckets = prefill_graph.buckets(self)
        self._prefill_graphs: dict[int, PrefillGraph] = {}
        self._rows, self._ring = RowTable(self), sampler.new_ring(self.max_batch, self.device)
        self._buffers: dict[int, Buffers] = {}
        self._token_rows, self._draft_rows = TokenTable(self._rows), DraftTable(self._rows)
        self._graphs: dict[GraphKey, LaunchGraph] = {}
        self._halves: dict[GraphKey, tuple[LaunchGraph, LaunchGraph]] = {}  # cut before the sampler
        self._num_kv_heads = max(mixer.num_kv_heads for mixer in model.spec.attentions.values())
        self.step_size = cost.step_us(model)
        self.step_cost = functools.cache(functools.partial(cost.step_cost, model))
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
        key = self._key(items)
        graph = self._compiled_graph(key)
        if len(self._in_ring) == sampler.RING_SIZE.value:
            self._in_ring.popleft()()  # read it before it is overwritten, as its stream may be paused
        self._rows.update(items, next_power_of_2(len(items)), self._num_steps)
        if key.kind != "decode":
            self._token_rows.update(items, key.rows)
        if build_masks is None:
            graph.run()
        else:
            self._run_masked(key, items, build_masks)
        pending = self._rows.rows.pending = self._pending_output(items)
        self._in_ring.append(pending)
        self._num_steps += 1
        if key.kind != "decode":
            self._token_rows.pending = pending
        for end, (request, position, _) in zip(accumulate(item.count for item in items), items, strict=True):
            if request.probe is not None:
                request.probe.out[position] = self._buffers[key.rows].logits(self.model.spec)[end - 1]
        return pending

    def draft_mtp(self, items: Sequence[WorkItem]) -> list[list[int]]:
        rows = next_power_of_2(len(items))
        has_long_row = max(item.start for item in items) > self._long_row_length(rows, "draft")
        return self._draft_rows.draft(
            items, rows, self._compiled_graph(GraphKey(rows, has_long_row, "draft"))
        )

    def warmup(self, max_batch: int, *, verify: bool = False) -> None:
        graphs = [self._graph(*key) for key in self._keys(max_batch, verify)]
        graphs += [self._prefill_graph(rows).graph for rows in self._prefill_buckets]
        launches = [launch for graph in graphs for launch in graph.launches]
        for items in warmup.example_prefills(self, self._prefill_plan, max_batch):
            launches += warmup.prefill_launches(self, items, self._prefill_plan)
        compile_in_parallel(launches)
        self._rows.clear()
        self._draft_rows.clear()
        self._token_rows.update([], MAX_ROWS.value)
        for prefill_bucket in self._prefill_graphs.values():
            prefill_bucket.clear(self)
        if self.stream is not None:  # the halves have the same kernels, and need only be captured
            graphs += [half for halves in self._halves.values() for half in halves]
        for graph in graphs:
            graph.run()

    def num_launches(self, rows: int) -> int | None:
        keys = (GraphKey(next_power_of_2(rows), has_long_row) for has_long_row in (False, True))
        return min((len(self._graphs[key].launches) for key in keys if key in self._graphs), default=None)

    def _key(self, items: Sequence[WorkItem]) -> GraphKey:
        count = sum(item.count for item in items)
        kind: Kind = "decode" if count == len(items) else "verify_one" if len(items) == 1 else "verify_many"
        rows = max(next_power_of_2(count), MIN_ROWS[kind])
        return GraphKey(rows, max(item.start for item in items) > self._long_row_length(rows, kind), kind)

    def _keys(self, max_batch: int, verify: bool) -> Iterator[GraphKey]:
        max_rows: dict[Kind, int] = {
            "decode": next_power_of_2(max_batch),
            "draft": min(next_power_of_2(max_batch), MAX_REQUESTS) if self.model.mtp else 0,
            "verify_one": MAX_TOKENS.value if verify else 0,
            "verify_many": MAX_ROWS.value if verify and max_batch > 1 else 0,
        }
        for kind, rows in MIN_ROWS.items():
            while rows <= max_rows[kind]:
                yield GraphKey(rows, False, kind)
                if self._long_row_length(rows, kind) < self.max_context:
                    yield GraphKey(rows, True, kind)
                rows *= 2

    def _run_masked(self, key: GraphKey, items: Sequence[WorkItem], build_masks: Callable[[], Masks]) -> None:
        forward, sample = self._halves[key]
        # A request may end while the masks are built, and the sampler still writes to its adjustments.
        in_use = [item.request.runner_state for item in items]
        forward.run()
        rows = self._rows if key.kind == "decode" else self._token_rows
        self._rows.write_masks(build_masks(), rows.masked_rows)
        sample.run()
        del in_use

    def _long_row_length(self, rows: int, kind: Kind) -> int:
        """One request's tiles are all of one length, so more splits would not balance them."""
        length = decode_attention.long_row_length(rows, self._num_kv_heads, target_of(self.device))
        return length if length and kind != "verify_one" else self.max_context

    def _prefill_graph(self, rows: int) -> PrefillGraph:
        if rows not in self._prefill_graphs:
            self._prefill_graphs[rows] = PrefillGraph(self, self._prefill_plan, rows)
        return self._prefill_graphs[rows]

    def _compiled_graph(self, key: GraphKey) -> LaunchGraph:
        if key not in self._graphs:
            compile_in_parallel(self._graph(*key).launches)
        return self._graphs[key]

    def _graph(self, rows: int, has_long_row: bool, kind: Kind = "decode") -> LaunchGraph:
        if (key := GraphKey(rows, has_long_row, kind)) not in self._graphs:
            buffers = self._buffers.setdefault(rows, Buffers(rows, self.dtype, self.device, zeroed=True))
            if kind == "decode":
                steps = DecodeSteps(self._rows, buffers, has_long_row)
            elif kind == "draft":
                steps = DraftSteps(self._draft_rows, buffers, has_long_row)
            else:
                steps = VerifySteps(self._token_rows, buffers, has_long_row, kind == "verify_one")
            forward, sample = steps.plan(self._draft_rows.ring if kind == "draft" else self._ring)
            graph = functools.partial(LaunchGraph, can_capture=self.stream is not None)
            self._graphs[key], self._halves[key] = graph(forward + sample), (graph(forward), graph(sample))
        return self._graphs[key]

    def _pending_output(self, items: Sequence[WorkItem]) -> PendingOutput:
        done = None if self.stream is None else self.stream.record_event()
        ring, step = self._ring.numpy(), self._num_steps
        logprobs = [item.request.params.logprobs for item in items for _ in range(item.count)]

        @functools.cache
        def wait() -> StepOutput:
            if done is not None:
                done.synchronize()
            return sampler.read_results(ring, step, logprobs)

        return wait


def _wait_for(stream: torch.cuda.Stream, *in_use: object) -> None:
    stream.synchronize()
