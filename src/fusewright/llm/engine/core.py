"""The callers' side of the engine.

All scheduling and device work happens on the engine's own thread. Callers only put commands on one queue and
wait on another, so Ctrl-C, garbage collection or a slow reader can never leave shared state half changed, and
a caller's stream and autograd mode are never touched.
"""

import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial

from fusewright.llm.engine.loop import Call, Command, EngineLoop
from fusewright.llm.engine.request import Request

Inbox = queue.SimpleQueue[tuple[EngineLoop, Command] | None]

_threads: weakref.WeakKeyDictionary[threading.Thread, Inbox] = weakref.WeakKeyDictionary()


class Engine:
    def __init__(self, loop: EngineLoop) -> None:
        self.loop, self._pid = loop, os.getpid()
        self._inbox = Inbox()
        thread = threading.Thread(target=_serve, args=(self._inbox,), name="fusewright-engine", daemon=True)
        _threads[thread] = self._inbox
        weakref.finalize(self, self._inbox.put, None)
        thread.start()

    @property
    def is_forked(self) -> bool:
        """Whether this is a child process, in which the engine's thread does not exist."""
        return os.getpid() != self._pid

    def run(self, requests: Sequence[Request], *, streaming: bool = False) -> Generator[None, None, None]:
        """Finish the requests or raise their first error. Yields at the end, or if `streaming` each token."""
        call = Call(requests, streaming=streaming)
        if not call.unfinished:
            return
        is_done = False
        try:
            self.start(call)
            while not (is_done := call.events.get()):
                yield
                self._check_process()
                if self.loop.shared is None and call.events.empty():
                    self._post(partial(self.loop.resume, call))
        finally:
            if not is_done:
                self.abort(call)
        for request in requests:
            if request.error is not None:
                raise request.error
        yield

    def start(self, call: Call) -> None:
        self._check_process()
        self._post(partial(self.loop.start, call, self.loop.runner.begin_call()))

    def abort(self, call: Call) -> None:
        """Safe in a finalizer, and after the call has ended."""
        self._inbox.put((self.loop, partial(self.loop.abort, call)))

    def execute(self, function: Callable[[], object]) -> None:
        """Run `function` on the engine's thread, after every command that is already queued."""
        outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def command() -> None:
            try:
                function()
                outcome.put(None)
            except BaseException as error:
                outcome.put(error)

        self._post(command)
        if (error := outcome.get()) is not None:
            raise error

    def _post(self, command: Command) -> None:
        self._check_process()
        self._inbox.put((self.loop, command))

    def _check_process(self) -> None:
        if self.is_forked:
            raise forked_error()


def forked_error() -> RuntimeError:
    return RuntimeError(
        "this process was forked while the model was generating; fork before, load the model in the child, or"
        " use the 'spawn' start method"
    )


def _serve(inbox: Inbox) -> None:
    """While idle it holds only the inbox, so that a model that is dropped is freed."""
    while (message := inbox.get()) is not None:
        if not _serve_until_idle(inbox, *message):
            return
        del message


def _serve_until_idle(inbox: Inbox, loop: EngineLoop, command: Command) -> bool:
    """Returns False if told to exit."""
    with contextlib.ExitStack() as stack:
        loop.guarded(lambda: stack.enter_context(loop.runner.activate()))
        loop.guarded(command)
        while loop.runnable or not inbox.empty():
            if inbox.empty():
                loop.guarded(loop.step)
            elif (message := inbox.get()) is None:
                return False
            else:
                loop.guarded(message[1])
    return True


@atexit.register
def _stop_threads() -> None:
    """Python aborts if it shuts down while a daemon thread is inside PyTorch."""
    for thread, inbox in list(_threads.items()):
        inbox.put(None)
        thread.join()
