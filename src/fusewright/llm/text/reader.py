"""Reading text that is still arriving.

A parser is a generator that yields whenever it needs more text. It reads like a parser of a whole string, and
what it finds cannot depend on where the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text breaks the syntax, or ends too early."""


class Reader:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._mark: int | None = None
        self._has_ended = False

    def feed(self, text: str, *, last: bool) -> None:
        keep = self._at if self._mark is None else self._mark
        self._text, self._at, self._has_ended = self._text[keep:] + text, self._at - keep, last
        if self._mark is not None:
            self._mark = 0

    def mark(self) -> None:
        """Remember this place for `rewind`, until `commit`."""
        self._mark = self._at

    def commit(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        if self._mark is not None:
            self._at, self._mark = self._mark, None

    def peek(self, count: int = 1) -> Parse[str]:
        """The next characters, which are fewer only at the end."""
        while self._at + count > len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + count]

    def read(self, count: int = 1) -> Parse[str]:
        if len(text := (yield from self.peek(count))) < count:
            raise MalformedError
        self._at += count
        return text

    def sees(self, *literals: str) -> Parse[str]:
        """Which of them comes next, or the empty string. None may begin another."""
        while True:
            may_follow = False
            for literal in filter(None, literals):
                if (ahead := self._text[self._at : self._at + len(literal)]) == literal:
                    return literal
                may_follow |= literal.startswith(ahead)
            if self._has_ended or not may_follow:
                return ""
            yield

    def take(self, *literals: str) -> Parse[str]:
        literal = yield from self.sees(*literals)
        self._at += len(literal)
        return literal

    def expect(self, literal: str) -> Parse[None]:
        """After any whitespace."""
        yield from self.space()
        if (yield from self.take(literal)) != literal:
            raise MalformedError

    def space(self) -> Parse[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str]) -> Parse[str]:
        """The longest run of a class of characters, given as `[...]*`."""
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Parse[None]:
        """As `run`, but hands each piece on as it arrives."""
        while True:
            if (match := characters.match(self._text, self._at)) and match[0]:
                self._at = match.end()
                sink(match[0])
            if self._at < len(self._text) or self._has_ended:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parse[str]:
        """Stream the text before the first marker, and take that. The empty string at the end."""
        plain = _all_but_initials(markers)
        while True:
            yield from self.stream(plain, sink)
            if (marker := (yield from self.take(*markers))) or self._at == len(self._text):
                return marker
            sink((yield from self.read()))


@functools.cache
def _all_but_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join(marker[0] for marker in markers))
    return re.compile(f"[^{initials}]*" if markers else "(?s).*")
