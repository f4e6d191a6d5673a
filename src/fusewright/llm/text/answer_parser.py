"""Splits an answer into reasoning, content and tool calls as it streams."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fusewright.llm.text.arguments import read_json, read_members, read_parameters
from fusewright.llm.text.formats import MISTRAL_CALL_ID, AnswerSyntax, ToolFormat, call_id
from fusewright.llm.text.message import MessagePart, PartKind
from fusewright.llm.text.reader import MalformedError, Parse, Reader
from fusewright.llm.text.tools import NAME_CHARACTERS

_NAME = re.compile(f"{NAME_CHARACTERS}*")
_NEWLINES = re.compile("\n*")


class AnswerParser:
    """Text that only looks like the start of a call is content. A call's id follows from `seed`."""

    def __init__(self, syntax: AnswerSyntax, schemas: Mapping[str, Mapping[str, Any]], seed: int = 0) -> None:
        self.syntax, self._schemas, self._seed = syntax, schemas, seed
        self.has_reasoned = False
        self.parts: list[MessagePart] = []
        self._reader = Reader()
        self._num_sent = self._num_calls = 0
        self._gap = ""  # whitespace that is passed on only if more text follows
        self._has_content = self._is_cut_off = False
        self._parse = self._read_answer()

    def feed(self, text: str, *, last: bool = False, is_cut_off: bool = False) -> list[MessagePart]:
        """Returns the parts that `text` settles."""
        self._num_sent, self._is_cut_off = len(self.parts), is_cut_off
        self._reader.feed(text, last=last)
        next(self._parse, None)
        return self.parts[self._num_sent :]

    def _add(self, kind: PartKind, text: str) -> None:
        if len(self.parts) > self._num_sent and self.parts[-1].kind == kind:
            self.parts[-1] = MessagePart(kind, self.parts[-1].text + text)
        elif text:
            self.parts.append(MessagePart(kind, text))

    def _add_reasoning(self, text: str) -> None:
        self._add_trimmed("reasoning", text, "\n")

    def _add_content(self, text: str) -> None:
        if self._num_calls and not self._has_content:
            self._gap, text = "", text.lstrip()
        self._has_content |= bool(text.strip())
        self._add_trimmed("content", text, None)

    def _add_arguments(self, text: str) -> None:
        self._add("arguments", text)

    def _add_trimmed(self, kind: PartKind, text: str, whitespace: str | None) -> None:
        if kept := text.rstrip(whitespace):
            self._add(kind, self._gap + kept)
            self._gap = text[len(kept) :]
        else:
            self._gap += text

    def _read_answer(self) -> Parse[None]:
        reader, reasoning, calls = self._reader, self.syntax.reasoning, self.syntax.calls
        if reasoning is not None:
            reader.mark()
            yield from reader.run(_NEWLINES)
            if (yield from reader.take(reasoning.open)) or self.syntax.starts_in_reasoning:
                reader.commit()
                self.has_reasoned = True
                yield from self._read_reasoning(reasoning.close)
            reader.rewind()
        if calls is None:
            yield from reader.until((), lambda text: self._add("content", text))
            return
        if calls.is_bare:
            yield from self._read_block(calls, "")
        while (yield from reader.until((calls.open,), self._add_content)):
            yield from self._read_block(calls, calls.open)
        if not self._num_calls:
            self._add("content", self._gap)

    def _read_reasoning(self, close: str) -> Parse[None]:
        """A call in the reasoning is a draft, unless the model ends its turn with it."""
        reader, calls = self._reader, self.syntax.calls
        markers = (close, calls.open) if calls is not None and calls.close else (close,)
        yield from reader.run(_NEWLINES)
        marker = yield from reader.until(markers, self._add_reasoning)
        held = [] if marker in (close, "") else [marker]
        if held:
            yield from reader.until((close,), held.append)
        yield from reader.run(_NEWLINES)
        if held and calls is not None:
            text = "".join(held)
            is_last = not (yield from reader.peek()) and not self._is_cut_off
            start = _final_calls(text, calls) if is_last else len(text)
            self._add_reasoning(text[:start])
            if is_last:
                reader.feed(text[start:], last=True)
        self._gap = ""

    def _read_block(self, calls: ToolFormat, opening: str) -> Parse[None]:
        """One call or a list of them, whichever the format has, since models mix the two."""
        reader, known = self._reader, self._num_calls
        reader.mark()
        try:
            yield from reader.space()
            is_list = yield from reader.take("[")
            while True:
                is_object = calls.call.lstrip().startswith("{")
                yield from self._read_object(calls, not opening) if is_object else self._read_call(calls)
                reader.mark()
                yield from reader.space()
                if (yield from reader.take(",", ";")):
                    continue
                if not is_object or (yield from reader.peek()) != "{":
                    break
            if is_list:
                yield from reader.expect("]")
                reader.mark()
            yield from reader.expect(calls.close)
            if calls.close:
                reader.commit()
            reader.rewind()
        except MalformedError:
            reader.rewind()
            if self._num_calls == known:
                self._add_content(opening)
            else:
                yield from self._skip_close(calls.close)

    def _skip_close(self, close: str) -> Parse[None]:
        """After a call that is broken or cut off, what is left of its block is content."""
        if close:
            yield from self._reader.until((close,), self._add_content)

    def _read_call(self, calls: ToolFormat) -> Parse[None]:
        reader, (prefix, infix, suffix) = self._reader, map(str.strip, calls.pieces)
        yield from reader.expect(prefix)
        name = yield from reader.run(_NAME)
        if (yield from reader.take(MISTRAL_CALL_ID)):
            yield from reader.run(_NAME)
        yield from reader.expect(infix)
        self._open_call(name)
        if calls.syntax == "xml":
            schema = self._schemas.get(name, {})
            yield from read_parameters(reader, self._add_arguments, schema, calls.close)
        elif calls.syntax == "json":
            yield from self._read_json_arguments(calls)
        else:
            yield from read_members(reader, self._add_arguments, suffix)

    def _read_object(self, calls: ToolFormat, is_bare: bool) -> Parse[None]:
        """An object with the name and the arguments, in either order. A bare one may be just an answer."""
        reader, known, fields = self._reader, self._num_calls, dict[str, str]()

        def open_call() -> None:
            name = _string(fields.get("name", ""))
            if is_bare and name not in self._schemas:
                raise MalformedError
            self._open_call(name)

        yield from reader.expect("{")
        while True:
            key = _string((yield from self._read_field(calls)))
            key = "arguments" if key == "parameters" else key
            yield from reader.expect(":")
            if key == "arguments" and "name" in fields and self._num_calls == known:
                open_call()
                yield from self._read_json_arguments(calls)
            elif is_bare and key not in ("name", "arguments", "type", "id"):
                raise MalformedError
            else:
                fields[key] = yield from self._read_field(calls)
            yield from reader.space()
            if not (yield from reader.take(",")):
                break
        yield from reader.expect("}")
        if self._num_calls == known:
            open_call()
            self._add_arguments(_as_arguments(fields.get("arguments", "null")))

    def _read_json_arguments(self, calls: ToolFormat) -> Parse[None]:
        yield from self._reader.space()
        if (yield from self._reader.peek()) == "{":
            yield from read_json(self._reader, self._add_arguments, (calls.open, calls.close))
        else:
            self._add_arguments(_as_arguments((yield from self._read_field(calls))))

    def _read_field(self, calls: ToolFormat) -> Parse[str]:
        pieces: list[str] = []
        yield from read_json(self._reader, pieces.append, (calls.open, calls.close))
        return "".join(pieces).strip()

    def _open_call(self, name: str) -> None:
        if not name or not _NAME.fullmatch(name):
            raise MalformedError
        self._reader.commit()
        self.parts.append(MessagePart("tool_call", name, call_id(f"{self._seed} {self._num_calls}")))
        self._num_calls += 1


def _final_calls(text: str, calls: ToolFormat) -> int:
    """Where the calls begin that `text` ends with, or its length."""
    if not text.rstrip().endswith(calls.close):
        return len(text)
    before_text = rf"{re.escape(calls.close)}\s*+(?!{re.escape(calls.open)}|\Z)"
    start = text.find(calls.open, max((match.end() for match in re.finditer(before_text, text)), default=0))
    return len(text) if start < 0 else start


def _string(spelled: str) -> str:
    if spelled.startswith('"'):
        try:
            return json.loads(spelled, strict=False).encode().decode()
        except ValueError:  # which half a surrogate pair is too
            pass
    raise MalformedError


def _as_arguments(spelled: str) -> str:
    """Some models write them as OpenAI's API does, in a string."""
    return "{}" if spelled == "null" else _string(spelled) if spelled.startswith('"') else spelled
