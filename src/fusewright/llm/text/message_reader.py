"""From an answer's tokens to its text, and to the parts of its message."""

from collections.abc import Sequence

from fusewright.llm.text.answer_parser import AnswerParser
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.message import MessagePart
from fusewright.llm.text.tokenizer import Tokenizer


class TextReader:
    """For an answer that is text alone."""

    def __init__(self, detokenizer: IncrementalDetokenizer) -> None:
        self.text, self._detokenizer = "", detokenizer
        self.stop_string: str | None = None
        self.parts: list[MessagePart] | None = None  # None unless the answer is a message

    @property
    def text_is_lossy(self) -> bool:
        """Whether a chat template would misread the text as a turn's content."""
        return False

    def feed(self, tokens: list[int], finish_reason: str | None) -> list[MessagePart]:
        """Adds to `text`, and returns the parts that the tokens settle."""
        self.text += self._decode(tokens, last=finish_reason is not None)
        return []

    def is_stopped_by(self, token: int) -> bool:
        """For the engine's thread, which has a reader of its own to look for stop strings."""
        self.feed([token], None)
        return self.stop_string is not None

    def count_reasoning(self, tokens: Sequence[int]) -> int:
        """The tokens up to the end of its closing marker."""
        return 0

    def _decode(self, tokens: list[int], *, last: bool) -> str:
        text = self._detokenizer.extend(tokens, last=last)
        self.stop_string = self.stop_string or self._detokenizer.stop_string
        return text


class MessageReader(TextReader):
    """Where the answer's text skips markers as special tokens, the parser reads that of `marked`."""

    def __init__(
        self, detokenizer: IncrementalDetokenizer, marked: IncrementalDetokenizer | None,
        parser: AnswerParser, tokenizer: Tokenizer,
    ) -> None:  # fmt: skip
        super().__init__(detokenizer)
        self._marked, self._parser, self._tokenizer, self.parts = marked, parser, tokenizer, parser.parts

    @property
    def text_is_lossy(self) -> bool:
        return self._marked is not None and self._parser.has_reasoned

    def feed(self, tokens: list[int], finish_reason: str | None) -> list[MessagePart]:
        is_last = finish_reason is not None
        self.text += (text := self._decode(tokens, last=is_last))
        if self._marked is not None:
            text = self._marked.extend(tokens, last=is_last)
        return self._parser.feed(text, last=is_last, is_cut_off=finish_reason == "length")

    def count_reasoning(self, tokens: Sequence[int]) -> int:
        if not self._parser.has_reasoned or self._parser.syntax.reasoning is None:
            return 0
        close, table, tail = self._parser.syntax.reasoning.close.encode(), self._tokenizer.token_bytes, b""
        for count, token in enumerate(tokens, 1):
            if close in (tail := tail[-len(close) :] + (table[token] if token < len(table) else b"")):
                return count
        return len(tokens)
