"""Prefix reuse for models with recurrent layers.

A KV cache can be cut back to any position, but a recurrent state can't. So a request can resume only where an
earlier one left a snapshot of its state, and this module decides where those go. A snapshot is written once,
and a request starts from a copy of it.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

from fusewright.llm.engine.pages import PagePool
from fusewright.llm.engine.prefix_cache import branch_points
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.reuse import PrefixReuse
from fusewright.llm.engine.runner import WorkItem

MAX_PROMPT_SNAPSHOTS = 4  # that one prefill writes
MAX_CHAT_SNAPSHOTS = 4  # between turns: those at the last prompt's `message_ends`, and the latest


class StateReuse(PrefixReuse):
    """A request needs one state. Its snapshots and the rest of its ring are spares, which `evict` frees."""

    def __init__(
        self, pool: PagePool, queue_depth: int, waiting: Iterable[Request], running: Sequence[Request]
    ) -> None:
        super().__init__(pool)
        self._queue_depth, self._waiting, self._running = queue_depth, waiting, running
        self._arrivals: list[Request] = []  # since the last admission
        pool.allow_eviction(self, last=True)

    def expect(self, request: Request) -> None:
        self._arrivals.append(request)

    def claim(self, request: Request, batch: Sequence[WorkItem], headroom: int) -> int | None:
        self._compare_arrivals()
        table, found = request.pages, self._match(request)
        if any(found.length < at <= found.kv_length for item in batch for at, _ in item.snapshots):
            return None  # the batch may be about to write a better snapshot
        cached = self._resume(request, found)
        source = table.snapshots.get(cached)
        if not request.keeps_pages:
            table.snapshots.clear()
        if self._reserve(request, cached, headroom):
            if source is not None:
                self.pool.allocator.copy_state(source.data, table.state_at(cached))
        else:  # there may be room for the state in place of the snapshot
            cached, source = 0, None
            if not self._reserve(request, 0, headroom):
                return None
        for position in self._plan(request, cached, found.kv_length):
            if (snapshot := self.pool.spare_state()) is not None:
                table.snapshots[position] = snapshot
        return cached

    def after_prefill(self, item: WorkItem) -> None:
        request = item.request
        for position, _ in item.snapshots:
            self._publish_snapshot(request, position, keep=position in request.message_ends)

    def before_decode(self, items: Sequence[WorkItem]) -> None:
        for request, start, _ in items:
            if request.runner_state is None and request.keeps_pages and self._queue_depth > 1:
                self._grow_ring(request)
            if start % self.pool.page_size == 0 and start >= request.prompt_length and _is_cached(request):
                self._snapshot_page_boundary(request)

    def retire(self, request: Request) -> None:
        super().retire(request)
        table, computed = request.pages, request.num_computed
        # Steps that were queued past the last token have overwritten all but the ring's latest states.
        end = max(min(computed, len(request.tokens) - 1), computed + 1 - len(table.states))
        # A verifying step stores only the state after its last accepted draft.
        if end and not request.drafts and end not in request.drafted_positions:
            table.snapshots[end] = table.states[end % len(table.states)]
        table.states = []
        table.drop_snapshots_after(len(table.tokens))
        for position in [at for at in table.snapshots if at >= request.prompt_length]:
            self._publish_snapshot(request, position, keep=position == end)
        needed = {end, *request.message_ends}
        for position in sorted(table.snapshots, key=lambda at: (at in needed, at))[:-MAX_CHAT_SNAPSHOTS]:
            del table.snapshots[position]

    def evict(self) -> bool:
        """Give up one ring or snapshot, beginning with the newest request."""
        for request in (*islice(self._waiting, 1), *reversed(self._running)):
            table = request.pages
            if len(table.states) > 1 and not request.drafts:
                table.states = [table.states[request.num_computed % len(table.states)]]
                return True
            if table.snapshots:
                del table.snapshots[min(table.snapshots)]
                return True
        return False

    def _compare_arrivals(self) -> None:
        """Where the prompts of one call part is known before any of them has run."""
        arrivals, self._arrivals = [r for r in self._arrivals if r.prefix_cache is not None], []
        if len(arrivals) > 1:
            found = branch_points([request.tokens[:-1] for request in arrivals], self.pool.page_size)
            for request, positions in zip(arrivals, found, strict=True):
                request.branch_points = positions

    def _plan(self, request: Request, cached: int, kv_length: int) -> list[int]:
        """Where the prefill should leave snapshots, the most useful first."""
        ends, page_size = request.message_ends[::-1], self.pool.page_size
        wanted = [*(ends if request.keeps_pages else ()), kv_length, *request.branch_points]
        if _is_cached(request):
            wanted += [end - end % page_size for end in (*ends, request.prefill_end)]
        return [at for at in dict.fromkeys(wanted) if cached < at <= request.prefill_end][
            :MAX_PROMPT_SNAPSHOTS
        ]

    def _publish_snapshot(self, request: Request, position: int, *, keep: bool) -> None:
        """Offer it to the prefix cache. With `keep`, a chat holds on to it too."""
        table, cache = request.pages, request.prefix_cache
        if cache is not None and position % self.pool.page_size == 0:
            cache.publish_snapshot(table, request.tokens[:position], request.weights_version)
        if not (keep and request.keeps_pages):
            del table.snapshots[position]

    def _grow_ring(self, request: Request) -> None:
        """So that the state at the end of the answer outlives the steps that are queued after it."""
        ring = [self.pool.spare_state() for _ in range(self._queue_depth - 1)]
        if len(spares := [state for state in ring if state is not None]) == len(ring):
            spares.insert(request.num_computed % self._queue_depth, *request.pages.states)
            request.pages.states = spares

    def _snapshot_page_boundary(self, request: Request) -> None:
        """It takes the place of the previous one, so that a long answer does not fill the cache."""
        table, position = request.pages, request.num_computed
        if (previous := position - self.pool.page_size) >= request.prompt_length:
            table.snapshots.pop(previous, None)
        if (snapshot := self.pool.spare_state()) is not None:
            self.pool.allocator.copy_state(table.state_at(position), snapshot.data)
            table.snapshots[position] = snapshot


def _is_cached(request: Request) -> bool:
    """Whether later calls can reuse what it computes."""
    return request.prefix_cache is not None and request.prefix_cache.only is None
