"""Dispatches on their way to the device: batched into one pass, or recorded in a plan."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fusewright.runtime.layout import cdiv
from fusewright.webgpu.limits import SLOT
from fusewright.webgpu.memory import Pool, Storage

if TYPE_CHECKING:
    from fusewright.webgpu.device import Device, Dispatch, Pipeline

BATCH = 512  # dispatches in one submission
MAX_WORK = 2e11  # FLOPs in one submission: drivers kill one that takes seconds
IN_FLIGHT = 32  # submissions that the host may be ahead, which bounds what the driver holds
UPLOAD = 32 * 2**20  # bytes sent at once, for the same reason
MAX_BIND_GROUPS = 8192


class Plan:
    """Recorded work. Calling it queues that work again, on the same tensors, without any checks."""

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.dispatches: list[Dispatch] = []
        # Its results and temporaries have buffers of their own, and it keeps every other tensor alive.
        self.pool = Pool(queue.device.buffer, queue.device.limits.binding_bytes, lambda: None)
        self.kept: set[Storage] = set()
        self.bind_groups: dict[tuple[Any, ...], Any] = {}

    def __call__(self) -> None:
        with self._queue.lock:
            if self._queue.recording is self:
                raise RuntimeError("a plan cannot run while it is being recorded")
            if (outer := self._queue.recording) is not None:
                outer.kept |= self.kept
            self._queue.extend(self.dispatches)

    def __len__(self) -> int:
        return len(self.dispatches)


class Queue:
    def __init__(self, device: "Device") -> None:
        self.device, self.lock = device, threading.RLock()
        self.recording: Plan | None = None
        self.watchers: list[list[str]] = []  # each gets the names of the shaders that are queued
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self.pool = Pool(device.buffer, device.limits.binding_bytes, self._bind_groups.clear)
        self._numbers = device.buffer(BATCH * SLOT, "numbers")
        self._readers = Pool(
            lambda size: device.buffer(size, "reading"), device.limits.binding_bytes, lambda: None
        )
        self._pending: list[Dispatch] = []
        self._work, self._unsent = 0.0, 0
        self._tickets: deque[int] = deque()

    def allocate(self, size: int) -> Storage:
        with self.lock:
            return (self.pool if self.recording is None else self.recording.pool).take(size)

    def bind(self, pipeline: "Pipeline", storages: Sequence[Storage]) -> Any:
        groups = self._bind_groups
        if (plan := self.recording) is not None:
            plan.kept.update(storage for storage in storages if storage.pool is not plan.pool)
            groups = plan.bind_groups
        key = (pipeline.layout, *[storage.buffer for storage in storages])
        if (group := groups.get(key)) is None:
            if len(groups) >= MAX_BIND_GROUPS:
                groups.clear()
            group = groups[key] = self.device.bind(pipeline.layout, self._numbers, key[1:])
        return group

    def extend(self, dispatches: Sequence["Dispatch"]) -> None:
        if self.recording is not None:
            self.recording.dispatches += dispatches
            return
        for names in self.watchers:
            names += [dispatch.pipeline.name for dispatch in dispatches]
        for dispatch in dispatches:
            if len(self._pending) == BATCH or (self._pending and self._work + dispatch.work > MAX_WORK):
                self.submit()
            self._pending.append(dispatch)
            self._work += dispatch.work

    @contextlib.contextmanager
    def record(self) -> Iterator[Plan]:
        with self.lock:
            if self.recording is not None:
                raise RuntimeError("record: another plan is being recorded")
            self.recording = plan = Plan(self)
            try:
                yield plan
            finally:
                self.recording = None
                plan.bind_groups.clear()

    def submit(self, copy: tuple[Any, Any, int] | None = None) -> int:
        with self.lock:
            batch, self._pending, self._work, self._unsent = self._pending, [], 0.0, 0
            if batch:
                self.device.write(self._numbers, 0, b"".join([dispatch.numbers for dispatch in batch]))
            self._tickets.append(ticket := self.device.submit(batch, copy))
            if len(self._tickets) > IN_FLIGHT:
                self.device.wait(self._tickets.popleft())
            return ticket

    def write(self, storage: Storage, offset: int, data: memoryview) -> None:
        """Whole words, after the work that has been queued."""
        with self.lock:
            if self._pending:
                self.submit()
            for start in range(0, len(data), UPLOAD):
                if self._unsent >= UPLOAD:
                    self.device.wait(self.submit())
                self.device.write(storage.buffer, offset + start, piece := data[start : start + UPLOAD])
                self._unsent += max(len(piece), 2**16)

    def read_later(self, storage: Storage, size: int) -> Callable[[], bytearray]:
        """Take a copy after the work that has been queued. The returned function waits for it."""
        with self.lock:
            if self.recording is not None:
                raise RuntimeError("a tensor cannot be read while a plan is being recorded")
            reader = self._readers.take(words := max(cdiv(size, 4) * 4, 4))
            ticket = self.submit((storage.buffer, reader.buffer, words))
        return lambda: self.device.read(reader.buffer, words, ticket)

    def release(self) -> None:
        with self.lock:
            self.pool.release()
            self._readers.release()
            self.device.wait(self.submit())
