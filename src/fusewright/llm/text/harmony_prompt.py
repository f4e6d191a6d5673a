"""OpenAI-style messages and tools in the forms that gpt-oss's chat template takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusewright.llm.text.tool_prompt import Message, with_one_system_message

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def present_harmony(
    messages: Sequence[Message], tools: list[dict[str, Any]] | None, kwargs: Mapping[str, Any]
) -> tuple[Sequence[Message], dict[str, Any]]:
    """The messages to render, and further variables for the template."""
    variables: dict[str, Any] = {} if tools is None else {"tools": list(map(_fit_tool, tools))}
    # The model knows three levels, and always reasons.
    if effort := kwargs.get("reasoning_effort") or (kwargs.get("enable_thinking") is False and "none"):
        variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
    messages = [{**m, "role": "system"} if m["role"] == "developer" else _with_thinking(m) for m in messages]
    if any(message["role"] == "system" for message in messages[1:]):  # which the template would drop
        messages = with_one_system_message(messages)
    return list(_one_call_at_a_time(messages)), variables


def _with_thinking(message: Message) -> Message:
    """Beside a call, the template has one place for both the reasoning and a preamble."""
    fitted = dict(message)
    texts = [fitted.pop("thinking", None) or fitted.get("reasoning_content")]
    if "tool_calls" in message:
        texts, fitted["content"] = [*texts, message["content"]], ""
    return fitted | ({"thinking": "\n\n".join(filter(None, texts))} if any(texts) else {})


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """The template shows only a message's first call, and names each result after the latest call."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            later = {"role": message["role"], "content": ""}
            calls = enumerate(message.get("tool_calls", ()))
            waiting = [{**(later if index else message), "tool_calls": [call]} for index, call in calls]
        elif waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            yield waiting.pop(ids.index(wanted) if (wanted := message.get("tool_call_id")) in ids else 0)
        if "tool_calls" not in message:
            yield message
    yield from waiting


def _fit_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The template adds a description to a string, and also the default of a choice."""
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    if properties := (function.get("parameters") or {}).get("properties"):
        fitted = {name: _with_spelled_default(schema) for name, schema in properties.items()}
        function["parameters"] = {**function["parameters"], "properties": fitted}
    return {**tool, "function": function}


def _with_spelled_default(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
