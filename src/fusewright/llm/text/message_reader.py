"""From an answer's tokens to the parts of its message."""

from collections.abc import Callable, Collection, Sequence

from fusewright.llm.text.answer_parser import AnswerParser
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.message import MessagePart
from fusewright.llm.text.tokenizer import Tokenizer


class MessageReader:
    """Where the answer's text skips markers as special tokens, the parser gets a text of its own."""

    def __init__(
        self, parser: AnswerParser, tokenizer: Tokenizer, skipped_markers: Collection[int],
        new_detokenizer: Callable[[Collection[int]], IncrementalDetokenizer],
    ) -> None:  # fmt: skip
        self.parser, self._tokenizer = parser, tokenizer
        self._marked = new_detokenizer(skipped_markers) if skipped_markers else None

    @property
    def text_hides_reasoning(self) -> bool:
        """Whether the answer's text has reasoning that nothing sets apart."""
        return self._marked is not None and self.parser.has_reasoned

    def feed(self, tokens: list[int], text: str, finish_reason: str | None) -> list[MessagePart]:
        is_last = finish_reason is not None
        if self._marked is not None:
            known = len(self._marked.text)
            self._marked.extend(tokens, last=is_last)
            text = self._marked.text[known:]
        return self.parser.feed(text, last=is_last, is_cut_off=finish_reason == "length")

    def count_reasoning(self, tokens: Sequence[int]) -> int:
        """The tokens up to the end of its closing marker."""
        if not self.parser.has_reasoned or self.parser.syntax.reasoning is None:
            return 0
        close, table, tail = self.parser.syntax.reasoning.close.encode(), self._tokenizer.token_bytes, b""
        for count, token in enumerate(tokens, 1):
            if close in (tail := tail[-len(close) :] + (table[token] if token < len(table) else b"")):
                return count
        return len(tokens)
