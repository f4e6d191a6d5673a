"""Chat messages, in transformers' or OpenAI's forms, rendered with a tokenizer's template."""

import contextlib
import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from fusewright.llm.text.formats import is_harmony
from fusewright.llm.text.harmony_prompt import present_harmony
from fusewright.llm.text.schemas import checked_json
from fusewright.llm.text.tool_prompt import Message, present_tools, with_one_system_message

DATA_KWARGS = ("tools", "documents")  # text for the model to read, as messages are

_RESULT_ROLES = ("tool", "ipython")
_MEDIA = re.compile(r"(?:input_)?(image|audio|video|file|document)s?(?:_url)?")  # a part's type, or a key


class ChatTemplate:
    """The template that one call's `chat_template_kwargs` choose."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], tools: Any = None) -> None:
        if not tokenizer.chat_template and "chat_template" not in kwargs:
            raise ValueError(
                "this model has no chat template; give it plain text (--raw on the command line)"
            )
        self._tokenizer = tokenizer
        self.source = tokenizer.get_chat_template(kwargs.get("chat_template"), tools or kwargs.get("tools"))

    def normalize(self, message: Any) -> Message:
        """A copy of `message` in the form that templates are written for."""
        if (
            not isinstance(message, Mapping)
            or not isinstance(message.get("role"), str)
            or not message.keys() & {"content", "tool_calls"}
        ):
            raise ValueError(f"a chat message must be a dict with a role and content, got {message!r:.80}")
        message = dict(message)
        for key in filter(message.get, ("images", "audio", "videos")):
            _refuse_media(key)
        if message["role"] == "developer" and not re.search("['\"]developer['\"]", self.source):
            message["role"] = "system"
        if calls := message.get("tool_calls"):
            if not isinstance(calls, (list, tuple)) or not all(isinstance(call, Mapping) for call in calls):
                raise ValueError(f"tool_calls must be a list of dicts, got {calls!r:.80}")
            message["tool_calls"] = list(map(_normalize_call, calls))
        elif "tool_calls" in message:  # templates ask whether the key is there
            del message["tool_calls"]
        if (content := message.get("content")) is None:
            message["content"] = ""
        elif isinstance(content, (list, tuple)):
            message["content"] = _join_parts(content, message["role"])
        return message

    def render(self, messages: Sequence[Message], kwargs: Mapping[str, Any], tools: Any = None) -> str:
        settings = {"add_generation_prompt": not kwargs.get("continue_final_message"), **kwargs}
        settings |= {"chat_template": self.source, "tokenize": False}
        try:
            if is_harmony(self.source):
                messages, variables = present_harmony(messages, tools, kwargs)
            else:
                messages, variables = present_tools(self.source, messages, tools)
            return self._apply(list(messages), settings | variables)
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def _apply(self, messages: list[Message], settings: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, **settings)
        except TypeError:  # a few templates, such as DeepSeek's, add the arguments to a string
            return self._tokenizer.apply_chat_template(list(map(_dump_arguments, messages)), **settings)
        except jinja2.TemplateError:
            if not any(message["role"] == "system" for message in messages[1:]):
                raise
            return self._apply(with_one_system_message(messages), settings)

    def warn_of_ignored(self, messages: Sequence[Message], kwargs: Mapping[str, Any], rendered: str) -> None:
        for name in filter(kwargs.get, DATA_KWARGS):
            try:
                is_ignored = self.render(messages, {**kwargs, name: None}) == rendered
            except ValueError:  # it cannot do without them
                continue
            if is_ignored:
                warnings.warn(f"the chat template ignores {name}, so the model never sees them", stacklevel=6)


def _join_parts(parts: Sequence[Any], role: str) -> Any:
    texts = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if role not in _RESULT_ROLES or kind not in ("file", "document"):
                _refuse_media(kind)
    if len(texts) == len(parts):
        return "".join(texts)
    if role in _RESULT_ROLES:  # a result that is a list, for the template to serialise
        return parts
    raise ValueError(f"a message's content parts must be {{'type': 'text', 'text': ...}}, got {parts!r:.80}")


def _refuse_media(kind: str) -> None:
    if match := _MEDIA.fullmatch(kind):
        raise ValueError(f"only text is supported, and a message holds {match[1]} input ({kind!r})")


def _normalize_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function", call)  # transformers' templates also take the bare function
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(
            f"a tool call must be {{'function': {{'name': ..., 'arguments': ...}}}}, got {call!r:.80}"
        )
    if isinstance(arguments := function.get("arguments") or {}, str):
        with contextlib.suppress(ValueError, RecursionError):  # a model wrote it, and is shown what it wrote
            arguments = checked_json("arguments", json.loads(arguments), sys.maxsize)
    function = {**function, "arguments": arguments}
    return {**(call if "function" in call else function), "function": function}


def _dump_arguments(message: Message) -> Message:
    def dump(call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call.get("function", {})
        if isinstance(arguments := function.get("arguments", ""), str):
            return call
        return {**call, "function": {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}}

    return (
        {**message, "tool_calls": list(map(dump, calls))} if (calls := message.get("tool_calls")) else message
    )
