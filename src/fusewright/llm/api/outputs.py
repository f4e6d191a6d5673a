"""What generation returns."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from fusewright.llm.engine.request import FinishReason, Request, SamplingParams
from fusewright.llm.text.message import MessagePart, join_parts
from fusewright.llm.text.message_reader import TextReader


class Delta(NamedTuple):
    """What a request has generated since it was last read."""

    text: str
    parts: list[MessagePart]  # for a chat prompt: that text as content, reasoning and tool calls
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    finish_reason: FinishReason | None  # None until the last


class TextRequest(Request):
    """A request, and as much of its output as the caller's thread has turned into text."""

    def __init__(
        self, prompt: list[int], max_new_tokens: int, params: SamplingParams,
        stop_checker: Callable[[int], bool] | None, reader: TextReader | None,
    ) -> None:  # fmt: skip
        super().__init__(prompt, max_new_tokens, params, stop_checker=stop_checker)
        self.reader = reader
        self.num_read = 0  # tokens
        self._is_flushed = False

    def read(self) -> Delta:
        """Catch up with the engine, without waiting for it."""
        finish_reason, start = self.finish_reason, self.num_read  # the engine writes the tokens first
        new, is_last = self.tokens[self.prompt_length + start :], finish_reason is not None
        self.num_read += len(new)
        text, parts, reader = "", [], self.reader
        if reader is not None and (new or is_last) and not self._is_flushed:
            known = len(reader.text)
            parts = reader.feed([t for t in new if t not in self.params.stop_token_ids], finish_reason)
            text, self._is_flushed = reader.text[known:], is_last
        return Delta(text, parts, new, *self.logprobs_from(start), finish_reason)

    def logprobs_from(self, start: int) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        if self.params.logprobs is None:
            return None, None
        entries = self.logprobs[start : self.num_read]
        return [entry.sampled for entry in entries], [entry.top for entry in entries]


@dataclass(frozen=True)
class Completion:
    """What was generated for one prompt: its text and tokens, and why it ended."""

    text: str | None  # without end tokens and stop strings; None if the model has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: Literal["stop", "length"]
    # With `logprobs=k`, one entry per new token: its own log-probability, and those of the k likeliest.
    logprobs: list[float] | None = field(default=None, compare=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False)
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, that were not computed again
    steps: int = field(default=0, compare=False)  # passes of the model that gave the new tokens
    message: dict[str, Any] | None = field(default=None, compare=False)  # OpenAI's form, for a chat prompt
    stop_string: str | None = field(default=None, compare=False)  # that ended it
    reasoning_tokens: int = field(default=0, compare=False)  # of the new ones

    @staticmethod
    def of(request: TextRequest) -> "Completion":
        """Build the completion of a request that has finished. Low level: the generator calls it."""
        assert request.finish_reason == "stop" or request.finish_reason == "length"
        request.read()
        reader = request.reader
        return Completion(
            None if reader is None else reader.text,
            request.output_tokens,
            request.finish_reason,
            *request.logprobs_from(0),
            prompt_tokens=request.prompt_length,
            cached_tokens=request.num_cached or 0,
            steps=request.num_steps,
            message=None if reader is None or reader.parts is None else join_parts(reader.parts),
            stop_string=None if reader is None else reader.stop_string,
            reasoning_tokens=0 if reader is None else reader.count_reasoning(request.output_tokens),
        )


class Stream:
    """Yields the text of a completion piece by piece. `completion` is None until the last piece is out.

    A stream may be left at any point. Its KV cache is freed when it is closed or dropped.
    """

    def __init__(self, request: TextRequest, progress: Generator[None, None, None]) -> None:
        self.completion: Completion | None = None
        self._request, self._progress = request, progress
        self._has_ended = self._is_closed = False

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        return self._request.output_tokens[: self._request.num_read]

    def deltas(self) -> Iterator[Delta]:
        """Iterate over the text with its tokens, log-probabilities and message parts, not the text alone."""
        while (delta := self._next_delta()) is not None:
            yield delta

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while (delta := self._next_delta()) is not None:
            if delta.text:
                return delta.text
        raise StopIteration

    def _next_delta(self) -> Delta | None:
        for _ in self._progress:
            if not self._has_ended and ((delta := self._request.read()).token_ids or delta.finish_reason):
                self._has_ended = delta.finish_reason is not None
                return delta
        if self._request.finish_reason not in ("stop", "length") or self._is_closed:
            return None
        if not self._has_ended:  # it had no room for a token, and never ran
            self._has_ended = True
            return self._request.read()
        self.completion = Completion.of(self._request)
        return None

    def close(self) -> None:
        """Stop generating, and free the request's KV cache."""
        self._is_closed = True
        self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
