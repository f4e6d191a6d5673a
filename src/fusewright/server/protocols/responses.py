"""Requests of OpenAI's Responses, without stored state."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fusewright.server.errors import invalid
from fusewright.server.protocols import fields
from fusewright.server.protocols.fields import Body, Items, Model, TokenCount, TopLogprobs
from fusewright.server.protocols.openai import Effort, NamedSchema, PlainFormat
from fusewright.server.request import JSON, GenerationRequest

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


class NamedTool(Model):
    type: Literal["function"]
    name: str

    def to_chat(self) -> JSON:
        return {"type": "function", "function": {"name": self.name}}


class FunctionTool(NamedTool):
    description: str | None = None
    parameters: JSON | None = None
    strict: bool | None = None

    def to_chat(self) -> JSON:
        return fields.function_tool(self.name, self.description, self.parameters, self.strict)


class AllowedTools(Model):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]

    def to_chat(self) -> JSON:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [t.to_chat() for t in self.tools]}}


class TextSchemaFormat(NamedSchema):
    type: Literal["json_schema"]

    def to_schema(self) -> JSON:
        return self.json_schema


class TextConfig(Model):
    format: Annotated[PlainFormat | TextSchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["medium"] | None = Field(None, exclude=True)


class Reasoning(Model):
    effort: Effort | None = None
    summary: str | None = None  # none is written, since the reasoning itself is shown


class ResponseBody(Body):
    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Items[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools | None = None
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
            tools=[tool.to_chat() for tool in self.tools or ()] or None,
            tool_choice=choice if choice is None or isinstance(choice, str) else choice.to_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return GenerationRequest([fields.join_leading_system_messages(self._messages())], options)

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
                earlier = turn().get("reasoning_content", "")
                turn()["reasoning_content"] = earlier + fields.join_text(item.content or item.summary)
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
