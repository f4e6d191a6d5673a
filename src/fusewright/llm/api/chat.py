"""A conversation with a loaded model."""

import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol, Unpack

from fusewright.llm.api.frontend import Frontend
from fusewright.llm.api.options import GenerateKwargs
from fusewright.llm.api.outputs import Completion, Stream, TextRequest
from fusewright.llm.engine.core import Engine
from fusewright.llm.engine.pages import PageTable
from fusewright.llm.text.prompts import is_chat
from fusewright.llm.text.tool_prompt import Message
from fusewright.runtime.checks import Checks

Turn = str | Message | Sequence[Message]  # the user's text, or messages such as the results of tool calls


class _Loaded(Protocol):
    _frontend: Frontend


class Chat:
    """A conversation. Each turn prefills only what the KV cache of the last one does not hold.

    `messages` gains a turn when its answer is complete, so one that fails or is abandoned leaves no
    trace. It may be edited between turns.
    """

    def __init__(self, llm: _Loaded, system: str | None = None) -> None:
        self.messages: list[Mapping[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._frontend = llm._frontend
        # Of the last turn. An engine that `sync_weights` has replaced must not be kept alive.
        self._pages = weakref.WeakKeyDictionary[Engine, PageTable]()

    def send(self, message: Turn, **options: Unpack[GenerateKwargs]) -> Completion:
        """Add a turn to the conversation, and return the model's answer as a `Completion`."""
        request, progress = self._start(message, options, streaming=False)
        for _ in progress:
            pass
        return Completion.of(request)

    def stream(self, message: Turn, **options: Unpack[GenerateKwargs]) -> Stream:
        """Add a turn to the conversation, and return a `Stream` of the model's answer."""
        return Stream(*self._start(message, options, streaming=True))

    def _start(
        self, message: Turn, options: GenerateKwargs, *, streaming: bool
    ) -> tuple[TextRequest, Generator[None, None, None]]:
        frontend, new = self._frontend, _as_messages(message)
        request = frontend.request([*self.messages, *new], frontend.options(options))
        return request, self._turn(new, request, frontend.engine(), streaming)

    def _turn(
        self, new: list[Message], request: TextRequest, engine: Engine, streaming: bool
    ) -> Generator[None, None, None]:
        # The turn takes the pages away while it runs, so that two open streams never write to one.
        pages = self._pages.pop(engine, request.pages)
        request.pages, request.keeps_pages = pages, True
        request.weights_version = self._frontend.model.weights_version()
        try:
            yield from engine.run([request], streaming=streaming)
        finally:
            self._pages = weakref.WeakKeyDictionary({engine: pages})
        self.messages += [*new, _answer(request)]


def _as_messages(turn: Any) -> list[Message]:
    if isinstance(turn, str):
        return [{"role": "user", "content": turn}]
    if not isinstance(turn, Mapping) and not is_chat(turn):
        Checks("chat").fail(
            "message", "be a string, a dict or a list of dicts", type(turn).__name__, TypeError
        )
    return [turn] if isinstance(turn, Mapping) else list(turn)


def _answer(request: TextRequest) -> Message:
    """Its text, which templates give back token for token, unless that loses its calls or markers."""
    done = Completion.of(request)
    assert done.message is not None and request.reader is not None
    if "tool_calls" in done.message or request.reader.text_is_lossy:
        return done.message
    return {"role": "assistant", "content": done.text}
