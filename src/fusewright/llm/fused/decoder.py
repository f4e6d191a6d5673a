"""Decoding by replaying one CUDA graph. The host only queues steps and reads tokens that are ready."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fusewright.llm.cache import Cache, Span
from fusewright.llm.forward import Steps, forward
from fusewright.llm.fused.short_prompt import prompt_steps
from fusewright.llm.fused.steps import OUTBOX, DecodeSteps
from fusewright.llm.request import Request
from fusewright.llm.weights import Model
from fusewright.runtime.launch import recorded_launches


class FusedDecoder:
    """See `Decoder`. Use it on the CUDA stream that it was made on, which must not be the default one."""

    def __init__(self, model: Model, rows: int) -> None:
        self.model, self.rows = model, rows
        self.steps = DecodeSteps(model, rows)
        self.logits = self.steps.logits
        self._outbox = self.steps.outbox.numpy()
        self._occupied: set[int] = set()
        self._stale: set[int] = set()  # rows that the device still takes for occupied
        self._latest: torch.cuda.Event | None = None
        self.launches: int | None = None  # in the graph
        self._graph = self._capture() if model.device.type == "cuda" else None
        # Two queued steps ride out a slow moment on the host. More would be wasted after an end token.
        self.lookahead = 1 if self._graph is None else 3

    def launch_step(self) -> None:
        self.steps.sample(self.steps.norm_logits(forward(self.model, self.steps)))

    def _capture(self) -> torch.cuda.CUDAGraph:
        with recorded_launches() as names:
            self.launch_step()  # compiles; every row is vacant
        self.launches = len(names)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which stops the whole GPU and forbids other threads to allocate.
        try:
            graph.capture_begin(capture_error_mode="relaxed")
            self.launch_step()
        finally:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        return graph

    def prompt_steps(self, spans: Sequence[Span]) -> Steps:
        return prompt_steps(self.model, spans)

    def seat(self, row: int, request: Request) -> None:
        steps, options = self.steps, request.options
        temperature, top_k, top_p, min_p = options.filters
        self._occupied.add(row)
        _upload(steps.state[:, row], [request.tokens[-1], request.position, request.seed, top_k])
        self._stale.discard(row)
        _upload(steps.settings[row], [temperature, top_p, min_p, options.repetition_penalty])
        if options.repetition_penalty != 1:
            tokens = torch.tensor(request.tokens, device="cpu").to(self.model.device, non_blocking=True)
            steps.seen[row].zero_().index_fill_(0, tokens, 1)
        self._point_at(row, request.cache)

    def vacate(self, row: int) -> None:
        if row in self._occupied:
            self._stale.add(row)
            self._occupied.remove(row)

    def step(self, riders: Mapping[int, Request]) -> Callable[[], dict[int, int]]:
        for row in self._stale:
            self.steps.positions[row].fill_(-1)
        self._stale.clear()
        for row, request in riders.items():
            if request.cache.reserve(request.position + 1):
                self._point_at(row, request.cache)
        done = None
        if self._graph is None:
            self.launch_step()
        else:
            self._graph.replay()
            done = self._latest = torch.cuda.Event()
            done.record()
        slots = {row: request.position % OUTBOX for row, request in riders.items()}

        def wait() -> dict[int, int]:
            if done is not None:
                done.synchronize()
            return {row: int(self._outbox[row, slot]) for row, slot in slots.items()}

        return wait

    def close(self) -> None:
        for row in tuple(self._occupied):
            self.vacate(row)
        if self._latest is not None:  # the outbox must not be freed while steps still write to it
            self._latest.synchronize()

    def _point_at(self, row: int, cache: Cache) -> None:
        _upload(self.steps.caches[:, row], [(layer.data_ptr(), layer.shape[2]) for layer in cache.layers])


def _upload(destination: Tensor, values: Sequence[object]) -> None:
    destination.copy_(torch.tensor(values, dtype=destination.dtype, device="cpu"), non_blocking=True)
