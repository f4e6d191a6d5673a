"""Drafts from a request's own prompt and output.

The usual source is an earlier occurrence of the last few tokens. But just after an edit those are new, and
the copy is likely to resume where it broke off, past the tokens that were replaced.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.speculation import DraftJob

# How often a match of each length goes on, before the request has shown otherwise.
MATCH_RATES = {1: 0.3, 2: 0.5, 3: 0.7, 4: 0.8, 8: 0.9, 16: 0.95}
# The same for a copy that resumes, by the numbers of tokens that the edit has inserted and removed.
EDIT_RATES = {(1, 0): 0.2, (1, 1): 0.45, (1, 2): 0.25, (2, 1): 0.3, (2, 2): 0.3}
LEARNING_RATE = 0.06
MIN_COPY = 3  # tokens that match

Kind = int | tuple[int, int]  # a key of either table
_MAX_LENGTH = max(MATCH_RATES)
_KINDS = {length: max(n for n in MATCH_RATES if n <= length) for length in range(1, _MAX_LENGTH + 1)}


class _Source(NamedTuple):
    position: int  # of the token that it predicts
    length: int  # of the match before that
    kind: Kind


class _Tracker:
    """Every token tests the sources before it, drafted or not. So their rates cost no step to learn."""

    def __init__(self) -> None:
        self.sources: list[_Source] = []  # the likeliest first
        self._text = ""  # a character for each token, so that `str.find` does the search
        self._rates: dict[Kind, float] = {**MATCH_RATES, **EDIT_RATES}  # type: ignore[dict-item]
        self._copy_end = self._edit_start = 0  # where the latest copy broke off, in its source and in itself

    def follow(self, tokens: list[int]) -> None:
        known, rates = len(self._text) or len(tokens) - 1, self._rates
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        for end in range(known + 1, len(tokens) + 1):
            position = length = 0
            for source in self.sources:
                is_right = tokens[source.position] == tokens[end - 1]
                rates[source.kind] += LEARNING_RATE * (is_right - rates[source.kind])
                if is_right and source.length >= length:
                    position, length = source.position + 1, min(source.length + 1, _MAX_LENGTH)
            if length >= MIN_COPY:
                self.sources = [_Source(position, length, _KINDS[length])]
                self._copy_end, self._edit_start = position, end
            else:
                found = [*self._longest_match(end), *self._resumptions(end)]
                self.sources = sorted(found, key=lambda source: -rates[source.kind])

    def acceptance(self) -> Iterator[float]:
        if self.sources:
            _, length, kind = self.sources[0]
            while True:
                yield self._rates[kind]
                kind = _KINDS[length := min(length + 1, _MAX_LENGTH)]

    def _longest_match(self, end: int) -> list[_Source]:
        """Of equally long ones, the next after the latest copy's source, or else the last."""
        text, found = self._text, []
        for length in MATCH_RATES:
            suffix = text[max(end - length, 0) : end]
            start = text.find(suffix, max(self._copy_end + 1 - length, 0), end - 1) if self._copy_end else -1
            if start < 0 and (start := text.rfind(suffix, 0, end - 1)) < 0:
                break
            found = [_Source(start + length, length, length)]
        return found

    def _resumptions(self, end: int) -> Iterator[_Source]:
        for inserted, removed in EDIT_RATES:
            if inserted == end - self._edit_start and 0 < self._copy_end < end - removed:
                yield _Source(self._copy_end + removed, MIN_COPY - 1, (inserted, removed))


class LookupDrafter:
    cost = 0.0

    def new_state(self) -> _Tracker:
        return _Tracker()

    def acceptance(self, state: _Tracker, request: Request) -> Iterable[float]:
        state.follow(request.tokens)
        return state.acceptance()

    def propose(self, jobs: Sequence[DraftJob]) -> list[list[int]]:
        return [_copy(request.tokens, state.sources[0].position, count) for state, request, count in jobs]

    def warmup(self, max_batch: int) -> None:
        """There is nothing to compile."""


def _copy(tokens: list[int], start: int, count: int) -> list[int]:
    """If it reaches the end, the text is a loop."""
    return (tokens[start : start + count] * count)[:count]
