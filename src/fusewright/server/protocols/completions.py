"""OpenAI's completions, which continue a text as it stands."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fusewright.llm import LLM, Delta
from fusewright.server import limits
from fusewright.server.errors import invalid
from fusewright.server.protocols.fields import Items, TokenCount, TopLogprobs
from fusewright.server.protocols.openai import MIN_LOGPROB, ChoicesBody, ChoicesWriter
from fusewright.server.request import JSON, Choice, GenerationRequest

DEFAULT_MAX_TOKENS = 16  # the protocol's

TokenIds = Annotated[list[int], Field(fail_fast=True)]


class CompletionBody(ChoicesBody):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    max_tokens: TokenCount | None = DEFAULT_MAX_TOKENS
    logprobs: TopLogprobs | None = None
    echo: bool | None = None

    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        **ChoicesBody.UNSUPPORTED,
        "suffix": "",
        "add_special_tokens": True,
    }

    def to_request(self) -> GenerationRequest:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts, n = self.prompt if is_batch else [self.prompt], self.n or 1
        if (count := len(prompts) * n) > limits.MAX_CHOICES:
            raise invalid("prompt", f"{count} choices are more than the limit of {limits.MAX_CHOICES}")
        options = self.options(
            None, self.response_schema(), max_new_tokens=self.max_tokens, logprobs=self.logprobs
        )
        return GenerationRequest(
            prompts, options, n, scores_prompts=bool(self.echo) and self.logprobs is not None
        )


class CompletionWriter(ChoicesWriter):
    body: CompletionBody
    id_prefix, object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def start(self, choices: Sequence[Choice]) -> Iterator[JSON]:
        self._tables = {}
        for choice in choices:
            text, self._tables[choice.index] = self._echo(choice)
            if text:
                yield self.chunk(self._choice(choice, text, self._tables[choice.index], None))

    def update(self, choice: Choice, delta: Delta) -> Iterator[JSON]:
        if (table := self._tables[choice.index]) is not None:
            table.extend(delta.token_ids, delta.logprobs or (), delta.top_logprobs or ())
        if delta.text or delta.finish_reason or table is not None:
            yield self.chunk(self._choice(choice, delta.text, table, delta.finish_reason))

    def whole_choice(self, choice: Choice) -> JSON:
        completion, (text, table) = choice.completion, self._echo(choice)
        if table is not None:
            table.extend(completion.token_ids, completion.logprobs or (), completion.top_logprobs or ())
        return self._choice(choice, text + (completion.text or ""), table, completion.finish_reason)

    def _choice(self, choice: Choice, text: str, table: "_LogprobTable | None", reason: str | None) -> JSON:
        return {
            "index": choice.index,
            "text": text,
            "logprobs": table and table.take(),
            "finish_reason": reason,
        }

    def _echo(self, choice: Choice) -> tuple[str, "_LogprobTable | None"]:
        """What comes before the answer, in its text and in its log-probabilities."""
        text, ids, table = choice.prompt if self.body.echo else "", choice.stream.prompt_token_ids, None
        if not isinstance(text, str):
            text = self.llm.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if self.body.logprobs is not None:
            table = _LogprobTable(self.llm, text)
            if (scores := choice.prompt_scores) is not None:  # nothing predicts the first token
                table.extend(ids, [None, *scores.logprobs], [None, *scores.top_logprobs])
                table.end_echo()
        return text, table


class _LogprobTable:
    """The protocol's columns. Offsets count the characters of the choice's text."""

    def __init__(self, llm: LLM, echo: str) -> None:
        self._llm, self._echo, self._offset = llm, echo, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def extend(self, tokens: Sequence[int], logprobs: Sequence[Any], tops: Sequence[Any]) -> None:
        for token, logprob, top in zip(tokens, logprobs, tops, strict=True):
            if top is not None:  # the protocol lists the token itself among them
                top = {
                    self._spell(t): max(p, MIN_LOGPROB) for t, p in reversed([*top.items(), (token, logprob)])
                }
                logprob, top = max(logprob, MIN_LOGPROB), dict(sorted(top.items(), key=lambda item: -item[1]))
            self._rows.append((self._spell(token), logprob, top, self._offset))
            piece = self._decoder.decode(self._llm.token_bytes(token))
            if self._echo:  # the tokenizer may have added a start token, or a space
                piece = next(p for p in (piece, piece[1:], "") if self._echo.startswith(p, self._offset))
            self._offset += len(piece)

    def end_echo(self) -> None:
        self._offset, self._echo = len(self._echo), ""

    def take(self) -> JSON:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _spell(self, token: int) -> str:
        raw = self._llm.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
