"""Generation for asyncio. No thread waits for a request: the engine wakes the event loop once a step."""

import asyncio
import contextlib
import time
import weakref
from itertools import islice
from typing import Self

from fusewright.llm.api.outputs import Completion, Delta, TextRequest
from fusewright.llm.engine.core import Engine
from fusewright.llm.engine.loop import Call
from fusewright.llm.engine.request import Request

# Readers share the GIL with the engine, and one that is woken holds it for some 80 µs. Beyond this rate they
# take turns, and get several tokens at a time.
WAKES_PER_SECOND = 2000


class AsyncStream:
    """Yields a `Delta` whenever there are new tokens. `completion` is None until the last is out.

    The request starts at the first read, and runs to its end unless the stream is closed or dropped.
    """

    def __init__(self, request: TextRequest, engine: Engine) -> None:
        self.completion: Completion | None = None
        self.prompt_token_ids = request.tokens[: request.prompt_length]
        self._request, self._call = request, AsyncCall(engine, request, streaming=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while self.completion is None and await self._call.wait():
            delta = self._request.read()
            if delta.finish_reason in ("stop", "length"):
                self.completion = Completion.of(self._request)
                return delta
            if delta.token_ids and delta.finish_reason is None:  # an error is raised by the next wait
                return delta
        raise StopAsyncIteration

    def close(self) -> None:
        self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._call.abort()


class AsyncCall(Call):
    def __init__(self, engine: Engine, request: Request, *, streaming: bool) -> None:
        super().__init__([request], streaming=streaming)
        self.has_news, self.was_woken = asyncio.Event(), False
        self._engine, self._request, self._is_closed = engine, request, False

    async def wait(self) -> bool:
        """Start the request if need be, and wait for news of it. Returns False once closed."""
        if self.unfinished and not self._is_closed:
            if self.listener is None:
                loop = asyncio.get_running_loop()
                self.listener = _wakers.setdefault(loop, _Waker(loop))
                self._engine.start(self)
            await self.has_news.wait()
            self.has_news.clear()
        if self._request.error is not None:
            raise self._request.error
        return not self._is_closed

    def close(self) -> None:
        self.abort()
        self._is_closed = True
        self.has_news.set()

    def abort(self) -> None:
        if self.unfinished and self.listener is not None and not self._is_closed:
            self._engine.abort(self)


class _Waker:
    """Wakes the readers of one event loop: at once for a first or a last token, and otherwise in turn."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._last_turn = loop, time.perf_counter()
        self._due: dict[AsyncCall, None] = {}  # oldest first. They are running, so another step will come.

    def __call__(self, calls: list[AsyncCall]) -> None:
        """On the engine's thread."""
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._wake, calls)

    def _wake(self, calls: list[AsyncCall]) -> None:
        self._due |= dict.fromkeys(calls)
        urgent = [call for call in calls if not (call.was_woken and call.unfinished)]
        now = time.perf_counter()
        if turns := int((now - self._last_turn) * WAKES_PER_SECOND):
            self._last_turn = now
        for call in [*urgent, *islice(self._due, turns)]:
            self._due.pop(call, None)
            call.was_woken = True
            call.has_news.set()


_wakers = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Waker]()
