"""Tokens to text as they arrive, without broken characters or the start of a stop string."""

from collections.abc import Collection, Sequence

from fusewright.llm.engine.reuse import common_length
from fusewright.llm.text.stop_strings import StopStrings
from fusewright.llm.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_CONTEXT = 4  # tokens, which hold at least one character's bytes
_MAX_WINDOW = 16


class IncrementalDetokenizer:
    """The text of one completion. `text` only ever grows, and is the same however the tokens are chunked."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        prompt: Sequence[int] = (),
        skip_special_tokens: bool = True,
        kept: Collection[int] = (),  # special tokens that are not skipped
    ) -> None:
        self.text = ""
        self._window = _DecodeWindow(tokenizer, prompt, skip_special_tokens, kept)
        self._stop, self._kept = StopStrings(stop) if stop else None, kept
        self._skipped = tokenizer.special_tokens if skip_special_tokens else {}

    @property
    def stop_string(self) -> str | None:
        return None if self._stop is None else self._stop.found

    def extend(self, tokens: list[int], *, last: bool) -> str:
        """Returns what they add to `text`."""
        window, stop, start, known = self._window, self._stop, 0, len(self.text)
        if stop is None:
            self.text += window.advance(tokens, last=last)
            return self.text[known:]
        for index, token in enumerate(tokens):
            if token in self._skipped and token not in self._kept:
                self.text += stop.feed(window.advance(tokens[start:index]), window.tentative())
                self.text += stop.feed_skipped(self._skipped[token])
                start = index + 1
        self.text += stop.feed(window.advance(tokens[start:], last=last), window.tentative(), last=last)
        return self.text[known:]


class _DecodeWindow:
    """Decodes new tokens behind a few known ones, since a token's text depends on its neighbours.

    A character may span tokens, and some tokenizers drop the space that opens a text. With byte fallback one
    invalid byte turns its whole run of byte tokens into U+FFFD, so a run is settled only once it has ended.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool, kept: Collection[int]
    ) -> None:
        self._tokenizer, self._skip_special_tokens, self._kept = tokenizer, skip_special_tokens, kept
        self._prompt = self._window = self._tail(prompt)
        self._byte_run: list[int] = []
        self._offset: int | None = None  # of the window's unread text; None until some has been read

    def advance(self, tokens: list[int], *, last: bool = False) -> str:
        """The text that `tokens` add and that no later token can change."""
        end = len(tokens)
        while end and not last and not self._ends_byte_run(tokens[end - 1]):
            end -= 1
        if not end and not last:
            self._byte_run += tokens
            return ""
        self._window, self._byte_run = self._window + self._byte_run + tokens[:end], tokens[end:]
        decoded, offset = self._read(self._window)
        settled = decoded[offset:] if last else decoded[offset:].removesuffix(_INCOMPLETE)
        if settled:
            self._offset = offset + len(settled)
            if len(self._window) > _MAX_WINDOW:
                self._window = self._tail(self._window)
                self._offset -= len(decoded) - len(self._decode(self._window))
        return settled

    def tentative(self) -> str:
        """The whole characters of an open byte run, which are final if the answer ends here."""
        if not self._byte_run:
            return ""
        decoded, offset = self._read(self._window + self._byte_run)
        return decoded[offset:].rstrip(_INCOMPLETE)

    def _read(self, tokens: list[int]) -> tuple[str, int]:
        decoded = self._decode(tokens)
        return decoded, self._answer_offset(tokens, decoded) if self._offset is None else self._offset

    def _answer_offset(self, tokens: list[int], decoded: str) -> int:
        known = self._decode(self._prompt)
        if decoded.startswith(known):
            return len(known)
        if known.endswith(_INCOMPLETE):  # the answer completes the prompt's last character
            shorter = (self._decode(self._prompt[:-count]) for count in range(1, _CONTEXT))
            return max(common_length(decoded, text) for text in (known, *shorter))
        # An invalid byte of the answer has spoilt the byte run that ends the prompt.
        return len(decoded) - len(self._decode(tokens[len(self._prompt) :]))

    def _tail(self, tokens: Sequence[int]) -> list[int]:
        """Enough context for what follows, without cutting a byte run."""
        start, count = len(tokens), 0
        while start and count < _CONTEXT:
            start -= 1
            count += self._ends_byte_run(tokens[start])
        return list(tokens[start:])

    def _ends_byte_run(self, token: int) -> bool:
        return token in self._kept or self._tokenizer.ends_byte_run(token, self._skip_special_tokens)

    def _decode(self, tokens: list[int]) -> str:
        if self._kept:
            special = self._tokenizer.special_tokens
            return self._tokenizer.decode([t for t in tokens if t in self._kept or t not in special], False)
        return self._tokenizer.decode(tokens, self._skip_special_tokens)
