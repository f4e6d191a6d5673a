"""A caching allocator: a buffer is reused once its tensors are gone.

Dispatches run in order, so a buffer can be reused while work on its old contents is still queued.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fusewright.runtime.layout import cdiv

SLACK_BYTES = 64 * 2**20  # the pool may reserve this much more than twice its peak usage


class Storage:
    """Owns a buffer, and returns it to its pool when collected."""

    __slots__ = ("buffer", "pool", "size", "version")

    def __init__(self, pool: "Pool", buffer: Any, size: int) -> None:
        self.pool, self.buffer, self.size = pool, buffer, size
        self.version = 0  # counts the writes

    def __del__(self) -> None:
        self.pool.free_lists[self.size].append(self.buffer)


class Pool:
    def __init__(self, create: Callable[[int], Any], max_size: int, on_release: Callable[[], None]) -> None:
        self._create, self._max_size, self._on_release = create, max_size, on_release
        self.free_lists: dict[int, list[Any]] = defaultdict(list)  # by size
        # Else the buffer of a tensor in a reference cycle would be destroyed just as it returns to the pool.
        self._buffers: set[Any] = set()
        self.reserved = 0  # bytes, allocated or free
        self._peak_allocated = 0
        self.version = 0  # counts the writes to all its buffers at once, by the plan that owns it

    def allocate(self, size: int, *, exact: bool = False) -> Storage:
        """Rounds up to one of eight size classes per power of two, for reuse. Weights are `exact`."""
        granularity = 256 if exact and size > 2**16 else max(1 << max(size.bit_length() - 4, 0), 256)
        size = min(cdiv(max(size, 1), granularity) * granularity, self._max_size)
        if self.free_lists[size]:
            return Storage(self, self.free_lists[size].pop(), size)
        self._peak_allocated = max(self._peak_allocated, self.reserved - self._free_bytes() + size)
        if self.reserved + size > 2 * self._peak_allocated + SLACK_BYTES:
            self.release()
        try:
            buffer = self._create(size)
        except MemoryError:
            self.release()
            buffer = self._create(size)
        self._buffers.add(buffer)
        self.reserved += size
        return Storage(self, buffer, size)

    def release(self) -> None:
        """Return the free buffers to the driver."""
        for size, buffers in list(self.free_lists.items()):
            while buffers:
                self._buffers.discard(buffers.pop())
                self.reserved -= size
        self._on_release()

    def _free_bytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in list(self.free_lists.items()))
