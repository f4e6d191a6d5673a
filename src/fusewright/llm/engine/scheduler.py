"""Decides what each batch holds, and keeps the device a few steps ahead of the host."""

import traceback
from collections import deque
from collections.abc import Sequence
from functools import partial

from fusewright.llm.engine.pages import PagePool, PageTable
from fusewright.llm.engine.request import FinishReason, Request
from fusewright.llm.engine.reuse import PrefixReuse
from fusewright.llm.engine.runner import Batch, Masks, ModelRunner, PendingOutput, WorkItem
from fusewright.llm.engine.snapshots import StateReuse
from fusewright.llm.engine.speculation import Speculator, accept

INTERLEAVED_PREFILL_TOKENS = 1024  # between two decode steps, which bounds the gap in a stream


class Scheduler:
    """First come, first served. When pages run out, the newest request is preempted and later recomputed.

    With `interleave`, each step has a small prefill chunk and a decode batch. Without it all prefill comes
    first, in large chunks, which gives more throughput. With a `speculator`, steps are queued only while
    no drafts look worthwhile. No decision depends on the clock.
    """

    def __init__(
        self, runner: ModelRunner, pool: PagePool, max_batch: int, *, interleave: bool = False,
        speculator: Speculator | None = None,
    ) -> None:  # fmt: skip
        self.speculator = speculator
        self.runner, self.pool, self.max_batch, self.interleave = runner, pool, max_batch, interleave
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # in the order of admission
        self.in_flight: deque[tuple[Sequence[WorkItem], PendingOutput]] = deque()
        self.is_stalled = False  # the last step found no pages even for one request
        self._retry_alone: set[Request] = set()  # those of a prefill batch that failed
        self._constrained: set[Request] = set()  # the unfinished ones that have a grammar
        self._updated: list[Request] = []
        self._reuse = (
            StateReuse(pool, runner.queue_depth, self.waiting, self.running)
            if pool.allocator.state_pages
            else PrefixReuse(pool)
        )

    @property
    def has_unfinished(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        if request.finish_reason is None:
            self.waiting.append(request)
            self._reuse.expect(request)
            if request.grammar is not None:
                self._constrained.add(request)

    def abort(self, request: Request, error: BaseException | None = None) -> None:
        if request.finish_reason is None:
            if error is not None:
                traceback.clear_frames(error.__traceback__)  # or it would keep pages and activations alive
            request.error = error
            self._finish(request, "abort" if error is None else "error")

    def step(self) -> list[Request]:
        """Submit one batch, and deliver the oldest if the queue is full. Returns the changed requests."""
        self._updated = []
        prefilled = decoded = False
        while self.in_flight and self._must_catch_up():
            self._deliver()
        if self._reserve_decode_pages():
            prefilled = self._prefill()
            decoded = (self.interleave or not prefilled) and self._decode()
        self.is_stalled = bool(self.waiting) and not (
            prefilled or self.running or self.in_flight or self._updated
        )
        if self.in_flight and (len(self.in_flight) >= self.runner.queue_depth or not (prefilled or decoded)):
            self._deliver()
        return self._updated

    def preempt_all(self) -> list[Request]:
        """Give up every page, for another scheduler's sake. Returns the requests that changed."""
        self._updated = []
        while self.in_flight:
            self._deliver()
        while self.running:
            self._preempt(self.running[-1])
        return self._updated

    def _must_catch_up(self) -> bool:
        """After a verifying step, the host doesn't even know the positions."""
        return self.speculator is not None and (
            _has_drafts(self.in_flight[0][0])
            or self.speculator.wants_tokens([request for request in self.running if _can_decode(request)])
        )

    def _reserve_decode_pages(self) -> bool:
        """Returns False if steps in flight must be delivered first, before anything can be preempted."""
        page_size = self.pool.page_size
        for request in [r for r in self.running if r.num_computed % page_size == 0 and _can_decode(r)]:
            self._release_passed_pages(request)
            while request in self.running and not self.pool.reserve(request.pages, request.num_computed + 1):
                if self.in_flight:
                    return False
                self._preempt(self.running[-1])
        return True

    def _prefill(self) -> bool:
        """Continue the prompt that is under way, and admit more. Returns whether there was anything to do."""
        items: list[WorkItem] = []
        involved: list[Request] = []
        is_continuing = bool(self.running) and _is_prefilling(self.running[-1])
        if not is_continuing and not self._should_admit():
            return False
        budget = self.runner.max_prefill_tokens
        if self.interleave and any(map(_can_decode, self.running)):
            budget = min(budget, INTERLEAVED_PREFILL_TOKENS)
        request = self.running[-1] if is_continuing else self._admit(items)
        while request is not None:
            involved.append(request)
            # A prompt that is cut must attend through the page table, which is slower. So it begins a batch.
            if items and (
                request.prefill_end - request.num_computed > budget or request in self._retry_alone
            ):
                break
            if (item := self._next_chunk(request, budget)) is not None:
                items.append(item)
                budget -= item.count
            if _is_prefilling(request) or request in self._retry_alone:
                break
            request = self._admit(items)
        if items:
            self._submit_prefill(items, involved)
        elif len(self.running) == 1 and _is_prefilling(self.running[0]):
            self._preempt(self.running[0])  # it has no room to go on, and must not block other schedulers
        return bool(items)

    def _should_admit(self) -> bool:
        """A large batch lets a few slots fall free first, since prefill is more efficient in bulk."""
        wanted = 1 if self.interleave else min(max(self.max_batch // 32, 1), len(self.waiting))
        return bool(self.waiting) and len(self.running) + wanted <= self.max_batch

    def _admit(self, batch: Sequence[WorkItem]) -> Request | None:
        if not self.waiting or len(self.running) == self.max_batch:
            return None
        request = self.waiting[0]
        request.plan(self.runner.short_context)
        headroom = len(self.running) // 4 * len(self.pool.windows)  # or the next steps would preempt it
        if (cached := self._reuse.claim(request, batch, headroom)) is None:
            return None
        request.num_computed = cached
        if request.num_cached is None:
            request.num_cached = cached
        self.running.append(self.waiting.popleft())
        return request

    def _next_chunk(self, request: Request, budget: int) -> WorkItem | None:
        start = request.num_computed
        count = min(request.prefill_end - start, budget)
        self._release_passed_pages(request)
        while count and not self.pool.reserve(request.pages, start + count):
            count //= 2  # a shorter chunk needs fewer pages in windowed layers
        if not count:
            return None
        request.num_computed += count
        self._reuse.publish(request)  # now, so that later prompts of this batch can share the pages
        return WorkItem(request, start, count)

    def _submit_prefill(self, items: Sequence[WorkItem], involved: Sequence[Request]) -> None:
        try:
            self.runner.submit(Batch(prefill=items))
        except Exception as error:
            for request in reversed(involved):
                self._preempt(request)
            for cache in {request.prefix_cache for request in involved if request.prefix_cache is not None}:
                cache.clear()  # it lists pages that were never written
            if len(items) == 1:
                self.abort(items[0].request, error)
            self._retry_alone.update(item.request for item in items if item.request.finish_reason is None)
            return
        for item in items:
            self._reuse.after_prefill(item)
            self._release_passed_pages(request := item.request)
            if request.num_computed == request.max_computed:  # a probe, which samples nothing
                self._finish(request, "length")

    def _decode(self) -> bool:
        page_size = self.pool.page_size
        items: Sequence[WorkItem] = [
            WorkItem(r, r.num_computed, 1)
            for r in self.running
            if _can_decode(r)
            and (r.num_computed % page_size or self.pool.reserve(r.pages, r.num_computed + 1))
        ]
        if not items:
            return False
        self._reuse.before_decode(items)
        if self.speculator is not None and not self.in_flight:
            items = self.speculator.draft(items)
        for request, _, count in items:
            request.num_computed += count
        is_masked = self._constrained and any(item.request in self._constrained for item in items)
        batch = Batch(decode=items, build_masks=partial(self._build_masks, items) if is_masked else None)
        self.in_flight.append((items, self.runner.submit(batch)))
        return True

    def _build_masks(self, items: Sequence[WorkItem]) -> Masks:
        """The device runs the items' forward pass meanwhile."""
        while self.in_flight:
            self._deliver()
        masks, first = dict[int, bytes](), 0
        for request, _, count in items:
            try:
                if request in self._constrained:
                    masks |= {row: mask for row, mask in enumerate(request.next_masks(), first) if mask}
            except Exception as error:
                self.abort(request, error)
            first += count
        return masks

    def _deliver(self) -> None:
        items, pending = self.in_flight.popleft()
        items, (tokens, logprobs) = accept(items, pending()) if _has_drafts(items) else (items, pending())
        for index, ((request, start, _), token) in enumerate(zip(items, tokens, strict=True)):
            if request.finish_reason is not None:  # this step was queued before its end was known
                continue
            self._updated.append(request)
            try:
                if request.probe is None:
                    reason = request.append(token, logprobs.get(index))
                else:
                    reason = "length" if start + 1 == request.max_computed else None
            except Exception as error:
                self.abort(request, error)
                continue
            if reason is not None:
                self._finish(request, reason)
            elif start + 1 == request.decode_end:  # LongRoPE changes its frequencies here
                self._preempt(request)

    def _release_passed_pages(self, request: Request) -> None:
        self._reuse.publish(request)
        self.pool.slide(request.pages, request.num_computed)

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        self.waiting.appendleft(request)
        self._reuse.publish(request)
        request.pages.clear()
        request.num_computed, request.runner_state = 0, None

    def _finish(self, request: Request, reason: FinishReason) -> None:
        table = request.pages
        if request in self.running:
            self.running.remove(request)
            if reason != "error":
                self._reuse.retire(request)
        else:
            self.waiting.remove(request)
        if request.keeps_pages and reason != "error":
            self.pool.allow_eviction(table)
        else:
            table.clear()
        self._retry_alone.discard(request)
        self._constrained.discard(request)
        # Runners and results may refer to the request for a while, and must not keep its memory.
        request.pages, request.runner_state, request.prefix_cache = PageTable(), None, None
        request.draft_state, request.finish_reason = None, reason
        self._updated.append(request)


def _has_drafts(items: Sequence[WorkItem]) -> bool:
    return any(item.count > 1 for item in items)


def _is_prefilling(request: Request) -> bool:
    return request.num_computed < request.prefill_end


def _can_decode(request: Request) -> bool:
    return request.prefill_end <= request.num_computed < request.decode_end
