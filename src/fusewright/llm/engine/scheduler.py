"""Decides what each batch holds, and keeps the device a few steps ahead of the host."""

from collections import deque
from collections.abc import Sequence

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import Batch, ModelRunner, PendingTokens, WorkItem


class Scheduler:
    """First come, first served, and prefill before decode.

    A prompt's last token is left to the first decode step, so prefill needs no logits.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.in_flight: deque[tuple[Sequence[WorkItem], PendingTokens]] = deque()

    @property
    def has_unfinished(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        if request.finish_reason is None:
            self.waiting.append(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "abort"
            (self.running if request in self.running else self.waiting).remove(request)
            request.kv_cache = None

    def step(self) -> list[Request]:
        """Fill the runner's queue, and deliver the oldest step's tokens. Returns the requests served."""
        while self.waiting and len(self.running) < self.runner.max_batch:
            self.running.append(self.waiting.popleft())
        while items := self._schedule_prefill():
            self._submit(Batch(prefill=items))
        while len(self.in_flight) < self.runner.queue_depth and (items := self._schedule_decode()):
            self.in_flight.append((items, self._submit(Batch(decode=items))))
        return self._deliver(*self.in_flight.popleft()) if self.in_flight else []

    def _schedule_prefill(self) -> list[WorkItem]:
        """The next chunk, which packs short prompts together and cuts long ones."""
        items, budget = [], self.runner.max_prefill_tokens
        for request in self.running:
            if (count := min(request.prompt_length - 1 - request.num_computed, budget)) > 0:
                items.append(WorkItem(request, request.num_computed, count))
                budget -= count
        return items

    def _schedule_decode(self) -> list[WorkItem]:
        return [WorkItem(r, r.num_computed, 1) for r in self.running if r.num_computed + 1 < r.max_length]

    def _submit(self, batch: Batch) -> PendingTokens:
        pending = self.runner.submit(batch)
        for item in (*batch.prefill, *batch.decode):
            item.request.num_computed = item.end
        return pending

    def _deliver(self, items: Sequence[WorkItem], pending: PendingTokens) -> list[Request]:
        served = []
        for (request, _, _), token in zip(items, pending(), strict=True):
            if request.finish_reason is None:  # else this step was queued before its end was known
                request.append(token)
                served.append(request)
                if request.finish_reason is not None:
                    self.running.remove(request)
                    request.kv_cache = None  # which frees it now, unless a chat holds on to it
        return served
