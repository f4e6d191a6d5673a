"""Drives calls on one back end, for any number of threads and half-read streams.

Every call has its own scheduler, runner and KV caches, so calls cannot disturb each other's results. The
lock is held for one step at a time and never across a `yield`, so an abandoned call blocks no other.
"""

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import Backend, ModelRunner
from fusewright.llm.engine.scheduler import Scheduler


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.idle_runners: dict[int, ModelRunner] = {}  # by batch size; kept for their CUDA graphs
        self._lock = threading.RLock()

    def run(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Finish the requests, yielding after each step."""
        if not (count := sum(request.finish_reason is None for request in requests)):
            return
        try:
            with self.runner(min(count, self.backend.max_batch)) as runner:
                scheduler = Scheduler(runner)
                for request in requests:
                    scheduler.add(request)
                while scheduler.has_unfinished:
                    with self.on_device():
                        scheduler.step()
                    yield
        finally:  # a closed stream or a kept traceback must not hold memory
            for request in requests:
                request.kv_cache = None

    @contextlib.contextmanager
    def runner(self, max_batch: int) -> Iterator[ModelRunner]:
        """Borrow a runner. Use it inside `on_device`."""
        with self._lock:  # or this could land in the middle of another thread's graph capture
            self.backend.begin_call()
        with self.on_device():
            runner = self.idle_runners.pop(max_batch, None) or self.backend.new_runner(max_batch)
        try:
            yield runner
        finally:  # without the lock: garbage collection can bring any thread here at any time
            runner.reset()
            self.idle_runners[max_batch] = runner

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with self._lock, self.backend.activate():
            yield
