"""Finding stop strings in text that arrives piece by piece."""

from collections.abc import Sequence
from typing import NamedTuple


class _Skipped(NamedTuple):
    """A special token that the text leaves out."""

    offset: int  # in the pending text
    spelling: str


class StopStrings:
    """Passes text on up to the first stop string to be completed, and holds back what may begin one.

    A stop string is looked for both in the text and in the text with its skipped special tokens put back.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self.found: str | None = None
        self._strings, self._longest = strings, max(map(len, strings))
        self._pending = self._tentative = ""
        self._skipped: list[_Skipped] = []

    def feed(self, text: str, tentative: str = "", *, last: bool = False) -> str:
        """Returns what may be shown. `tentative` follows `text`; it is searched, but may yet change."""
        if self.found:
            return ""
        self._pending, self._tentative = self._pending + text, tentative
        whole = self._pending + tentative
        if matches := self._matches(whole, []) + self._matches(whole, self._skipped):
            _, start, self.found = min(matches)
            return whole[:start]
        return self._pending if last else self._release()

    def feed_skipped(self, spelling: str) -> str:
        self._skipped.append(_Skipped(len(self._pending + self._tentative), spelling))
        return self.feed("", self._tentative)

    def _matches(self, text: str, skipped: list[_Skipped]) -> list[tuple[int, int, str]]:
        """The end and start, in `text`, of each stop string's first occurrence."""
        spelled, offsets = _restore(text, skipped)
        return [
            (offsets[at + len(string)], offsets[at], string)
            for string in self._strings
            if (at := spelled.find(string)) >= 0
        ]

    def _release(self) -> str:
        pending = self._pending
        spelled, offsets = _restore(pending, [s for s in self._skipped if s.offset <= len(pending)])
        held = self._partial_match(spelled)
        cut = min(offsets[held], self._partial_match(pending))
        keep_from = cut if held < len(spelled) else cut + 1
        self._skipped = [_Skipped(at - cut, spelling) for at, spelling in self._skipped if at >= keep_from]
        self._pending = pending[cut:]
        return pending[:cut]

    def _partial_match(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        starts = range(max(0, len(text) - self._longest), len(text))
        return next((at for at in starts if any(s.startswith(text[at:]) for s in self._strings)), len(text))


def _restore(text: str, skipped: list[_Skipped]) -> tuple[str, Sequence[int]]:
    """`text` with the tokens put back, and for each position in that, its offset in `text`."""
    if not skipped:
        return text, range(len(text) + 1)
    spelled, offsets, start = "", list[int](), 0
    for offset, spelling in skipped:
        end = max(start, min(offset, len(text)))  # tentative text before it may have been withdrawn
        spelled += text[start:end] + spelling
        offsets += [*range(start, end), *[end] * len(spelling)]
        start = end
    return spelled + text[start:], [*offsets, *range(start, len(text) + 1)]
