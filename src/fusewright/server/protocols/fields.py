"""What the protocols' request bodies share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fusewright.server import limits
from fusewright.server.errors import invalid
from fusewright.server.request import JSON, GenerationRequest

T = TypeVar("T")
Items = Annotated[list[T], Field(max_length=limits.MAX_ITEMS, fail_fast=True)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS, fail_fast=True)]
TokenCount = Annotated[int, Field(ge=0)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Model(BaseModel):
    """Fields that it does not declare are ignored."""

    model_config = ConfigDict(strict=True)


class Options(Model):
    """Fields that are options of the library under the same name. Every protocol takes them."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=limits.MAX_ITEMS)] | None = None
    seed: int | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: JSON | None = None
    regex: str | None = None
    grammar: str | None = None
    chat_template_kwargs: JSON | None = None


class Body(Options):
    model: str
    stream: bool | None = None

    # Fields of other servers and routes that would change the answer, each with the value that turns it off.
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), 1),
        **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier", "xtc_probability", "top_a"), 0),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), False),
        **{name: [] for name in ("bad_words", "allowed_token_ids", "logits_processors", "lora", "documents")},
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
        **dict.fromkeys(("structured_outputs", "truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds")),
        **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")),
        **{"tools": [], "stop_sequences": [], "system": "", "response_format": {"type": "text"}},
        **{"chat_template": None, "n": 1, "logprobs": False, "echo": False},
    }

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name in data.keys() - cls.model_fields.keys() if isinstance(data, dict) else ():
            if name in cls.UNSUPPORTED and data[name] not in (None, cls.UNSUPPORTED[name]):
                raise invalid(name, cls.why_unsupported(name))
        return data

    @classmethod
    def why_unsupported(cls, name: str) -> str:
        return "this field would change the answer, and is not supported on this route"

    def to_request(self) -> GenerationRequest:
        raise NotImplementedError

    def options(self, template: JSON | None = None, schema: JSON | None = None, **more: Any) -> JSON:
        """The library's, from the common fields and what a protocol says in its own words."""
        own = self.chat_template_kwargs or {}
        if refused := own.keys() & {"chat_template", "tools"}:
            raise invalid(f"chat_template_kwargs.{min(refused)}", "a request may not set this")
        if schema is not None and self.json_schema is not None:
            raise invalid("json_schema", "the request has another schema already")
        options = {name: getattr(self, name) for name in Options.model_fields} | more
        options["chat_template_kwargs"] = {k: v for k, v in (template or {}).items() if v is not None} | own
        return options if schema is None else options | {"json_schema": schema}


def function_tool(name: str, description: str | None, parameters: JSON | None, strict: bool | None) -> JSON:
    """In the form of chat completions, which the library takes."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def function_call(id: str, name: str, arguments: str | JSON) -> JSON:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def join_text(content: str | list[Any] | None) -> str:
    return "".join(part.text for part in content) if isinstance(content, list) else content or ""


def join_leading_system_messages(messages: list[JSON]) -> list[JSON]:
    """Many templates take only one at the start. A later one stays, as moving it would spoil the cache."""
    count = next(
        (i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages)
    )
    if count < 2:
        return messages
    return [
        {"role": "system", "content": "\n\n".join(m["content"] for m in messages[:count])},
        *messages[count:],
    ]


def thinking_kwargs(effort: str | None) -> JSON:
    """For the chat template. Some have a switch, and some a level."""
    if effort is None:
        return {}
    return (
        {"enable_thinking": False}
        if effort == "none"
        else {"enable_thinking": True, "reasoning_effort": effort}
    )
