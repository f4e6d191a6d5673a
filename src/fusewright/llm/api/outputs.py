"""What generation returns."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, Self

from fusewright.llm.engine.request import Request


@dataclass(frozen=True)
class Completion:
    text: str | None  # without end tokens and stop strings; None if the model has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: Literal["stop", "length"]

    @staticmethod
    def of(request: Request) -> "Completion":
        assert request.finish_reason is not None and request.finish_reason != "abort"
        text = None if request.detokenizer is None else request.detokenizer.text
        return Completion(text, request.output_tokens, request.finish_reason)


class Stream:
    """Yields the text of a completion piece by piece. `completion` is None until the last piece is out.

    A stream may be left at any point. Its KV cache is freed when it is closed or dropped.
    """

    def __init__(self, request: Request, progress: Generator[None, None, None]) -> None:
        self.completion: Completion | None = None
        self._request, self._progress = request, progress
        self._num_sent = 0  # characters

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        return self._request.output_tokens

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        request = self._request
        for _ in self._progress:
            if request.detokenizer is not None and (piece := request.detokenizer.text[self._num_sent :]):
                self._num_sent += len(piece)
                return piece
        if request.finish_reason in ("stop", "length"):
            self.completion = Completion.of(request)
        raise StopIteration

    def close(self) -> None:
        self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
