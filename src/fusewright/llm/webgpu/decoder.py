"""Decoding by running one recorded plan. Tokens stay on the device, and the host reads them steps later."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.llm.cache import Span
from fusewright.llm.forward import Steps, forward
from fusewright.llm.request import Request
from fusewright.llm.webgpu.model import WebGPUModel
from fusewright.llm.webgpu.steps import DecodeSteps, PromptSteps
from fusewright.runtime.layout import cdiv
from fusewright.webgpu import Plan
from fusewright.webgpu.ops.selection import CHUNK, chunk_max


class WebGPUDecoder:
    """See `Decoder`. A plan names its buffers, so it is recorded again when a cache comes, goes or grows."""

    lookahead = 3

    def __init__(self, model: WebGPUModel, rows: int) -> None:
        self.model, self.rows, self.engine = model, rows, model.engine
        self.tokens, self.positions = (self.engine.zeros(rows, "int32") for _ in range(2))
        self.settings = self.engine.zeros((rows, 4))  # temperature, top_p, min_p, repetition penalty
        self.draws = self.engine.zeros((rows, 4), "int32")  # the seed's two words, top_k
        self.seen = self.engine.zeros((rows, cdiv(model.config.vocabulary, CHUNK)), "int32")  # a bit a token
        self.logits: Any = None
        self.launches: int | None = None  # in the plan
        self._plan: Plan | None = None
        self._planned_for: list[Any] = []

    def prompt_steps(self, spans: Sequence[Span]) -> Steps:
        return PromptSteps(self.model, spans)

    def seat(self, row: int, request: Request) -> None:
        write, options = self.engine.write, request.options
        temperature, top_k, top_p, min_p = options.filters
        write(self.tokens, request.tokens[-1:], row)
        write(self.positions, [request.position], row)
        write(self.settings, [temperature, top_p, min_p, options.repetition_penalty], 4 * row)
        write(self.draws, [request.seed % 2**28, request.seed >> 28, top_k], 4 * row)
        if options.repetition_penalty != 1:
            seen = np.zeros(self.seen.shape[1] * CHUNK, bool)
            seen[request.tokens] = True
            write(self.seen, np.packbits(seen, bitorder="little").view("int32"), row * self.seen.shape[1])

    def vacate(self, row: int) -> None:
        self._plan, self._planned_for = None, []

    def step(self, riders: Mapping[int, Request]) -> Callable[[], dict[int, int]]:
        for request in riders.values():
            request.cache.reserve(request.position + 1)
        caches = [(row, request.cache.layers[0]) for row, request in riders.items()]
        if self._plan is None or caches != self._planned_for:
            self._plan, self._planned_for = self._record(riders), caches
        self._plan()
        read, rows = self.tokens.numpy_later(), list(riders)
        return lambda: dict(zip(rows, read()[rows].tolist(), strict=True))

    def close(self) -> None:
        self.vacate(0)

    def _record(self, riders: Mapping[int, Request]) -> Plan:
        steps = DecodeSteps(
            self.model, self.tokens, self.positions, {row: r.cache for row, r in riders.items()}
        )
        with self.engine.record() as plan:
            self.logits = steps.norm_logits(forward(self.model, steps))
            self.sample(self.logits)
        self.launches = len(plan)
        return plan

    def sample(self, logits: Any) -> None:
        width = logits.shape[1]
        maxima = chunk_max(self.engine, logits, {"seen": self.seen, "sampling_params": self.settings})
        numbers = {"width": width, "total_chunks": maxima.size}
        reads = {"x": logits, "maxima": maxima, "sampling_params": self.settings, "seeds_top_k": self.draws}
        writes = {"tokens": self.tokens, "positions": self.positions, "seen": self.seen}
        self.engine.run("sample", self.rows, reads, writes, numbers, SAMPLING=True, ALIGNED=width % 4 == 0)
