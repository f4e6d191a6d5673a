"""Drafts from a request's own prompt and output."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from fusewright.llm.engine.request import Request
from fusewright.llm.engine.speculation import DraftJob

MATCH_LENGTHS = (1, 2, 3, 4, 8, 16)  # in tokens. A match counts as the longest of these that it reaches.
PRIOR_RATES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9)  # how often a match of each goes on
LEARNING_RATE = 0.15
_CLASSES = [sum(length >= each for each in MATCH_LENGTHS) - 1 for length in range(MATCH_LENGTHS[-1] + 1)]


class _Match:
    """The longest earlier occurrence of a request's last few tokens, and how often such matches went on.

    Every token tests the match before it, drafted or not, so the rates cost no wasted step to learn.
    """

    def __init__(self) -> None:
        self.text = ""  # a character for each token, so that `str.rfind` does the search
        self.source, self.length = 0, 0  # the position after the occurrence, and its length
        self.rates = list(PRIOR_RATES)

    def follow(self, tokens: list[int]) -> None:
        known = len(self.text) or len(tokens) - 1
        self.text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self.text) :]])
        for position in range(known, len(tokens)):
            is_hit = self.length > 0 and tokens[self.source] == tokens[position]
            if self.length:
                index = _CLASSES[self.length]
                self.rates[index] += LEARNING_RATE * (is_hit - self.rates[index])
            if is_hit:
                self.source, self.length = self.source + 1, min(self.length + 1, MATCH_LENGTHS[-1])
            else:
                self._search(position + 1)

    def chances(self) -> Iterator[float]:
        length = self.length
        while length:
            yield self.rates[_CLASSES[length]]
            length = min(length + 1, MATCH_LENGTHS[-1])

    def _search(self, end: int) -> None:
        self.length = 0
        for length in MATCH_LENGTHS:
            if length >= end or (start := self.text.rfind(self.text[end - length : end], 0, end - 1)) < 0:
                break
            self.source, self.length = start + length, length


class LookupDrafter:
    """Proposes what followed the last few tokens where they came earlier."""

    cost = 0.0

    def new_state(self) -> _Match:
        return _Match()

    def acceptance(self, state: _Match, request: Request) -> Iterable[float]:
        state.follow(request.tokens)
        return state.chances()

    def propose(self, jobs: Sequence[DraftJob]) -> list[list[int]]:
        """Where the source reaches the end, the text is a loop."""
        return [(request.tokens[state.source :][:count] * count)[:count] for state, request, count in jobs]

    def warmup(self, max_batch: int) -> None:
        """There is nothing to compile."""
