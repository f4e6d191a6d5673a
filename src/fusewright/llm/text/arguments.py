"""A call's arguments, in each syntax, streamed out as JSON. Arguments that are cut off stay unfinished."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fusewright.llm.text.formats import GEMMA_QUOTE
from fusewright.llm.text.reader import MalformedError, Parse, Reader, Sink
from fusewright.llm.text.schemas import MAX_DEPTH, json_type, types_of

_JSON_PLAIN = re.compile(r'[^"{}\[\],<]*')
_KEY = re.compile(r"[^:=,(){}\[\]<>\n]*")
_WORD = re.compile(r"[^,(){}\[\]<\n]*")
_XML_KEY = re.compile(r"[^>\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]+")
_QUOTES = (GEMMA_QUOTE, '"', "'")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_json(reader: Reader, sink: Sink, stops: tuple[str, ...] = ()) -> Parse[None]:
    """Pass one value on as written. If a bracket is missing, one of `stops` outside a string ends it."""
    depth = 0
    while True:
        yield from reader.stream(_JSON_PLAIN, sink)
        if (yield from reader.sees(*stops)):
            raise MalformedError
        if not depth and (yield from reader.peek()) in tuple(",]}"):  # after a number or a constant
            return
        sink(character := (yield from reader.read()))
        if character == '"':
            while (marker := (yield from reader.until(('"', "\\"), sink))) != '"':
                sink(marker)
                sink((yield from reader.read()))
            sink(marker)
        depth += (character in "{[") - (character in "}]")
        if not depth:
            return


def read_members(reader: Reader, sink: Sink, end: str, depth: int = 0) -> Parse[None]:
    """`key=value` or `key:value` up to `end`. Values are Python's, JSON's or Gemma's: models mix them."""
    sink("{")
    separator = ""
    while (yield from _has_item(reader, end)):
        if opening := (yield from reader.take(*_QUOTES)):
            sink(separator)
            yield from _read_string(reader, sink, opening)
        else:
            sink(separator + quote((yield from reader.run(_KEY)).strip()))
        yield from reader.space()
        if not (yield from reader.take(":", "=")):
            raise MalformedError
        sink(": ")
        yield from _read_value(reader, sink, depth + 1)
        separator = ", "
    sink("}")


def _has_item(reader: Reader, end: str) -> Parse[bool]:
    yield from reader.space()
    yield from reader.take(",")
    yield from reader.space()
    if not (yield from reader.peek()):
        raise MalformedError
    return not (yield from reader.take(end))


def _read_value(reader: Reader, sink: Sink, depth: int) -> Parse[None]:
    if depth > MAX_DEPTH:
        raise MalformedError
    yield from reader.space()
    opening = yield from reader.take(*_QUOTES, *"{[(")
    if opening in _QUOTES:
        yield from _read_string(reader, sink, opening)
    elif opening == "{":
        yield from read_members(reader, sink, "}", depth)
    elif opening:
        sink("[")
        separator = ""
        while (yield from _has_item(reader, "]" if opening == "[" else ")")):
            sink(separator)
            yield from _read_value(reader, sink, depth + 1)
            separator = ", "
        sink("]")
    elif word := (yield from reader.run(_WORD)).strip():
        word = _CONSTANTS.get(word, word)
        sink(word if word in _CONSTANTS.values() or _NUMBER.fullmatch(word) else quote(word))
    else:
        raise MalformedError


def _read_string(reader: Reader, sink: Sink, opening: str) -> Parse[None]:
    def add(text: str) -> None:
        sink(quote(text)[1:-1])

    sink('"')
    markers = (opening,) if opening == GEMMA_QUOTE else (opening, "\\")
    while marker := (yield from reader.until(markers, add)):
        if marker == "\\":
            sink((yield from _read_escape(reader)))
            continue
        # Some templates escape no quote, and so taught that one ends a string only before punctuation.
        gap = yield from reader.space()
        if opening == GEMMA_QUOTE or (yield from reader.peek()) in ",:=)]}":
            sink('"')
            return
        add(marker + gap)
    raise MalformedError


def _read_escape(reader: Reader) -> Parse[str]:
    letter = yield from reader.read()
    if count := _HEX_DIGITS.get(letter):
        digits = yield from reader.peek(count)
        if _HEX.fullmatch(digits) and int(digits, 16) <= 0x10FFFF:
            yield from reader.read(count)
            return json.dumps(chr(int(digits, 16)))[1:-1]  # escaped, since it may be half a surrogate pair
    return quote(_ESCAPES.get(letter, "\\" + letter))[1:-1]


def read_parameters(reader: Reader, sink: Sink, schema: Mapping[str, Any], stop: str) -> Parse[None]:
    """`<parameter=key>` elements. They do not quote strings, so the schema tells "1" from 1."""
    sink("{")
    separator = ""
    yield from reader.space()
    while (yield from reader.take("<parameter=")):
        key = yield from reader.run(_XML_KEY)
        yield from reader.expect(">")
        yield from reader.take("\n")
        sink(f"{separator}{quote(key)}: ")
        types = types_of(schema.get("properties", {}).get(key, {}), schema)
        if types == {"string"}:
            sink('"')
            yield from _read_element(reader, lambda text: sink(quote(text)[1:-1]), stop)
            sink('"')
        else:
            pieces: list[str] = []
            try:
                yield from _read_element(reader, pieces.append, stop)
            except MalformedError:
                sink("".join(pieces))
                raise
            sink(_typed("".join(pieces), types))
        separator = ", "
    if not (yield from reader.take("</function>")) and not (yield from reader.sees(stop)):
        raise MalformedError
    sink("}")


def _read_element(reader: Reader, sink: Sink, stop: str) -> Parse[None]:
    """The value loses the one newline on either side that the template adds, and may hold the closing tag."""
    while marker := (yield from reader.until(("\n</parameter>", "</parameter>"), sink)):
        reader.mark()
        yield from reader.space()
        if (yield from reader.sees("<parameter=", "</function>", stop)) or not (yield from reader.peek()):
            reader.commit()
            return
        reader.rewind()
        sink(marker)
    raise MalformedError


def _typed(text: str, types: set[str]) -> str:
    """`text` as JSON: what it spells if the schema allows that, and else the string itself."""
    reader, pieces = Reader(), list[str]()
    reader.feed(text, last=True)
    try:
        next(_read_whole(reader, pieces.append), None)
        value = json.loads(spelled := "".join(pieces))
    except (MalformedError, ValueError):
        return quote(text)
    is_text = isinstance(value, str) or ("string" in types and json_type(value) not in types)
    return quote(text) if is_text else spelled


def _read_whole(reader: Reader, sink: Sink) -> Parse[None]:
    yield from _read_value(reader, sink, 0)
    yield from reader.space()
    if (yield from reader.peek()):
        raise MalformedError
