"""The paged KV cache's bookkeeping.

Layers are split into groups of equal size, each with one attention window. A page holds `page_size` positions
of one group's layers. A page lives as long as a page table or a prefix cache refers to it: Python's reference
count is its reference count, so none can leak or be freed twice. A recurrent state is a `Page` too, which
counts as `state_pages` of them.
"""

import contextlib
import weakref
from typing import Any, Protocol


class PageAllocator(Protocol):
    """A back end's memory for pages."""

    page_size: int
    windows: tuple[int, ...]  # of each group
    max_pages: int | None  # the user's limit
    state_pages: int  # what one recurrent state, of all layers, costs in pages; 0 if the model has none

    def can_hold(self, num_live: int, num_new: int) -> bool: ...

    def allocate(self) -> Any:
        """One page's storage, which is freed with its last reference. Raises `MemoryError`."""

    def allocate_state(self) -> Any:
        """As `allocate`, for one recurrent state. It is uninitialised."""

    def copy_state(self, source: Any, target: Any) -> None:
        """Queued in order with the batches."""


class Page:
    __slots__ = ("__weakref__", "data", "is_shared")

    def __init__(self, data: Any) -> None:
        self.data = data
        self.is_shared = False  # once a prefix cache has listed it, it is never written again


class PageTable:
    """One sequence's pages, by group and then by position. One that the window has passed is None."""

    def __init__(self) -> None:
        self.groups: list[list[Page | None]] = []
        self.states: list[Page] = []  # a ring of recurrent states: see `state_at`
        self.snapshots: dict[int, Page] = {}  # copies of the state before each of these positions
        self.num_published = 0  # leading pages that a prefix cache has been offered
        self.is_long = False  # see `Request.plan`
        # Between a chat's turns: what the pages hold, and the weights that computed it.
        self.tokens: list[int] = []
        self.weights_version = b""

    def state_at(self, position: int) -> Any:
        """The storage for the recurrent state before that position."""
        return self.states[position % len(self.states)].data

    def drop_snapshots_after(self, position: int) -> None:
        self.snapshots = {at: state for at, state in self.snapshots.items() if at <= position}

    def clear(self) -> None:
        self.groups, self.num_published, self.tokens = [], 0, []
        self.states, self.snapshots = [], {}

    def evict(self) -> bool:
        self.clear()
        return False


class Evictable(Protocol):
    def evict(self) -> bool:
        """Drop some pages. Returns whether more may be left."""


class PagePool:
    def __init__(self, allocator: PageAllocator) -> None:
        self.allocator, self.page_size, self.windows = allocator, allocator.page_size, allocator.windows
        self._live: weakref.WeakSet[Page] = weakref.WeakSet()
        self._live_states: weakref.WeakSet[Page] = weakref.WeakSet()
        # What no running request needs, in the order of eviction, and whether each goes only after the rest.
        self._evictable: weakref.WeakKeyDictionary[Evictable, bool] = weakref.WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._live) + len(self._live_states) * self.allocator.state_pages

    def num_pages(self, positions: int) -> int:
        return -(-positions // self.page_size)

    def first_visible(self, position: int, window: int) -> int:
        """The first page that a query at `position` attends to."""
        return max(position + 1 - window, 0) // self.page_size

    def peak_pages(self, positions: int) -> int:
        """The fewest pages with which one sequence can reach that many positions."""
        kv = sum(min(self.num_pages(positions), self.num_pages(window - 1) + 1) for window in self.windows)
        return kv + self.allocator.state_pages

    def allow_eviction(self, holder: Evictable, *, last: bool = False) -> None:
        self._evictable[holder] = last

    def forbid_eviction(self, holder: Evictable) -> None:
        self._evictable.pop(holder, None)

    def make_room(self, count: int, *, is_spare: bool = False) -> bool:
        """Evict until `count` more pages fit. Returns whether they do. Spares never evict what goes last."""
        if count <= 0 or self.allocator.can_hold(len(self), count):
            return True
        for holder, is_last in sorted(self._evictable.items(), key=lambda entry: entry[1]):
            has_more = not (is_last and is_spare)
            while has_more:
                has_more = holder.evict()
                if self.allocator.can_hold(len(self), count):
                    return True
        return False

    def reserve(self, table: PageTable, end: int, total: int = 0) -> bool:
        """Extend the table to `end` positions, or to `total` in groups whose window would keep them all.

        A table with no recurrent state also gets one.
        """
        table.groups = table.groups or [[] for _ in self.windows]
        counts = [
            self.num_pages(max(end, total) if window >= total else end) - len(pages)
            for window, pages in zip(self.windows, table.groups, strict=True)
        ]
        state_pages = 0 if table.states else self.allocator.state_pages
        if not self.make_room(sum(max(count, 0) for count in counts) + state_pages):
            return False
        try:
            if state_pages:
                table.states = [self._new_state()]
            new = [[Page(self.allocator.allocate()) for _ in range(count)] for count in counts]
        except MemoryError:  # someone else has taken the memory since the allocator last looked
            return False
        for pages, extra in zip(table.groups, new, strict=True):
            self._live.update(extra)
            pages += extra
        return True

    def spare_state(self) -> Page | None:
        """A recurrent state that a request can do without, if there is room for it."""
        with contextlib.suppress(MemoryError):
            if self.make_room(self.allocator.state_pages, is_spare=True):
                return self._new_state()
        return None

    def slide(self, table: PageTable, position: int) -> None:
        """Give back the pages that no query from `position` on can see."""
        for window, pages in zip(self.windows, table.groups, strict=False):
            index = self.first_visible(position, window) - 1
            while index >= 0 and pages[index] is not None:
                pages[index], index = None, index - 1

    def truncate(self, table: PageTable, length: int) -> int:
        """Keep up to `length` positions, and make the next one writable. Returns how many are kept."""
        if self.allocator.state_pages:
            usable = (at for at in table.snapshots if at <= length and self._is_writable(table, at))
            length = max(usable, default=0)
            table.drop_snapshots_after(length)
        elif not self._is_writable(table, length):
            length -= length % self.page_size
        for window, pages in zip(self.windows, table.groups, strict=False):
            del pages[self.num_pages(length) :]
            if None in pages[self.first_visible(length, window) :]:
                table.clear()
                return 0
        table.num_published = min(table.num_published, length // self.page_size)
        self.slide(table, length)
        return length

    def _is_writable(self, table: PageTable, position: int) -> bool:
        """Whether a sequence can go on from there and leave the shared pages as they are."""
        column = (pages[position // self.page_size] for pages in table.groups)
        return position % self.page_size == 0 or not any(page and page.is_shared for page in column)

    def _new_state(self) -> Page:
        self._live_states.add(state := Page(self.allocator.allocate_state()))
        return state
