"""One prompt on its way to a completion."""

import hashlib
from typing import Literal

from fusewright.llm.cache import Cache
from fusewright.llm.options import Options
from fusewright.llm.text import Transcript

FinishReason = Literal["stop", "length"]


class Request:
    def __init__(
        self,
        prompt: list[int],
        budget: int,
        cache: Cache,
        options: Options,
        *,
        index: int = 0,
        transcript: Transcript | None = None,
    ) -> None:
        self.tokens = list(prompt)  # grows as new ones arrive
        self.prompt_length = len(prompt)
        self.final_length = len(prompt) + budget
        self.position = len(prompt) - 1  # of the token that the next step to be started takes in
        self.cache, self.options, self.transcript = cache, options, transcript
        self.finish_reason: FinishReason | None = None if budget else "length"
        # Each prompt of a batch has its own random stream, whichever row and moment it gets.
        self.seed = int.from_bytes(
            hashlib.blake2b(f"{options.seed} {index}".encode(), digest_size=7).digest()
        )

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def wants_step(self) -> bool:
        return self.position + 1 < self.final_length

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        ended = token in self.options.end_tokens
        last = ended or len(self.tokens) == self.final_length
        if self.transcript is not None:
            self.transcript.extend([] if ended else [token], last=last)
            ended = ended or self.transcript.stopped
        if ended or last:
            self.finish_reason = "stop" if ended else "length"
