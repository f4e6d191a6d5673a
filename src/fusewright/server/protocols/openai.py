"""What OpenAI's protocols share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from fusewright.llm import LLM, Completion, Delta
from fusewright.server import limits
from fusewright.server.errors import APIError
from fusewright.server.protocols.fields import Body, Model
from fusewright.server.request import JSON, Choice, Usage, Writer

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class PlainFormat(Model):
    type: Literal["text", "json_object"]

    def to_schema(self) -> JSON | None:
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Model):
    name: str = "response"
    description: str | None = None
    json_schema: JSON = Field(alias="schema")
    strict: bool | None = True  # it is enforced either way


class SchemaFormat(Model):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def to_schema(self) -> JSON:
        return self.json_schema.json_schema


class StreamOptions(Model):
    include_usage: bool | None = None


class ChoicesBody(Body):
    """Of completions and chat completions."""

    n: Annotated[int, Field(ge=1, le=limits.MAX_N)] | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    stream_options: StreamOptions | None = None

    def response_schema(self) -> JSON | None:
        return self.response_format.to_schema() if self.response_format else None


class ChoicesWriter(Writer):
    body: ChoicesBody
    object: str
    chunk_object: str
    last_line = "data: [DONE]\n\n"

    @abstractmethod
    def whole_choice(self, choice: Choice) -> JSON: ...

    def chunk(self, *choices: JSON) -> JSON:
        return self._envelope(self.chunk_object, choices)

    def end(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self.chunk() | {"usage": self._usage(choices)}

    def fail(self, error: APIError) -> Iterator[JSON]:
        yield error.openai_body()

    def whole(self, choices: Sequence[Choice]) -> JSON:
        return self._envelope(self.object, list(map(self.whole_choice, choices))) | {
            "usage": self._usage(choices)
        }

    def _envelope(self, kind: str, choices: Sequence[JSON]) -> JSON:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }

    def _usage(self, choices: Sequence[Choice]) -> JSON:
        usage = Usage.of(choices, self.body.n or 1)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def logprob_entries(llm: LLM, output: Delta | Completion) -> list[JSON]:
    """As chat completions and Responses list them. Empty if none were asked for."""

    def entry(token: int, logprob: float) -> JSON:
        raw = llm.token_bytes(token)
        return {
            "token": raw.decode(errors="replace"),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(raw),
        }

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*item) for item in top.items()]}
        for token, logprob, top in zip(
            output.token_ids, output.logprobs or (), output.top_logprobs or (), strict=False
        )
    ]
