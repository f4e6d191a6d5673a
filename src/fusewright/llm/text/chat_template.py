"""Chat messages, in transformers' or OpenAI's forms, rendered with a tokenizer's template."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

DATA_KWARGS = ("tools", "documents")  # text for the model to read, as messages are


class ChatTemplate:
    """The template that one call's `chat_template_kwargs` choose."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template and "chat_template" not in kwargs:
            raise ValueError(
                "this model has no chat template; give it plain text (--raw on the command line)"
            )
        self._tokenizer = tokenizer
        self._source = tokenizer.get_chat_template(kwargs.get("chat_template"), kwargs.get("tools"))

    def normalize(self, message: Any) -> Message:
        """A copy of `message` in the form that templates are written for."""
        if (
            not isinstance(message, Mapping)
            or not isinstance(message.get("role"), str)
            or not message.keys() & {"content", "tool_calls"}
        ):
            raise ValueError(f"a chat message must be a dict with a role and content, got {message!r:.80}")
        message = dict(message)
        if message["role"] == "developer" and not re.search("['\"]developer['\"]", self._source):
            message["role"] = "system"
        if calls := message.get("tool_calls"):
            if not isinstance(calls, (list, tuple)) or not all(isinstance(call, Mapping) for call in calls):
                raise ValueError(f"tool_calls must be a list of dicts, got {calls!r:.80}")
            message["tool_calls"] = list(map(_parse_arguments, calls))
        elif "tool_calls" in message:  # templates ask whether the key is there
            del message["tool_calls"]
        if (content := message.get("content")) is None:
            message["content"] = ""
        elif isinstance(content, (list, tuple)):
            message["content"] = _join_parts(content, message["role"])
        return message

    def render(self, messages: Sequence[Message], kwargs: Mapping[str, Any]) -> str:
        settings = {"add_generation_prompt": not kwargs.get("continue_final_message"), **kwargs}
        settings |= {"chat_template": self._source, "tokenize": False}
        try:
            try:
                return self._tokenizer.apply_chat_template(list(messages), **settings)
            except TypeError:  # a few templates, such as DeepSeek's, add the arguments to a string
                return self._tokenizer.apply_chat_template(list(map(_dump_arguments, messages)), **settings)
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def warn_of_ignored(self, messages: Sequence[Message], kwargs: Mapping[str, Any], rendered: str) -> None:
        for name in filter(kwargs.get, DATA_KWARGS):
            try:
                is_ignored = self.render(messages, {**kwargs, name: None}) == rendered
            except ValueError:  # it cannot do without them
                continue
            if is_ignored:
                warnings.warn(f"the chat template ignores {name}, so the model never sees them", stacklevel=6)


def _join_parts(parts: Sequence[Any], role: str) -> Any:
    for part in parts:
        if not (
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        ):
            if role in ("tool", "ipython"):  # a result that is a list, for the template to serialise
                return parts
            raise ValueError(
                f"a message's content parts must be {{'type': 'text', 'text': ...}}, got {part!r:.80}"
            )
    return "".join(part["text"] for part in parts)


def _parse_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(text := function.get("arguments"), str):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
    except ValueError:  # a model wrote it, perhaps cut off by its limit, and is shown what it wrote
        return call


def _dump_arguments(message: Message) -> Message:
    def dump(call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call.get("function", {})
        if isinstance(arguments := function.get("arguments", ""), str):
            return call
        return {**call, "function": {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}}

    return (
        {**message, "tool_calls": list(map(dump, calls))} if (calls := message.get("tool_calls")) else message
    )
