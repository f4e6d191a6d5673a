"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fusewright.llm import Completion, Delta, MessagePart
from fusewright.server.errors import invalid
from fusewright.server.protocols import fields
from fusewright.server.protocols.fields import Items, Model, TokenCount, TopLogprobs
from fusewright.server.protocols.openai import ChoicesBody, ChoicesWriter, Effort, logprob_entries
from fusewright.server.request import JSON, Choice, GenerationRequest


class TextPart(Model):
    type: Literal["text"]
    text: str


class CalledFunction(Model):
    name: str
    arguments: str | JSON


class ToolCall(Model):
    id: str = ""
    function: CalledFunction


class ChatMessage(Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for it

    def to_message(self) -> JSON:
        calls = [
            fields.function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        message = {"role": self.role, "content": fields.join_text(self.content)}
        return message | {name: value for name, value in optional.items() if value}


class Function(Model):
    name: str
    description: str | None = None
    parameters: JSON | None = None
    strict: bool | None = None


class ChatTool(Model):
    type: Literal["function"]
    function: Function


class ChatBody(ChoicesBody):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Items[ChatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | JSON | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        **ChoicesBody.UNSUPPORTED,
        **dict.fromkeys(("audio", "function_call", "web_search_options", "moderation")),
        **{"functions": [], "modalities": ["text"], "verbosity": "medium"},
    }

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        limit = self.max_completion_tokens
        options = self.options(
            fields.thinking_kwargs(self.reasoning_effort)
            | self.model_dump(include={"add_generation_prompt", "continue_final_message"}),
            self.response_schema(),
            max_new_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools or ()] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        messages = fields.join_leading_system_messages([message.to_message() for message in self.messages])
        return GenerationRequest([messages], options, self.n or 1)


class ChatWriter(ChoicesWriter):
    id_prefix, object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def start(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        self._num_calls = Counter[int]()  # by choice
        for choice in choices:
            yield self._chunk(choice, {"role": "assistant", "content": ""})

    def update(self, choice: Choice, delta: Delta) -> Iterator[JSON]:
        logprobs = self._logprobs(delta)
        for part in delta.parts:
            yield self._chunk(choice, self._change(choice, part), logprobs)
            logprobs = None
        if logprobs or delta.finish_reason:
            yield self._chunk(choice, {}, logprobs, delta.finish_reason and _finish_reason(choice.completion))

    def whole_choice(self, choice: Choice) -> JSON:
        completion = choice.completion
        return {
            "index": choice.index,
            "message": {**(completion.message or {}), "refusal": None},
            "logprobs": self._logprobs(completion),
            "finish_reason": _finish_reason(completion),
        }

    def _change(self, choice: Choice, part: MessagePart) -> JSON:
        if part.kind in ("content", "reasoning"):
            return {"content" if part.kind == "content" else "reasoning_content": part.text}
        call: JSON = {"function": {"arguments": part.text}}
        if part.kind == "tool_call":
            self._num_calls[choice.index] += 1
            call = fields.function_call(part.id or "", part.text, "")
        return {"tool_calls": [{"index": self._num_calls[choice.index] - 1, **call}]}

    def _chunk(
        self, choice: Choice, change: JSON, logprobs: JSON | None = None, reason: str | None = None
    ) -> JSON:
        return self.chunk(
            {"index": choice.index, "delta": change, "logprobs": logprobs, "finish_reason": reason}
        )

    def _logprobs(self, output: Delta | Completion) -> JSON | None:
        return (
            None
            if output.logprobs is None
            else {"content": logprob_entries(self.llm, output), "refusal": None}
        )


def _finish_reason(completion: Completion) -> str:
    has_calls = "tool_calls" in (completion.message or {})
    return "tool_calls" if has_calls and completion.finish_reason == "stop" else completion.finish_reason
