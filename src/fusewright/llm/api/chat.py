"""A conversation with a loaded model."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Protocol, Unpack

from fusewright.llm.api.frontend import Frontend
from fusewright.llm.api.options import GenerateKwargs, resolve
from fusewright.llm.api.outputs import Completion, Stream
from fusewright.llm.engine.core import Engine
from fusewright.llm.engine.request import Request
from fusewright.runtime.checks import Checks


class _Loaded(Protocol):
    _frontend: Frontend


class _CachedTurn(NamedTuple):
    engine: Engine
    kv_cache: Any
    tokens: list[int]  # whose keys and values it holds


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
        self._cached: _CachedTurn | None = None

    def send(self, message: str, **options: Unpack[GenerateKwargs]) -> Completion:
        stream = self.stream(message, **options)
        for _ in stream:
            pass
        assert stream.completion is not None
        return stream.completion

    def stream(self, message: str, **options: Unpack[GenerateKwargs]) -> Stream:
        if not isinstance(message, str):
            Checks("chat").fail("message", "be a string", type(message).__name__, TypeError)
        frontend, question = self._frontend, {"role": "user", "content": message}
        request = frontend.request([*self.messages, question], resolve(options, frontend.generation_config))
        return Stream(request, self._turn(question, request, frontend.engine()))

    def _turn(
        self, question: Mapping[str, Any], request: Request, engine: Engine
    ) -> Generator[None, None, None]:
        # The turn takes the cache away while it runs, so that two open streams never write to one.
        cached, self._cached = self._cached, None
        if cached is None or cached.engine is not engine:
            cached = _CachedTurn(engine, engine.backend.new_kv_cache(), [])
        request.kv_cache = cached.kv_cache
        request.num_computed = _common_prefix(cached.tokens, request.tokens[:-1])
        try:
            yield from engine.run([request])
        finally:
            self._cached = cached._replace(
                tokens=request.tokens[: min(request.num_computed, len(request.tokens) - 1)]
            )
        self.messages += [question, {"role": "assistant", "content": Completion.of(request).text}]


def _common_prefix(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
