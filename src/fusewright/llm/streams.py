"""What generation returns."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Self

from fusewright.llm.request import FinishReason, Request


@dataclass(frozen=True)
class Completion:
    text: str | None  # without end tokens and stop strings; None if the model has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: FinishReason

    @staticmethod
    def of(request: Request) -> "Completion":
        assert request.finish_reason is not None
        text = None if request.transcript is None else request.transcript.text
        return Completion(text, request.new_tokens, request.finish_reason)


class Stream:
    """Yields the text of a completion piece by piece. `completion` is None until the last piece is out.

    A stream may be left at any point. Its cache is freed when it is closed or dropped.
    """

    def __init__(self, request: Request, progress: Generator[None, None, None]) -> None:
        self.completion: Completion | None = None
        self._request, self._progress = request, progress
        self._sent = 0

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        return self._request.new_tokens

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        request = self._request
        for _ in self._progress:
            if request.transcript is not None and (piece := request.transcript.text[self._sent :]):
                self._sent += len(piece)
                return piece
        if request.finish_reason is not None:
            self.completion = Completion.of(request)
        raise StopIteration

    def close(self) -> None:
        self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
