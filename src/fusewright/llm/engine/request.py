"""One prompt on its way to a completion."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class SamplingParams:
    """Checked, with a neutral value for each one that is off."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0  # below 2⁵⁶. A draw depends on it and on the position, and on nothing else in the batch.
    stop_token_ids: frozenset[int] = frozenset()


class Detokenizer(Protocol):
    text: str
    stopped: bool  # by a stop string

    def extend(self, tokens: list[int], *, last: bool) -> None: ...


class Request:
    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        params: SamplingParams,
        detokenizer: Detokenizer | None = None,
    ) -> None:
        self.tokens = list(prompt)  # the prompt, and then the output as it arrives
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_new_tokens
        self.params, self.detokenizer = params, detokenizer
        self.finish_reason: FinishReason | None = None if max_new_tokens else "length"
        self.kv_cache: Any = None  # the runner's
        # Positions that are cached once the submitted steps have run. It runs ahead of `tokens`.
        self.num_computed = 0

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        stopped = token in self.params.stop_token_ids
        last = stopped or len(self.tokens) == self.max_length
        if self.detokenizer is not None:
            self.detokenizer.extend([] if stopped else [token], last=last)
            stopped = stopped or self.detokenizer.stopped
        if stopped or last:
            self.finish_reason = "stop" if stopped else "length"
