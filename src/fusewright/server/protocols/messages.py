"""Anthropic's Messages."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import Field

from fusewright.llm import Delta, MessagePart
from fusewright.server.errors import APIError, invalid
from fusewright.server.protocols import fields
from fusewright.server.protocols.fields import Body, Items, Model, StopStrings, TokenCount
from fusewright.server.request import JSON, Choice, GenerationRequest, Usage, Writer

# Claude Code opens its system prompt with a line that changes with every request, and would defeat the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class TextBlock(Model):
    type: Literal["text"]
    text: str


class ThinkingBlock(Model):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Model):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JSON


class ToolResultBlock(Model):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextBlock] | None = None
    is_error: bool | None = None

    def to_message(self) -> JSON:
        content = "Error: " * bool(self.is_error) + fields.join_text(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(Model):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def to_messages(self) -> Iterator[JSON]:
        """Each tool result is a message of its own."""
        if isinstance(self.content, str) or not self.content:
            yield {"role": self.role, "content": self.content or ""}
            return
        for is_result, group in groupby(self.content, lambda block: block.type == "tool_result"):
            blocks: list[Any] = list(group)
            yield from (block.to_message() for block in blocks) if is_result else [self._message(blocks)]

    def _message(self, blocks: list[Any]) -> JSON:
        message: JSON = {"role": self.role, "content": "".join(b.text for b in blocks if b.type == "text")}
        if thinking := "".join(b.thinking for b in blocks if b.type == "thinking"):
            message["reasoning_content"] = thinking
        if calls := [fields.function_call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"]:
            message["tool_calls"] = calls
        return message


class CustomTool(Model):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: JSON
    strict: bool | None = None


class ToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def to_options(self) -> JSON:
        choice: str | JSON = "required" if self.type == "any" else self.type
        if self.type == "tool":
            if self.name is None:
                raise invalid("tool_choice.name", "Field required")
            choice = {"type": "function", "function": {"name": self.name}}
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class Thinking(Model):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Model):
    type: Literal["json_schema"]
    json_schema: JSON = Field(alias="schema")


class OutputConfig(Model):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class CountBody(Body):
    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[TextBlock] | None = None
    max_tokens: TokenCount | None = None
    stop_sequences: StopStrings | None = None
    tools: Items[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`

    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {**Body.UNSUPPORTED, "container": None, "mcp_servers": []}

    def to_request(self) -> GenerationRequest:
        system, config = self._system(), self.output_config or OutputConfig()
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.to_messages()]
        template = {
            "enable_thinking": self.thinking is not None and self.thinking.type != "disabled",
            "reasoning_effort": config.effort,
            "continue_final_message": messages[-1]["role"] == "assistant" or None,
        }
        output_format = config.format or self.output_format
        tools = [
            fields.function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()
        ]
        options = self.options(
            template,
            output_format.json_schema if output_format else None,
            max_new_tokens=self.max_tokens,
            stop=self.stop_sequences or self.stop,
            tools=tools or None,
            **self.tool_choice.to_options() if self.tool_choice else {},
        )
        return GenerationRequest([fields.join_leading_system_messages(messages)], options)

    def _system(self) -> str:
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system or ()]
        if texts and texts[0].startswith(_BILLING_LINE):
            texts[0] = texts[0].partition("\n")[2]
        return "".join(texts)


class MessageBody(CountBody):
    max_tokens: TokenCount


# For each kind of part that opens a block: the block's type, its deltas' type, and their text's field.
_BLOCKS = {
    "content": ("text", "text_delta", "text"),
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "tool_call": ("tool_use", "input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    id_prefix = "msg_"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._blocks: list[tuple[MessagePart, list[str]]] = []  # what opened each, and its text

    def start(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        usage = Usage(len(choices[0].stream.prompt_token_ids), 0, 0, 0)
        yield {"type": "message_start", "message": self._message([], usage)}

    def update(self, choice: Choice, delta: Delta) -> Iterator[JSON]:
        for part in delta.parts:
            continues = self._blocks and part.kind in ("arguments", self._blocks[-1][0].kind)
            if part.kind == "tool_call" or not continues:
                yield from self._close_block()
                self._blocks.append((part, []))
                yield self._event("content_block_start", content_block=_block(part, ""))
            if part.kind != "tool_call":
                opening, texts = self._blocks[-1]
                _, kind, key = _BLOCKS[opening.kind]
                texts.append(part.text)
                yield self._event("content_block_delta", delta={"type": kind, key: part.text})

    def end(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        yield from self._close_block()
        yield {
            "type": "message_delta",
            "delta": _stop(*self._why(choices[0])),
            "usage": _usage(Usage.of(choices)),
        }
        yield {"type": "message_stop"}

    def fail(self, error: APIError) -> Iterator[JSON]:
        yield error.anthropic_body()

    def whole(self, choices: Sequence[Choice]) -> JSON:
        self.replay(choices[0])
        content = [_block(opening, "".join(texts)) for opening, texts in self._blocks]
        return self._message(content, Usage.of(choices)) | _stop(*self._why(choices[0]))

    def _close_block(self) -> Iterator[JSON]:
        if self._blocks:
            yield self._event("content_block_stop")

    def _event(self, kind: str, **more: JSON) -> JSON:
        return {"type": kind, "index": len(self._blocks) - 1, **more}

    def _message(self, content: list[JSON], usage: Usage) -> JSON:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            **_stop(None, None),
            "usage": _usage(usage),
        }

    def _why(self, choice: Choice) -> tuple[str, str | None]:
        completion = choice.completion
        if completion.finish_reason == "length":
            is_full = len(completion.token_ids) < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif completion.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if "tool_calls" in (completion.message or {}) else "end_turn"
        return reason, completion.stop_string


def _stop(reason: str | None, sequence: str | None) -> JSON:
    return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": None, "container": None}


def _block(opening: MessagePart, text: str) -> JSON:
    kind = _BLOCKS[opening.kind][0]
    if kind == "tool_use":
        call = {"id": opening.id, "name": opening.text, "input": _tool_input(text)}
        return {"type": kind, **call, "caller": {"type": "direct"}}
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {"citations": None})


def _tool_input(arguments: str) -> JSON:
    """The protocol wants an object. Of one that was cut off, this is what its clients make of a stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _usage(usage: Usage) -> JSON:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }
