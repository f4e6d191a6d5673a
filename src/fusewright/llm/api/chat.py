"""A conversation with a loaded model."""

from collections.abc import Generator, Mapping
from typing import Any, Protocol, Unpack

from fusewright.llm.api.frontend import Frontend
from fusewright.llm.api.options import GenerateKwargs
from fusewright.llm.api.outputs import Completion, Stream, TextRequest
from fusewright.llm.engine.core import Engine
from fusewright.llm.engine.pages import PageTable
from fusewright.runtime.checks import Checks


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
        self._pages: dict[Engine, PageTable] = {}  # of the last turn

    def send(self, message: str, **options: Unpack[GenerateKwargs]) -> Completion:
        request, progress = self._start(message, options, streaming=False)
        for _ in progress:
            pass
        return Completion.of(request)

    def stream(self, message: str, **options: Unpack[GenerateKwargs]) -> Stream:
        return Stream(*self._start(message, options, streaming=True))

    def _start(
        self, message: str, options: GenerateKwargs, *, streaming: bool
    ) -> tuple[TextRequest, Generator[None, None, None]]:
        if not isinstance(message, str):
            Checks("chat").fail("message", "be a string", type(message).__name__, TypeError)
        frontend, question = self._frontend, {"role": "user", "content": message}
        request = frontend.request([*self.messages, question], frontend.options(options))
        return request, self._turn(question, request, frontend.engine(), streaming)

    def _turn(
        self, question: Mapping[str, Any], request: TextRequest, engine: Engine, streaming: bool
    ) -> Generator[None, None, None]:
        # The turn takes the pages away while it runs, so that two open streams never write to one.
        pages = self._pages.pop(engine, request.pages)
        request.pages, request.keeps_pages = pages, True
        request.weights_version = self._frontend.model.weights_version()
        try:
            yield from engine.run([request], streaming=streaming)
        finally:
            self._pages = {engine: pages}
        self.messages += [question, {"role": "assistant", "content": Completion.of(request).text}]
