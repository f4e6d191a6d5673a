"""Runs requests on a model's device. It may be shared by threads and by streams that are half read.

Every call has a decoder and caches of its own, so calls cannot disturb each other's results. The lock
is held for one step at a time and never across a `yield`, so none can block another by being abandoned.
"""

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from fusewright.llm import memory
from fusewright.llm.cache import Cache, Span
from fusewright.llm.decoder import Decoder, ReferenceDecoder, read_prompts
from fusewright.llm.options import Options
from fusewright.llm.request import Request
from fusewright.llm.scheduler import MAX_ROWS, Scheduler
from fusewright.llm.webgpu.decoder import WebGPUDecoder
from fusewright.llm.webgpu.model import WebGPUModel, require_auto
from fusewright.llm.weights import Model
from fusewright.runtime.backend import backend, requested_backend, uses_kernels

LOGITS_CHUNK = 128  # rows of logits that exist on the device at once


class Engine:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.lock = threading.RLock()
        self._spare: dict[tuple[bool, int], Decoder] = {}  # kept for their CUDA graphs
        self._stream = torch.cuda.Stream(model.device) if model.device.type == "cuda" else None

    @property
    def fused(self) -> bool:
        """Whether a call made now would run on our kernels."""
        if isinstance(self.model, WebGPUModel):
            require_auto("generate")
            return True
        return uses_kernels("generate", self.model.device, self.model.dtype)

    def run(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Finish the requests, yielding after each step. They keep the backend that is chosen now."""
        return self._run(requests, requested_backend(), self.fused)

    def _run(self, requests: Sequence[Request], chosen: str, fused: bool) -> Generator[None, None, None]:
        if not (rows := min(sum(request.finish_reason is None for request in requests), MAX_ROWS)):
            return
        try:
            with self._decoder(rows, chosen, fused) as decoder:
                scheduler = Scheduler(self.model, decoder, requests)
                while not scheduler.done:
                    with self._on_device(chosen):
                        scheduler.advance()
                    yield
        finally:  # a closed stream or a kept traceback must not hold memory
            for request in requests:
                request.cache = Cache(self.model)

    def logits(self, tokens: list[int], prefill: int) -> Tensor:
        model, chosen, cache = self.model, requested_backend(), Cache(self.model)
        result = torch.empty(len(tokens), self.model.config.vocabulary, dtype=torch.float32, device="cpu")
        with self._decoder(1, chosen, self.fused) as decoder, self._on_device(chosen):
            cache.reserve(len(tokens))
            done = 0
            for steps, hidden in read_prompts(self.model, decoder, [Span(cache, 0, tokens[:prefill])]):
                for first in range(0, hidden.shape[0], LOGITS_CHUNK):
                    part = model.on_host(steps.norm_logits(model.rows_of(hidden, first, LOGITS_CHUNK)))
                    result[done : done + len(part)] = part
                    done += len(part)
            for position in range(prefill, len(tokens)):
                request = Request(tokens[: position + 1], 1, cache, Options())
                decoder.seat(0, request)
                decoder.step({0: request})()
                result[position] = model.on_host(decoder.logits)[0]
        return result

    def launches_per_step(self, rows: int) -> int | None:
        """Kernels in the graph or plan of a decoder that has run."""
        return getattr(self._spare.get((True, rows)), "launches", None)

    @contextlib.contextmanager
    def _decoder(self, rows: int, chosen: str, fused: bool) -> Iterator[Decoder]:
        if self._stream is not None:  # shared weights may have been written just now
            with self.lock:  # or this could land in the middle of another thread's capture
                self._stream.wait_stream(torch.cuda.current_stream(self.model.device))
        with self._on_device(chosen):
            decoder = self._spare.pop((fused, rows), None) or self._new_decoder(rows, fused)
        try:
            yield decoder
        finally:  # without the lock: garbage collection can bring any thread here at any time
            decoder.close()
            self._spare[fused, rows] = decoder

    def _new_decoder(self, rows: int, fused: bool) -> Decoder:
        if isinstance(self.model, WebGPUModel):
            return WebGPUDecoder(self.model, rows)
        if not fused:
            return ReferenceDecoder(self.model, rows)
        from fusewright.llm.fused.decoder import FusedDecoder  # imports Triton

        return FusedDecoder(self.model, rows)

    @contextlib.contextmanager
    def _on_device(self, chosen: str) -> Iterator[None]:
        """Our own stream and settings, whatever the caller's are."""
        device = self.model.device
        with (
            self.lock,
            backend(chosen),
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),
            contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
            memory.explained(device, "generating"),
        ):
            yield
