"""What generation returns."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Literal, Self

from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.text.detokenizer import IncrementalDetokenizer


class TextRequest(Request):
    """A request, and as much of its output as the caller's thread has turned into text."""

    def __init__(
        self, prompt: list[int], max_new_tokens: int, params: SamplingParams,
        stop_checker: Callable[[int], bool] | None, detokenizer: IncrementalDetokenizer | None,
    ) -> None:  # fmt: skip
        super().__init__(prompt, max_new_tokens, params, stop_checker=stop_checker)
        self.detokenizer = detokenizer
        self.read_tokens: list[int] = []
        self._is_flushed = False

    def read_text(self) -> str | None:
        """Catch up with the engine, and return all the text so far."""
        is_last = self.finish_reason is not None  # before the tokens, which the engine writes first
        new = self.tokens[self.prompt_length + len(self.read_tokens) :]
        self.read_tokens += new
        if self.detokenizer is None:
            return None
        if (new or is_last) and not (self._is_flushed or self.detokenizer.stopped):
            self.detokenizer.extend([t for t in new if t not in self.params.stop_token_ids], last=is_last)
            self._is_flushed = is_last
        return self.detokenizer.text


@dataclass(frozen=True)
class Completion:
    text: str | None  # without end tokens and stop strings; None if the model has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: Literal["stop", "length"]
    # With `logprobs=k`, one entry per new token: its own log-probability, and those of the k likeliest.
    logprobs: list[float] | None = field(default=None, compare=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False)
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, that were not computed again
    steps: int = field(default=0, compare=False)  # passes of the model that gave the new tokens

    @staticmethod
    def of(request: TextRequest) -> "Completion":
        assert request.finish_reason == "stop" or request.finish_reason == "length"
        text, has_logprobs = request.read_text(), request.params.logprobs is not None
        return Completion(
            text,
            request.output_tokens,
            request.finish_reason,
            logprobs=[entry.sampled for entry in request.logprobs] if has_logprobs else None,
            top_logprobs=[entry.top for entry in request.logprobs] if has_logprobs else None,
            prompt_tokens=request.prompt_length,
            cached_tokens=request.num_cached or 0,
            steps=len(request.read_tokens),
        )


class Stream:
    """Yields the text of a completion piece by piece. `completion` is None until the last piece is out.

    A stream may be left at any point. Its KV cache is freed when it is closed or dropped.
    """

    def __init__(self, request: TextRequest, progress: Generator[None, None, None]) -> None:
        self.completion: Completion | None = None
        self._request, self._progress = request, progress
        self._num_sent = 0  # characters
        self._is_closed = False

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        return list(self._request.read_tokens)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for _ in self._progress:
            if piece := (self._request.read_text() or "")[self._num_sent :]:
                self._num_sent += len(piece)
                return piece
        if self._request.finish_reason in ("stop", "length") and not self._is_closed:
            self.completion = Completion.of(self._request)
        raise StopIteration

    def close(self) -> None:
        self._is_closed = True
        self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
