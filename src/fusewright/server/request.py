"""The one request type that every protocol is translated into, and what a protocol does with the answer."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusewright.llm import LLM, AsyncStream, Completion, Delta, Scores
from fusewright.server.errors import APIError

JSON = dict[str, Any]

# ASCII only, because some clients take U+2028 and U+0085 for the end of an event's line.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Any]  # each as the library takes it
    options: JSON  # the library's; None is the default
    n: int = 1  # choices for each prompt
    scores_prompts: bool = False

    @property
    def is_plain(self) -> bool:
        """One choice, and no grammar to compile."""
        has_grammar = any(
            self.options.get(name) is not None for name in ("json_schema", "regex", "grammar", "tools")
        )
        return len(self.prompts) * self.n == 1 and not has_grammar


def sampling_defaults(llm: LLM) -> JSON:
    """The checkpoint's. The library would fall back on a `top_k` of 50, which no client expects."""
    stored = {name: value for name, value in llm.generation_config.items() if value is not None}
    temperature = stored.get("temperature", 1.0) if stored.get("do_sample") else 0.0
    return {"temperature": temperature, "top_p": stored.get("top_p", 1.0), "top_k": stored.get("top_k", 0)}


@dataclass
class Choice:
    index: int
    prompt: Any
    stream: AsyncStream
    prompt_scores: Scores | None = None
    deltas: list[Delta] = field(default_factory=list)  # kept if they are not streamed

    @property
    def completion(self) -> Completion:
        assert self.stream.completion is not None
        return self.stream.completion


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int
    reasoning: int

    @classmethod
    def of(cls, choices: Sequence[Choice], n: int = 1) -> "Usage":
        """A prompt counts once, however many choices it has."""
        completions = [choice.completion for choice in choices]
        return cls(
            sum(completion.prompt_tokens for completion in completions[::n]),
            sum(completion.cached_tokens for completion in completions[::n]),
            sum(len(completion.token_ids) for completion in completions),
            sum(completion.reasoning_tokens for completion in completions),
        )


class Writer(ABC):
    """Writes one answer in a protocol's terms: as events, or as one body."""

    id_prefix: str
    last_line = ""  # of a stream

    def __init__(self, body: Any, llm: LLM, model_name: str) -> None:
        self.body, self.llm, self.model_name = body, llm, model_name
        self.id, self.created = new_id(self.id_prefix), int(time.time())

    @abstractmethod
    def start(self, choices: Sequence[Choice]) -> Iterable[JSON]: ...

    @abstractmethod
    def update(self, choice: Choice, delta: Delta) -> Iterable[JSON]: ...

    @abstractmethod
    def end(self, choices: Sequence[Choice]) -> Iterable[JSON]: ...

    @abstractmethod
    def fail(self, error: APIError) -> Iterable[JSON]:
        """In place of `end`, when it is too late for a status code."""

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> JSON:
        """The body of an answer that is not streamed."""

    def encode(self, events: Iterable[JSON]) -> str:
        """As server-sent events. One that has a type is named after it."""
        return "".join(
            f"event: {event['type']}\ndata: {to_json(event)}\n\n"
            if "type" in event
            else f"data: {to_json(event)}\n\n"
            for event in events
        )

    def replay(self, choice: Choice) -> None:
        """For a writer whose whole body is what its events add up to."""
        for delta in choice.deltas:
            list(self.update(choice, delta))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
