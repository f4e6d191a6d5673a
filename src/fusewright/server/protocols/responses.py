"""OpenAI's Responses, without stored state."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fusewright.llm import Delta, MessagePart
from fusewright.server.errors import APIError, invalid
from fusewright.server.protocols import fields
from fusewright.server.protocols.fields import Body, Items, Model, TokenCount, TopLogprobs
from fusewright.server.protocols.openai import Effort, NamedSchema, PlainFormat, logprob_entries
from fusewright.server.request import JSON, Choice, GenerationRequest, Usage, Writer, new_id

STATELESS = "this server is stateless and stores no responses; send the whole conversation as input"
_STATEFUL = {"previous_response_id": None, "conversation": None, "prompt": None, "background": False}


class ItemText(Model):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class MessageItem(Model):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[ItemText]


class ReasoningItem(Model):
    type: Literal["reasoning"]
    content: Items[ItemText] | None = None
    summary: Items[ItemText] | None = None


class CallItem(Model):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Model):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[ItemText]


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise invalid("input", STATELESS)
    return item | {"type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionTool(Model):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JSON | None = None
    strict: bool | None = None

    def to_tool(self) -> JSON:
        return fields.function_tool(self.name, self.description, self.parameters, self.strict)


class TextSchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def to_schema(self) -> JSON:
        return self.json_schema


class TextConfig(Model):
    format: Annotated[PlainFormat | TextSchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")


class Reasoning(Model):
    effort: Effort | None = None


class ResponseBody(Body):
    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Items[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    include: Items[str] | None = None
    top_logprobs: TopLogprobs | None = None
    metadata: JSON | None = None

    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {**Body.UNSUPPORTED, **_STATEFUL, "moderation": None}

    @classmethod
    def why_unsupported(cls, name: str) -> str:
        return STATELESS if name in _STATEFUL else super().why_unsupported(name)

    def to_request(self) -> GenerationRequest:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        choice = self.tool_choice
        options = self.options(
            fields.thinking_kwargs(self.reasoning.effort if self.reasoning else None),
            self.text.format.to_schema() if self.text else None,
            max_new_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs or 0 if has_logprobs else None,
            tools=[tool.to_tool() for tool in self.tools or ()] or None,
            tool_choice=choice.to_tool() if isinstance(choice, FunctionTool) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return GenerationRequest([fields.with_one_system_message(self._messages())], options)

    def _messages(self) -> list[JSON]:
        messages: list[JSON] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn() -> JSON:
            """The model's reasoning, text and calls are items in a row, and one message for a template."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in (
            [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        ):
            if isinstance(item, ReasoningItem):
                turn()["reasoning_content"] = fields.join_text(item.content or item.summary)
            elif isinstance(item, CallItem):
                turn().setdefault("tool_calls", []).append(
                    fields.function_call(item.call_id, item.name, item.arguments)
                )
            elif isinstance(item, CallOutputItem):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": fields.join_text(item.output)}
                )
            elif item.role == "assistant":
                turn()["content"] += fields.join_text(item.content)
            else:
                messages.append({"role": item.role, "content": fields.join_text(item.content)})
        return messages


# For each kind of part that opens an output item: the prefix of the item's id, and the name of its text.
_ITEMS = {
    "content": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "tool_call": ("fc_", "function_call_arguments"),
}


# The fields of a request that its response repeats, each with what it says of one that was left out.
_ECHOED: JSON = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "top_logprobs": 0, "metadata": {}},
    "text": {"format": {"type": "text"}},
}


@dataclass
class _OutputItem:
    opening: MessagePart
    id: str
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[JSON] = field(default_factory=list)

    def part(self) -> JSON:
        part = {"type": _ITEMS[self.opening.kind][1], "text": "".join(self.texts)}
        return (
            part | {"annotations": [], "logprobs": self.logprobs} if self.opening.kind == "content" else part
        )

    def to_json(self) -> JSON:
        common, opening = {"id": self.id, "status": self.status}, self.opening
        if opening.kind == "tool_call":
            call = {"call_id": opening.id, "name": opening.text, "arguments": "".join(self.texts)}
            return {"type": "function_call", **common, **call}
        content = [self.part()] if self.texts else []
        if opening.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}


class ResponseWriter(Writer):
    body: ResponseBody
    id_prefix = "resp_"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._items: list[_OutputItem] = []
        self._logprobs: list[JSON] = []  # of tokens whose text has not come yet
        self._sequence = itertools.count()

    def start(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def update(self, choice: Choice, delta: Delta) -> Iterator[JSON]:
        self._logprobs += logprob_entries(self.llm, delta)
        for part in delta.parts:
            continues = self._items and part.kind in ("arguments", self._items[-1].opening.kind)
            if part.kind == "tool_call" or not continues:
                yield from self._close_item("completed")
                yield from self._open_item(part)
            if part.kind != "tool_call":
                item, logprobs, self._logprobs = self._items[-1], self._logprobs, []
                item.texts.append(part.text)
                item.logprobs += logprobs
                yield self._text_event("delta", logprobs, delta=part.text)

    def end(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        status = "completed" if choices[0].completion.finish_reason == "stop" else "incomplete"
        yield from self._close_item(status)
        response, usage = self._response(status), Usage.of(choices)
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        yield self._event(status, response=response)

    def fail(self, error: APIError) -> Iterator[JSON]:
        problem = {
            "code": "server_error" if error.status_code >= 500 else "invalid_prompt",
            "message": error.detail,
        }
        yield self._event("failed", response=self._response("failed") | {"error": problem})

    def whole(self, choices: Sequence[Choice]) -> JSON:
        self.replay(choices[0])
        return list(self.end(choices))[-1]["response"]

    def _open_item(self, part: MessagePart) -> Iterator[JSON]:
        self._items.append(item := _OutputItem(part, new_id(_ITEMS[part.kind][0])))
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item.to_json())
        if part.kind != "tool_call":
            yield self._item_event("content_part.added", content_index=0, part=item.part())

    def _close_item(self, status: str) -> Iterator[JSON]:
        for item in self._items[-1:]:
            item.status, text = status, "".join(item.texts)
            if item.opening.kind == "tool_call":
                yield self._text_event("done", [], name=item.opening.text, arguments=text)
            else:
                yield self._text_event("done", item.logprobs, text=text)
                yield self._item_event("content_part.done", content_index=0, part=item.part())
            yield self._event("output_item.done", output_index=len(self._items) - 1, item=item.to_json())

    def _text_event(self, stage: str, logprobs: list[JSON], **more: Any) -> JSON:
        kind = self._items[-1].opening.kind
        if kind != "tool_call":
            more |= {"content_index": 0, "logprobs": logprobs} if kind == "content" else {"content_index": 0}
        return self._item_event(f"{_ITEMS[kind][1]}.{stage}", **more)

    def _item_event(self, kind: str, **more: Any) -> JSON:
        return self._event(kind, item_id=self._items[-1].id, output_index=len(self._items) - 1, **more)

    def _event(self, kind: str, **more: Any) -> JSON:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **more}

    def _response(self, status: str) -> JSON:
        asked = self.body.model_dump(include=set(_ECHOED), by_alias=True)
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": self.model_name,
            "status": status,
            "output": [item.to_json() for item in self._items],
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": None,
            "usage": None,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **{name: _ECHOED[name] if value is None else value for name, value in asked.items()},
        }
