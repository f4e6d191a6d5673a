"""Reads an answer in gpt-oss's harmony format: a series of messages, each a header and a body.

    <|channel|>analysis<|message|>I need the weather.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}<|call|>

Markers are known by their tokens, so a body may spell them.
"""

import re
from collections.abc import Collection, Container, Mapping, Sequence

from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.formats import CHANNEL, CONSTRAIN, MESSAGE, START, AnswerSyntax, call_id
from fusewright.llm.text.message import MessagePart, PartKind
from fusewright.llm.text.message_reader import TextReader
from fusewright.llm.text.tokenizer import Tokenizer
from fusewright.llm.text.tools import NAME_CHARACTERS

_CHANNELS = ("analysis", "commentary", "final")
_WORDS = (*_CHANNELS, "assistant", "to=", "json")
_TYPE = r"(?: +(?:json|code)(?=\s*(?:[{<]|to=|\Z)))?"  # of the body, where <|constrain|> is left out
_FIELD = re.compile(
    rf"<\|start\|>(?:assistant)?|\Aassistant(?=<| to=)|<\|constrain\|> ?\w*"
    rf"|<\|channel\|>\s*(?P<channel>{'|'.join(_CHANNELS)})?{_TYPE}|to=(?P<to>{NAME_CHARACTERS}*){_TYPE}"
)
_LEADING_FIELDS = re.compile(rf"(?:\s*(?:{_FIELD.pattern}))*")


class HarmonyReader(TextReader):
    """Its text has the reasoning in <think> tags and no headers, unless special tokens are kept.

    Stop strings are looked for in the bodies alone.
    """

    parts: list[MessagePart]

    def __init__(
        self, tokenizer: Tokenizer, markers: Mapping[int, str], syntax: AnswerSyntax, stop: Collection[str],
        skip_special_tokens: bool, functions: Container[str], seed: int,
    ) -> None:  # fmt: skip
        self._tokenizer, self._markers, self._syntax, self._stop = tokenizer, markers, syntax, tuple(stop)
        self._skips, self._functions, self._seed = skip_special_tokens, functions, seed
        # Of the open body, or None within a header.
        self._kind: PartKind | None = (
            "reasoning" if syntax.starts_in_reasoning else None if syntax.reasoning else "content"
        )
        super().__init__(self._new_detokenizer())
        self.parts, self._header, self._is_empty = [], "", True
        self._num_tokens = self._num_reasoning = 0  # of the open message, and of the finished reasoning

    @property
    def text_is_lossy(self) -> bool:
        return True

    def feed(self, tokens: list[int], finish_reason: str | None) -> list[MessagePart]:
        known, start = len(self.parts), 0
        for index, token in enumerate(tokens):
            if token in self._markers:
                self._read_text(tokens[start:index], last=True)
                self._read_marker(self._markers[token])
                start = index + 1
        self._read_text(tokens[start:], last=finish_reason is not None)
        if finish_reason is not None:
            self._close(is_last=True, is_cut_off=finish_reason == "length" or self.stop_string is not None)
        return self.parts[known:]

    def count_reasoning(self, tokens: Sequence[int]) -> int:
        return self._num_reasoning

    def _new_detokenizer(self) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(self._tokenizer, self._stop if self._kind else (), (), self._skips)

    def _read_text(self, tokens: list[int], *, last: bool) -> None:
        if self.stop_string is not None:
            return
        text = self._decode(tokens, last=last)
        self._num_tokens += len(tokens)
        if not self._skips:
            self.text += text
        if self._kind is None:
            self._header += text
        else:
            self._add(self._kind, text)

    def _read_marker(self, marker: str) -> None:
        if self.stop_string is not None or marker in self._stop:
            self.stop_string = self.stop_string or marker
            return
        if not self._skips:
            self.text += marker
        if marker == START or (marker == CHANNEL and self._kind):  # the model may leave out <|end|>
            self._close()
        self._num_tokens += 1
        if marker not in (START, CHANNEL, CONSTRAIN, MESSAGE):
            self._close()
        elif self._kind is None and marker == MESSAGE:
            self._add("reasoning", _FIELD.sub("", self._header).strip())  # what has no place in a header
            self._open(self._header)
        elif self._kind is None:
            self._header += marker
        self._detokenizer = self._new_detokenizer()

    def _open(self, header: str) -> None:
        channel, recipient = _field(header, "channel"), _field(header, "to")
        self._kind, self._is_empty = "reasoning" if channel == "analysis" else "content", True
        name = recipient.removeprefix("functions.")
        if not name or recipient in ("assistant", "user"):
            return
        if self._syntax.calls is None:
            self._add(self._kind, f"to={recipient} ")
            return
        if name not in self._functions and name.removesuffix("json") in self._functions:
            name = name.removesuffix("json")  # the type of the body, without a space before it
        self._append(MessagePart("tool_call", name, call_id(f"{self._seed} {self._count_calls()}")))
        self._kind = "arguments"

    def _close(self, *, is_last: bool = False, is_cut_off: bool = False) -> None:
        if self._kind is None:
            self._read_without_body(is_last, is_cut_off)
        if self._kind == "arguments" and self._is_empty and not is_cut_off:
            self._add("arguments", "{}")
        self._num_reasoning += self._num_tokens * (self._kind == "reasoning")
        self._kind, self._header, self._is_empty, self._num_tokens = None, "", True, 0

    def _read_without_body(self, is_last: bool, is_cut_off: bool) -> None:
        """A message that has no <|message|>. What follows the header's fields is taken for its body."""
        header = match[0] if (match := _LEADING_FIELDS.match(self._header)) else ""
        body = self._header[len(header) :].replace(CHANNEL, " ").replace(CONSTRAIN, " ").lstrip()
        if is_cut_off and any(word.startswith(body) for word in _WORDS):
            return
        self._open(header)
        if self._kind == "content" and not is_last and _field(header, "channel") != "final":
            self._kind = "reasoning"
        assert self._kind is not None
        self._add(self._kind, body)

    def _count_calls(self) -> int:
        return sum(part.kind == "tool_call" for part in self.parts)

    def _add(self, kind: PartKind, text: str) -> None:
        """An empty line sets the bodies of one kind apart."""
        if text:
            is_further = self._is_empty and kind != "arguments" and any(p.kind == kind for p in self.parts)
            self._append(MessagePart(kind, "\n\n" * is_further + text))
            self._is_empty = False

    def _append(self, part: MessagePart) -> None:
        if self._skips:
            self.text += _as_text(part, self.parts[-1].kind if self.parts else None)
        self.parts.append(part)


def _field(header: str, name: str) -> str:
    """The first, since the model sometimes repeats one."""
    return next((match[name] for match in _FIELD.finditer(header) if match[name]), "")


def _as_text(part: MessagePart, previous: PartKind | None) -> str:
    if part.kind == "arguments" or (part.kind == previous != "tool_call"):
        return part.text
    gap = "\n</think>\n\n" if previous == "reasoning" else "\n\n" if previous else ""
    text = part.text.removeprefix("\n\n") if previous else part.text
    return gap + {"reasoning": f"<think>\n{text}", "tool_call": f"to=functions.{text} "}.get(part.kind, text)
