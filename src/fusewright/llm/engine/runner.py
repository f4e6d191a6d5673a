"""What the engine asks of a back end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from fusewright.llm.engine.pages import PageAllocator
from fusewright.llm.engine.request import Logprobs, Request

MAX_DRAFTS = 15


class WorkItem(NamedTuple):
    """`count` consecutive positions of one request. Its pages hold those before, and have room for these.

    Recurrent layers read `state_at(start)`, or nothing at 0, and write `state_at(end)`. These may be one.
    A decode item has more than one position if its request has drafts. They are all in one page, and its
    state is left as after the last accepted draft.
    """

    request: Request
    start: int
    count: int  # type: ignore[assignment]  # hides tuple.count

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def tokens(self) -> list[int]:
        """Empty for a decode item whose token has not been delivered yet."""
        return self.request.tokens[self.start : self.end] + self.request.drafts

    @property
    def snapshots(self) -> list[tuple[int, Any]]:
        """Positions, ascending, before which a prefill item also stores the recurrent state, and where."""
        planned = self.request.pages.snapshots
        return [(at, planned[at].data) for at in sorted(planned) if self.start < at <= self.end]


Masks = Mapping[int, bytes]  # see `Grammar.mask`; by the row of each decode position that has one


class Batch(NamedTuple):
    """An item may attend to pages that an earlier item of the same batch writes.

    It never starts from a recurrent state that the batch writes, and a request has at most one item.
    """

    prefill: Sequence[WorkItem] = ()  # these only fill the KV cache
    decode: Sequence[WorkItem] = ()  # these sample a token after each position
    # Set if a decode item has a grammar. The runner calls it once, between queueing the forward pass and the
    # sampling. It waits for the earlier steps, so requests may end and lose their pages and `runner_state`.
    build_masks: Callable[[], Masks] | None = None


class StepOutput(NamedTuple):
    tokens: Sequence[int] = ()  # a row for each decode position; any value after a rejected draft
    logprobs: Mapping[int, Logprobs] = {}  # by row, where they are asked for


PendingOutput = Callable[[], StepOutput]  # waits for the step; may be called again, and at any later time


class ModelRunner(Protocol):
    """Runs one model's batches on one code path. All but `begin_call` is called on the engine's thread."""

    max_batch: int  # decode items in a batch
    max_prefill_tokens: int  # in a batch
    queue_depth: int  # decode batches to submit before the first one's output is read
    max_cached_pages: int  # that a prefix cache may keep for later calls
    short_context: int  # with more tokens than this, LongRoPE has other frequencies at every position

    @property
    def allocator(self) -> PageAllocator: ...

    def submit(self, batch: Batch) -> PendingOutput:
        """Queue the batch. A decode item with no tokens takes the one that its request last sampled."""

    def warmup(self, max_batch: int) -> None:
        """Compile and capture whatever batches of up to that size can need."""

    def num_launches(self, rows: int) -> int | None:
        """In a decode step of that many rows, once one has been captured."""

    def begin_call(self) -> Callable[[], None]:
        """Called on the caller's thread, which may have queued writes to shared weights.

        The engine's thread calls the result, to order its own work after those.
        """

    def activate(self) -> AbstractContextManager[Any]:
        """The stream and the thread-local settings that the runner needs."""


class Verifier(ModelRunner, Protocol):
    """A runner whose decode items may have drafts."""

    max_verified: int  # positions in a decode batch that has any drafts
    step_size: float  # proportional to the time of a plain step of one row, among runners of its kind

    def warmup(self, max_batch: int, *, verify: bool = False) -> None:
        """With `verify`, for batches that have drafts too."""

    def step_cost(self, rows: int, drafts: int) -> float:
        """An estimate, in plain steps of one row. With drafts it counts the wait for the host."""
