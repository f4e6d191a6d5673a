"""Tokens to text as they arrive, without broken characters or the start of a stop string."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class Transcript:
    """The text of one completion. `text` only ever grows.

    A token's text can depend on its neighbours: a character may span several, and some tokenizers drop
    the space that opens a text. So new tokens are decoded behind a few that are already known.
    """

    def __init__(self, tokenizer: Any, stop: Sequence[str], preceding: Sequence[int] = ()) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._held = ""  # decoded, but perhaps the start of a stop string
        self._window = list(preceding[-8:])
        self._settled = len(self._window)  # tokens of the window whose text is complete
        self._taken = len(self._decode())  # characters of the window that have been passed on

    def extend(self, tokens: list[int], *, last: bool) -> None:
        self._window += tokens
        decoded = self._decode()
        whole = decoded if last else decoded.rstrip(_BROKEN)
        fresh = whole[self._taken :]
        self._taken += len(fresh)
        if fresh and whole == decoded:
            self._window = self._window[self._settled :]
            self._settled, self._taken = len(self._window), len(self._decode())
        self._release(self._held + fresh, last)

    def _release(self, pending: str, last: bool) -> None:
        end = len(pending)
        if found := [at for stop in self._stop if (at := pending.find(stop)) >= 0]:
            end, self.stopped = min(found), True
        elif self._stop and not last:
            end = next((i for i in range(end) if any(s.startswith(pending[i:]) for s in self._stop)), end)
        self.text += pending[:end]
        self._held = pending[end:]

    def _decode(self) -> str:
        # Cleaning up spaces would rewrite text that has already been streamed.
        return self._tokenizer.decode(
            self._window, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
