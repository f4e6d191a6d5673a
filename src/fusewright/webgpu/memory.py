"""Buffers, handed out again once their tensors are gone.

Dispatches run in order, so a buffer can have a new owner while work on its old contents is still queued.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fusewright.runtime.layout import cdiv

SPARE = 64 * 2**20  # bytes that may lie idle, on top of as many as were ever in use at once


class Storage:
    __slots__ = ("buffer", "pool", "size")

    def __init__(self, pool: "Pool", buffer: Any, size: int) -> None:
        self.pool, self.buffer, self.size = pool, buffer, size

    def __del__(self) -> None:
        self.pool.idle[self.size].append(self.buffer)


class Pool:
    def __init__(self, create: Callable[[int], Any], largest: int, on_release: Callable[[], None]) -> None:
        self._create, self._largest, self._on_release = create, largest, on_release
        self.idle: dict[int, list[Any]] = defaultdict(list)
        self.reserved = 0  # bytes, in use or idle
        self._peak = 0

    def take(self, size: int, *, exact: bool = False) -> Storage:
        """Sizes go up in eighths, so that similar tensors share buffers. Weights are `exact`."""
        grain = 256 if exact and size > 2**16 else max(1 << max(size.bit_length() - 4, 0), 256)
        size = min(cdiv(max(size, 1), grain) * grain, self._largest)
        if self.idle[size]:
            return Storage(self, self.idle[size].pop(), size)
        self._peak = max(self._peak, self.reserved - self._idle_bytes() + size)
        if self.reserved + size > 2 * self._peak + SPARE:
            self.release()
        try:
            buffer = self._create(size)
        except MemoryError:
            self.release()
            buffer = self._create(size)
        self.reserved += size
        return Storage(self, buffer, size)

    def release(self) -> None:
        """Give the idle buffers back to the driver."""
        for size, buffers in list(self.idle.items()):
            while buffers:
                buffers.pop()
                self.reserved -= size
        self._on_release()

    def _idle_bytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in list(self.idle.items()))
