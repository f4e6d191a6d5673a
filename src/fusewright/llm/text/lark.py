"""Writes a grammar in llguidance's Lark form, for one vocabulary."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

TEXT = "/(?s:.*)/"

# Between two JSON tokens: a space, or a new line and its indentation. A model could fill any more for ever.
_WHITESPACE = r"\x20|\n[\x20\t]{0,32}"
_MAX_CHARACTERS = 4_000_000


class Lark:
    """Methods return expressions, for use in later rules."""

    def __init__(self, markers: Mapping[str, int], prefix: str = "r") -> None:
        self.markers, self._prefix = markers, prefix  # those that are special tokens
        self._lines: list[str] = []
        self._num_names = self._size = 0

    def name(self) -> str:
        self._num_names += 1
        return f"{self._prefix}_{self._num_names}"

    def rule(self, body: str, name: str = "") -> str:
        name = name or self.name()
        self.add(f"{name}: {body}")
        return name

    def add(self, lines: str) -> None:
        self._lines.append(lines)
        self._size += len(lines)
        if self._size > _MAX_CHARACTERS:
            raise ValueError(f"its grammar is longer than the limit of {_MAX_CHARACTERS:,} characters")

    def terminal(self, body: str) -> str:
        return self.rule(body, self.name().upper())

    def syntax(self, text: str) -> str:
        """A format's own text, whose markers are their tokens."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.markers)) or '(?!)'})", text)
        return " ".join(f"<[{self.markers[p]}]>" if p in self.markers else literal(p) for p in pieces if p)

    def until(self, marker: str) -> str:
        """Any text, and the marker that ends it."""
        if marker in self.markers:
            return f"{TEXT} {self.syntax(marker)}"
        self.rule(f"{TEXT} {literal(marker)}", f"{(name := self.name())}[lazy]")
        return name

    def json(self, schema: Mapping[str, Any], **options: bool) -> str:
        own = schema.get("x-guidance")
        settings = {**options, **(own if isinstance(own, dict) else {}), "whitespace_pattern": _WHITESPACE}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': settings})}")

    def __str__(self) -> str:
        return "\n".join(self._lines)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
