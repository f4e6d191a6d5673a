"""The parts of an answer as they stream, and the OpenAI-style message that they add up to."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

PartKind = Literal["content", "reasoning", "tool_call", "arguments"]


class MessagePart(NamedTuple):
    """`tool_call` opens a call, and its text is the function's name. `arguments` adds to that call's JSON."""

    kind: PartKind
    text: str
    id: str | None = None  # of a call that opens


def join_parts(parts: Iterable[MessagePart]) -> dict[str, Any]:
    texts: dict[str, list[str]] = {"content": [], "reasoning": []}
    calls: list[tuple[MessagePart, list[str]]] = []
    for part in parts:
        if part.kind == "tool_call":
            texts["arguments"] = []
            calls.append((part, texts["arguments"]))
        else:
            texts[part.kind].append(part.text)
    content = "".join(texts["content"])
    message: dict[str, Any] = {"role": "assistant", "content": None if calls and not content else content}
    if texts["reasoning"]:
        message["reasoning_content"] = "".join(texts["reasoning"])
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.text, "arguments": "".join(text)}}
            for call, text in calls
        ]
    return message
