"""Tokens to text as they arrive, without broken characters or the start of a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class IncrementalDetokenizer:
    """The text of one completion. `text` only ever grows.

    A token's text can depend on its neighbours: a character may span several, and some tokenizers drop
    the space that opens a text. So new tokens are decoded behind a few that are already known.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], stop: Sequence[str], preceding: Sequence[int] = ()
    ) -> None:
        self.text = ""
        self.stopped = False
        self._decode, self._stop = decode, stop
        self._pending = ""  # decoded, but perhaps the start of a stop string
        self._window = list(preceding[-8:])
        self._num_complete = len(self._window)  # tokens of the window
        self._num_emitted = len(self._decode(self._window))  # characters of the window

    def extend(self, tokens: list[int], *, last: bool) -> None:
        self._window += tokens
        decoded = self._decode(self._window)
        whole = decoded if last else decoded.rstrip(_INCOMPLETE)
        delta = whole[self._num_emitted :]
        self._num_emitted += len(delta)
        if delta and whole == decoded:
            self._window = self._window[self._num_complete :]
            self._num_complete, self._num_emitted = len(self._window), len(self._decode(self._window))
        self._emit(self._pending + delta, last)

    def _emit(self, pending: str, last: bool) -> None:
        end = len(pending)
        if found := [at for stop in self._stop if (at := pending.find(stop)) >= 0]:
            end, self.stopped = min(found), True
        elif self._stop and not last:
            end = next((i for i in range(end) if any(s.startswith(pending[i:]) for s in self._stop)), end)
        self.text += pending[:end]
        self._pending = pending[end:]
