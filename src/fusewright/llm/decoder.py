"""What the scheduler asks of a device, and the plain PyTorch answer."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fusewright.llm.cache import Span
from fusewright.llm.eager import EagerSteps
from fusewright.llm.forward import Steps, forward
from fusewright.llm.request import Request
from fusewright.llm.weights import Model
from fusewright.ops.sample import reference as sampling


class Decoder(Protocol):
    """A fixed number of rows, each of which decodes one request at a time."""

    rows: int
    lookahead: int  # how many steps may be started before the first one's tokens are read
    logits: Any  # of the latest step; row i belongs to row i if every row took part

    def prompt_steps(self, spans: Sequence[Span]) -> Steps:
        """The steps that take these tokens in together."""

    def seat(self, row: int, request: Request) -> None:
        """Make `row` continue from the request's latest token. The cache holds all before that one."""

    def vacate(self, row: int) -> None:
        """Leave the row out of later steps, so that its cache may be freed."""

    def step(self, riders: Mapping[int, Request]) -> Callable[[], dict[int, int]]:
        """Start one step for the seated rows. The returned function waits for their tokens."""

    def close(self) -> None:
        """Vacate every row and wait for steps under way. The decoder can then be used again."""


def read_prompts(
    model: Model, decoder: Decoder, spans: Sequence[Span], *, caches_only: bool = False
) -> Iterator[tuple[Steps, Any]]:
    """Fill the caches, in chunks that pack short prompts and cut long ones. Yields each chunk's result."""
    chunks: list[list[Span]] = []
    room = 0
    for span in spans:
        done = 0
        while done < len(span.tokens):
            if room == 0:
                chunks.append([])
                room = model.prompt_chunk
            piece = span.tokens[done : done + room]
            chunks[-1].append(Span(span.cache, span.start + done, piece))
            done, room = done + len(piece), room - len(piece)
    for chunk in chunks:
        steps = decoder.prompt_steps(chunk)
        yield steps, forward(model, steps, caches_only=caches_only)


class ReferenceDecoder:
    """Decodes in plain PyTorch. It needs no state, because each step ends before the next begins."""

    lookahead = 1

    def __init__(self, model: Model, rows: int) -> None:
        self.model, self.rows = model, rows
        self.logits = torch.empty(0)

    def prompt_steps(self, spans: Sequence[Span]) -> Steps:
        return EagerSteps(self.model, spans)

    def seat(self, row: int, request: Request) -> None:
        pass

    def vacate(self, row: int) -> None:
        pass

    def step(self, riders: Mapping[int, Request]) -> Callable[[], dict[int, int]]:
        for request in riders.values():
            request.cache.reserve(request.position + 1)
        steps = EagerSteps(self.model, [Span(r.cache, r.position, r.tokens[-1:]) for r in riders.values()])
        self.logits = steps.norm_logits(forward(self.model, steps))
        tokens = {row: _choose(logits, riders[row]) for row, logits in zip(riders, self.logits, strict=True)}
        return lambda: tokens

    def close(self) -> None:
        pass


def _choose(logits: Tensor, request: Request) -> int:
    options = request.options
    if (penalty := options.repetition_penalty) != 1:
        seen = torch.tensor(request.tokens, device=logits.device)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    seed = None
    if options.filters.temperature > 0:
        draw = random.Random(f"{request.seed} {request.position}").randrange(sampling.NUM_SEEDS)
        seed = torch.tensor(draw, device=logits.device)
    return int(sampling.sample(logits, seed, *options.filters))
