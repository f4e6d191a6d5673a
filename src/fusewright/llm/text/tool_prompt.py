"""Shows tools, earlier calls and their results to a template in the way that it takes them.

A model whose template has no known format for calls is told of Hermes's, in plain messages.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.llm.text.formats import PHI, TAUGHT, ToolFormat, call_id, find_tool_format

Message = Mapping[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come in <tool_response> tags."""


def present_tools(
    template: str, messages: Sequence[Message], tools: list[dict[str, Any]] | None
) -> tuple[Sequence[Message], dict[str, Any]]:
    """The messages to render, and further variables for the template."""
    if tools is None and not any("tool_calls" in message for message in messages):
        return messages, {}
    calls, renders_calls = find_tool_format(template), "tool_calls" in template
    if calls is None:
        return (messages if renders_calls and tools is None else _as_plain_messages(messages, tools)), {}
    if renders_calls:
        messages = [fitted for message in messages for fitted in _fit(message, calls)]
    else:
        messages = [_with_written_calls(message, calls) for message in messages]
    if tools is None:
        return messages, {}
    if calls is PHI:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        return [{**messages[0], "tools": _dump([tool["function"] for tool in tools])}, *messages[1:]], {}
    return messages, {"xml_tools" if "xml_tools" in template else "tools": tools}  # SmolLM3 has the first


def join_turns(messages: Sequence[Message], roles: Sequence[str]) -> list[Message]:
    """Neighbours that have one of these roles become one message, since many templates demand that."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] in roles:
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """A later one becomes the user's. Moved to the front, it would change the prefix that is cached."""
    first, *rest = join_turns(messages, ["system"])
    return join_turns(
        [first, *({**m, "role": "user"} if m["role"] == "system" else m for m in rest)], ["user"]
    )


def _as_plain_messages(messages: Sequence[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    plain = [_as_user(m) if m["role"] == "tool" else _with_written_calls(m, TAUGHT) for m in messages]
    if tools is not None:
        text = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
        has_system = plain[0]["role"] == "system"  # not every template takes one
        plain.insert(has_system, {"role": "system" if has_system else "user", "content": text})
    return join_turns(plain, ("system", "user"))


def _as_user(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{_dump(result['content'])}\n</tool_response>"}


def _with_written_calls(message: Message, calls: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    (prefix, infix, suffix), written = calls.pieces, []
    for function in (call["function"] for call in message["tool_calls"]):
        if calls.syntax == "python":
            arguments = ", ".join(
                f"{key}={value!r}" for key, value in _as_dict(function["arguments"]).items()
            )
        else:
            arguments = _dump(function["arguments"])
        written.append(prefix + function["name"] + infix + arguments + suffix)
    blocks = [f"[{', '.join(written)}]"] if calls.is_list else written
    text = calls.between.join(calls.open + block + calls.close for block in blocks)
    content = f"{message['content']}{calls.between}{text}" if message["content"] else text
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _fit(message: Message, calls: ToolFormat) -> list[Message]:
    """What a template that renders calls would refuse, in a form that it takes."""

    def fit_id(holder: Mapping[str, Any], key: str) -> dict[str, Any]:
        needs_new = calls.has_short_ids and not re.fullmatch("[A-Za-z0-9]{9}", str(holder.get(key)))
        return {**holder, key: call_id(str(holder.get(key)))} if needs_new else dict(holder)

    if "tool_calls" not in message:
        return [fit_id(message, "tool_call_id") if message["role"] == "tool" else message]
    fitted = [fit_id(call, "id") for call in message["tool_calls"]]
    for call in fitted if calls.syntax != "json" else ():
        call["function"] = {**call["function"], "arguments": _as_dict(call["function"]["arguments"])}
    return [
        {**message, "tool_calls": some} for some in ([fitted] if calls.is_parallel else [[c] for c in fitted])
    ]


def _as_dict(arguments: Any) -> Mapping[str, Any]:
    """They are not one if the model's limit cut them off."""
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}


def _dump(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
