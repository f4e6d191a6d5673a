"""What the engine asks of a back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from fusewright.llm.engine.request import Request


class WorkItem(NamedTuple):
    """`count` consecutive positions of one request. Those before `start` are in its KV cache."""

    request: Request
    start: int
    count: int  # type: ignore[assignment]  # hides tuple.count

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def tokens(self) -> list[int]:
        """Empty for a decode item whose token is still on the device."""
        return self.request.tokens[self.start : self.end]


class Batch(NamedTuple):
    prefill: Sequence[WorkItem] = ()  # these only fill the KV cache
    decode: Sequence[WorkItem] = ()  # these take one token each, and sample the next


PendingTokens = Callable[[], Sequence[int]]  # waits, and returns one token for each decode item


class ModelRunner(Protocol):
    """Runs one scheduler's batches on a device."""

    max_batch: int  # decode items in a batch
    max_prefill_tokens: int  # in a batch
    queue_depth: int  # decode batches that may be submitted before the first one's tokens are read
    num_launches: int | None  # in a decode step, once one has been captured

    def submit(self, batch: Batch) -> PendingTokens:
        """Queue the batch. A request of the previous decode batch continues from the token sampled there."""

    def prefill_logits(self, item: WorkItem) -> Iterator[Any]:
        """Prefill one item, and yield its logits on the host, some rows at a time."""

    def decode_logits(self) -> Any:
        """The logits of the latest decode step's first row, on the host."""

    def reset(self) -> None:
        """Wait for queued work and forget every request, so that another scheduler can use this runner."""


class Backend(Protocol):
    """One loaded model on one code path."""

    name: str
    max_batch: int

    def new_runner(self, max_batch: int) -> ModelRunner: ...

    def new_kv_cache(self) -> Any:
        """An empty one. A runner makes one for each request that has none."""

    def begin_call(self) -> None:
        """Order later work after whatever the calling thread has queued, which may write shared weights."""

    def activate(self) -> AbstractContextManager[Any]:
        """The stream and the thread-local settings that runners need, whatever the caller's are."""
