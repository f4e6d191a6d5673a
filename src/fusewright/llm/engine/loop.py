"""What the engine's thread does: it takes turns stepping the schedulers that have someone waiting."""

import contextlib
import queue
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from fusewright.llm.engine.pages import PagePool
from fusewright.llm.engine.prefix_cache import PrefixCache
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import ModelRunner
from fusewright.llm.engine.scheduler import Scheduler
from fusewright.llm.engine.speculation import Speculator

TIME_SLICE = 8  # steps before the next scheduler's turn, since a switch rewrites the runner's rows

Command = Callable[[], None]
Listener = Callable[[list[Any]], None]  # is told once a step which of its calls have news


class Call:
    """The requests of one `generate`, `generate_batch`, `stream` or `score`.

    A thread waits on `events`. An event loop has a `listener` instead, and its calls never pause.
    """

    def __init__(self, requests: Sequence[Request], *, streaming: bool) -> None:
        self.requests, self.streaming = requests, streaming
        self.listener: Listener | None = None
        self.events: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False for progress, True at the end
        self.unfinished = {request for request in requests if request.finish_reason is None}
        self.scheduler: Scheduler | None = None


class EngineLoop:
    """Without continuous batching each call has its own scheduler, so its batches depend on no other call."""

    def __init__(
        self, runner: ModelRunner, max_batch: int, continuous_batching: bool, prefix_caching: bool,
        speculator: Speculator | None = None,
    ) -> None:  # fmt: skip
        self.runner, self.pool, self.speculator = runner, PagePool(runner.allocator), speculator
        self.max_batch = min(max_batch, runner.max_batch)
        self._new_scheduler = partial(Scheduler, runner, self.pool, self.max_batch, speculator=speculator)
        self.shared = self._new_scheduler(interleave=True) if continuous_batching else None
        self.prefix_cache = PrefixCache(self.pool, runner.max_cached_pages) if prefix_caching else None
        self.calls: dict[Request, Call] = {}
        self.runnable: deque[Scheduler] = deque()
        self._steps_taken = 0
        self._failure: RuntimeError | None = None

    def guarded(self, command: Callable[[], object]) -> None:
        """An error that gets this far has left the engine's state unknown. It fails every call, for good."""
        try:
            command()
        except BaseException as error:
            self._failure = RuntimeError(f"the engine has stopped after {error!r}; load the model again")
            self._failure.__cause__ = error
            self.runnable.clear()
            self._fail_calls(set(self.calls.values()))

    def warmup(self, max_batch: int) -> None:
        (self.speculator or self.runner).warmup(min(max_batch, self.max_batch))

    def start(self, call: Call, wait_for_caller: Command) -> None:
        if self._failure is not None:
            self._fail_calls([call])
            return
        requests = [r for r in call.requests if r in call.unfinished]
        call.scheduler = self.shared or self._new_scheduler()
        if len(requests) > self.max_batch:
            # The longest answers go first, so that the batch stays full to the end.
            requests.sort(key=lambda request: request.prompt_length - request.max_computed)
        for request in requests:
            self.calls[request] = call
            call.scheduler.add(request)
        try:
            wait_for_caller()
            longest, num_live = max(len(r.tokens) for r in requests), len(self.pool)
            if not self.pool.allocator.can_hold(num_live, self.pool.peak_pages(longest) - num_live):
                raise _no_room_for(longest)
            self._attach_prefix_cache([r for r in requests if r.probe is None])
        except Exception as error:
            call.scheduler.abort(requests[0], error)
            self._notify(requests[:1])
        self.resume(call)

    def resume(self, call: Call) -> None:
        if call.scheduler is not None and call.unfinished and call.scheduler not in self.runnable:
            self.runnable.append(call.scheduler)

    def abort(self, call: Call) -> None:
        if (scheduler := call.scheduler) is not None:
            for request in call.requests:
                scheduler.abort(request)
                self.calls.pop(request, None)
            call.unfinished.clear()
            call.scheduler = None
            if not scheduler.has_unfinished:
                scheduler.in_flight.clear()
                self._pause(scheduler)

    def step(self) -> None:
        scheduler = self.runnable[0]
        try:
            self._notify(scheduler.step())
            if scheduler.is_stalled:
                self._reclaim_for(scheduler)
        except BaseException as error:  # of a whole batch
            self._fail_batch(scheduler, error)
        self._steps_taken += 1
        if scheduler.is_stalled or self._steps_taken % TIME_SLICE == 0:
            self.runnable.rotate(-1)

    def _attach_prefix_cache(self, requests: Sequence[Request]) -> None:
        cache = self.prefix_cache
        if cache is None and len(requests) > 1:
            cache = PrefixCache.for_batch(
                self.pool, (r.tokens for r in requests), requests[0].weights_version
            )
        for request in requests:
            request.prefix_cache = cache

    def _notify(self, updated: Sequence[Request]) -> None:
        news = []
        for request in list(updated):
            if (call := self.calls.get(request)) is None:
                continue
            if request.finish_reason is not None:
                call.unfinished.discard(request)
            if request.error is not None or not call.unfinished:
                self.abort(call)
                news.append(call)
            elif call.streaming:
                news.append(call)
                if call.listener is None and call.scheduler is not self.shared:
                    self._pause(call.scheduler)  # a stream of its own runs only while it is read
        _announce(news)

    def _fail_calls(self, calls: Collection[Call]) -> None:
        for call in calls:
            for request in call.unfinished:
                request.error, request.finish_reason = self._failure, "error"
            call.unfinished.clear()
            call.scheduler = None
        self.calls.clear()
        _announce(calls)

    def _pause(self, scheduler: Scheduler | None) -> None:
        with contextlib.suppress(ValueError):
            self.runnable.remove(scheduler)  # type: ignore[arg-type]

    def _reclaim_for(self, stalled: Scheduler) -> None:
        """Take the pages of a stream that nobody is reading. Calls that are running will free theirs."""
        holders = [s for call in self.calls.values() if (s := call.scheduler) is not None and s.running]
        if paused := [scheduler for scheduler in holders if scheduler not in self.runnable]:
            self._notify(paused[0].preempt_all())
        elif not holders:
            request = stalled.waiting[0]
            stalled.abort(request, _no_room_for(len(request.tokens)))
            self._notify([request])

    def _fail_batch(self, scheduler: Scheduler, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)
        if self.prefix_cache is not None:
            self.prefix_cache.clear()
        scheduler.in_flight.clear()
        for request in list(scheduler.running or scheduler.waiting):
            scheduler.abort(request, error)
        self._notify([r for r, call in self.calls.items() if call.scheduler is scheduler and r.finish_reason])


def _announce(calls: Collection[Call]) -> None:
    heard = defaultdict[Listener, list[Call]](list)
    for call in calls:
        if call.listener is None:
            call.events.put(not call.unfinished)
        else:
            heard[call.listener].append(call)
    for listener, its_calls in heard.items():
        listener(its_calls)


def _no_room_for(num_tokens: int) -> MemoryError:
    return MemoryError(
        f"too little memory for the KV cache of {num_tokens:,} tokens; try a shorter prompt, a 16-bit dtype"
        " or a smaller model"
    )
