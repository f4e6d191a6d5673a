"""The command queue: batches dispatches into one compute pass, or records them in a plan."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from fusewright.runtime.layout import cdiv
from fusewright.webgpu.dispatch import Dispatch, Pipeline
from fusewright.webgpu.limits import UNIFORM_SLOT_BYTES
from fusewright.webgpu.memory import Pool, Storage

if TYPE_CHECKING:
    from fusewright.webgpu.device import Device

MAX_BATCH = 512  # dispatches per submission
MAX_WORK = 2e11  # FLOPs per submission: drivers kill one that takes seconds
MAX_IN_FLIGHT = 32  # submissions that the host may run ahead, which bounds the driver's memory
UPLOAD_CHUNK_BYTES = 32 * 2**20  # for the same reason
MAX_BIND_GROUPS = 8192


class Observer(Protocol):
    """What an open `Tape` is told about: calls of the engine's methods, and dispatches."""

    def apply(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def observe(self, shader: str, reads: Mapping[str, Any], writes: Mapping[str, Any]) -> None: ...


class _ThreadState(threading.local):
    observer: Observer | None = None


class Plan:
    """Recorded work, like a CUDA graph. Calling it replays that work on the same tensors, without checks."""

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.dispatches: list[Dispatch] = []
        # Results and temporaries come from a private pool. `kept` keeps every other tensor alive.
        self.pool = Pool(queue.device.buffer, queue.device.limits.binding_bytes, lambda: None)
        self.kept: set[Storage] = set()
        self.written: set[Storage | Pool] = {self.pool}
        self.bind_groups: dict[tuple[Any, ...], Any] = {}

    def __call__(self) -> None:
        """Queue the recorded work again."""
        with self._queue.lock:
            if self._queue.recording is self:
                raise RuntimeError("a plan cannot run while it is being recorded")
            if self._queue.thread.observer is not None:
                raise RuntimeError(
                    "a tape cannot see into a plan: run the plan outside it, or under tape.paused()"
                )
            if (outer := self._queue.recording) is not None:
                outer.kept |= self.kept
            self._queue.extend(self.dispatches)
            self._queue.mark_written(self.written)

    def __len__(self) -> int:
        return len(self.dispatches)


class Queue:
    def __init__(self, device: "Device") -> None:
        self.device, self.lock = device, threading.RLock()
        self.recording: Plan | None = None
        self.thread = _ThreadState()
        self.watchers: list[list[str]] = []  # each gets the names of the shaders that are queued
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self.pool = Pool(device.buffer, device.limits.binding_bytes, self._bind_groups.clear)
        self._uniforms = device.buffer(MAX_BATCH * UNIFORM_SLOT_BYTES, "uniform")
        self._readback_pool = Pool(
            lambda size: device.buffer(size, "readback"), device.limits.binding_bytes, lambda: None
        )
        self._pending: list[Dispatch] = []
        self._pending_work, self._staged_bytes = 0.0, 0
        self._in_flight: deque[int] = deque()

    def allocate(self, size: int) -> Storage:
        with self.lock:
            return (self.pool if self.recording is None else self.recording.pool).allocate(size)

    def bind(self, pipeline: Pipeline, storages: Sequence[Storage]) -> Any:
        cache = self._bind_groups
        if (plan := self.recording) is not None:
            plan.kept.update(storage for storage in storages if storage.pool is not plan.pool)
            cache = plan.bind_groups
        key = (pipeline.layout, *[storage.buffer for storage in storages])
        if (bind_group := cache.get(key)) is None:
            if len(cache) >= MAX_BIND_GROUPS:
                cache.clear()
            bind_group = cache[key] = self.device.bind(pipeline.layout, self._uniforms, key[1:])
        return bind_group

    def extend(self, dispatches: Sequence[Dispatch]) -> None:
        if self.recording is not None:
            self.recording.dispatches += dispatches
            return
        for names in self.watchers:
            names += [dispatch.pipeline.name for dispatch in dispatches]
        for dispatch in dispatches:
            if len(self._pending) == MAX_BATCH or (
                self._pending and self._pending_work + dispatch.work > MAX_WORK
            ):
                self.submit()
            self._pending.append(dispatch)
            self._pending_work += dispatch.work

    def mark_written(self, targets: Iterable[Storage | Pool]) -> None:
        """Advance their versions, now and at each run of the plan that is being recorded."""
        plan = self.recording
        for target in targets:
            target.version += 1
            if plan is not None and (isinstance(target, Pool) or target.pool is not plan.pool):
                plan.written.add(target)

    def current_plan(self) -> Plan | None:
        """The one that this thread is recording. Another thread would hold the lock."""
        with self.lock:
            return self.recording

    @contextlib.contextmanager
    def observed(self, observer: Observer | None) -> Iterator[None]:
        outer, self.thread.observer = self.thread.observer, observer
        try:
            yield
        finally:
            self.thread.observer = outer

    @contextlib.contextmanager
    def record(self) -> Iterator[Plan]:
        with self.lock:
            if self.recording is not None:
                raise RuntimeError("record: another plan is being recorded")
            if self.thread.observer is not None:
                raise RuntimeError("record: a tape is open; open the tape inside the recording instead")
            self.recording = plan = Plan(self)
            try:
                yield plan
            finally:
                self.recording = None
                plan.bind_groups.clear()

    def submit(self, copy: tuple[Any, Any, int] | None = None) -> int:
        with self.lock:
            batch, self._pending, self._pending_work, self._staged_bytes = self._pending, [], 0.0, 0
            if batch:
                self.device.write(self._uniforms, 0, b"".join([dispatch.uniforms for dispatch in batch]))
            self._in_flight.append(submission := self.device.submit(batch, copy))
            if len(self._in_flight) > MAX_IN_FLIGHT:
                self.device.wait(self._in_flight.popleft())
            return submission

    def write(self, storage: Storage, offset: int, data: memoryview) -> None:
        """Upload whole 4-byte words, ordered after the work queued so far."""
        with self.lock:
            storage.version += 1
            if self._pending:
                self.submit()
            for start in range(0, len(data), UPLOAD_CHUNK_BYTES):
                if self._staged_bytes >= UPLOAD_CHUNK_BYTES:
                    self.device.wait(self.submit())
                chunk = data[start : start + UPLOAD_CHUNK_BYTES]
                self.device.write(storage.buffer, offset + start, chunk)
                self._staged_bytes += max(len(chunk), 2**16)

    def read_async(self, storage: Storage, size: int) -> Callable[[], bytearray]:
        """Queue a copy to a readback buffer. The returned function waits for it, and returns its bytes."""
        with self.lock:
            if self.recording is not None:
                raise RuntimeError("a tensor cannot be read while a plan is being recorded")
            readback = self._readback_pool.allocate(padded := max(cdiv(size, 4) * 4, 4))
            submission = self.submit((storage.buffer, readback.buffer, padded))
        return lambda: self.device.read(readback.buffer, padded, submission)

    def release(self) -> None:
        with self.lock:
            self.pool.release()
            self._readback_pool.release()
            self.device.wait(self.submit())
