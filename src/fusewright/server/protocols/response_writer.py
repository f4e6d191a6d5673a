"""Answers of OpenAI's Responses: output items, and the events that build them."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusewright.llm import Delta, MessagePart
from fusewright.server.errors import APIError
from fusewright.server.protocols.openai import logprob_entries
from fusewright.server.protocols.responses import ResponseBody
from fusewright.server.request import JSON, Choice, Usage, Writer, new_id, sampling_defaults

# For each kind of part that opens an output item: the prefix of the item's id, and the name of its text.
_ITEMS = {
    "content": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "tool_call": ("fc_", "function_call_arguments"),
}


# The fields of a request that its response repeats, each with what it says of one that was left out.
_ECHOED: JSON = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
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
                self._items[-1].texts.append(part.text)
                yield self._text_event("delta", self._take_logprobs(), delta=part.text)

    def end(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        status = "completed" if choices[0].completion.finish_reason == "stop" else "incomplete"
        self._take_logprobs()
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

    def _take_logprobs(self) -> list[JSON]:
        """Only a message has a place for them."""
        if not self._items or self._items[-1].opening.kind != "content":
            return []
        taken, self._logprobs = self._logprobs, []
        self._items[-1].logprobs += taken
        return taken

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
        defaults = _ECHOED | sampling_defaults(self.llm)
        asked = self.body.model_dump(include=set(defaults), by_alias=True)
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
            "service_tier": "default",
            **dict.fromkeys(
                ("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")
            ),
            "truncation": "disabled",
            **{name: defaults[name] if value is None else value for name, value in asked.items()},
        }
