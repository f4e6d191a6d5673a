"""Starts a request from what has been computed before, and leaves what it computes for later ones."""

from collections.abc import Sequence

from fusewright.llm.engine.pages import PagePool, PageTable
from fusewright.llm.engine.prefix_cache import Match
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import WorkItem


class PrefixReuse:
    """From a chat's last turn or a prefix cache. The methods that do nothing here serve `StateReuse`."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    def expect(self, request: Request) -> None:
        """It has joined the queue."""

    def claim(self, request: Request, batch: Sequence[WorkItem], headroom: int) -> int | None:
        """Fill the page table. Returns how much is already computed, or None if it can't join the batch."""
        cached = self._resume(request, self._match(request))
        return cached if self._reserve(request, cached, headroom) else None

    def after_prefill(self, item: WorkItem) -> None:
        """The item has been submitted."""

    def before_decode(self, items: Sequence[WorkItem]) -> None:
        """The items are about to be submitted."""

    def publish(self, request: Request, *, refresh: bool = False) -> None:
        known = min(request.num_computed, len(request.tokens))
        if request.prefix_cache is not None and (
            refresh or known // self.pool.page_size > request.pages.num_published
        ):
            request.prefix_cache.publish(request.pages, request.tokens[:known], request.weights_version)

    def retire(self, request: Request) -> None:
        """It has ended with no error, so its page table can serve a next turn."""
        self.publish(request, refresh=True)
        request.pages.tokens = request.tokens[: request.num_computed]
        request.pages.weights_version = request.weights_version

    def _match(self, request: Request) -> Match:
        if request.prefix_cache is None:
            return Match(PageTable(), 0, 0)
        return request.prefix_cache.match(request.tokens[:-1], request.weights_version, request.is_long)

    def _resume(self, request: Request, found: Match) -> int:
        """Take the last turn's pages or those found, whichever reach further, and let go of the others."""
        table, length = request.pages, 0
        self.pool.forbid_eviction(table)
        if (table.weights_version, table.is_long) == (request.weights_version, request.is_long):
            length = common_length(table.tokens, request.tokens[:-1])
        length = self.pool.truncate(table, length)
        table.tokens, table.is_long = [], request.is_long
        if found.length > length:
            table.groups, table.num_published = found.pages.groups, found.pages.num_published
            table.snapshots |= found.pages.snapshots
        found.pages.clear()
        return max(length, found.length)

    def _reserve(self, request: Request, cached: int, headroom: int) -> bool:
        pool, table = self.pool, request.pages
        held = sum(page is not None for pages in table.groups for page in pages)
        total = min(len(request.tokens), request.max_computed)
        if pool.make_room(pool.peak_pages(total) - held + headroom) and pool.reserve(
            table, cached + 1, total
        ):
            return True
        table.clear()
        return False


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Of their longest common prefix."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
