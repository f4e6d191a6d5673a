"""Moves requests through a decoder's rows, keeping the device a few steps ahead of the host."""

from collections import deque
from collections.abc import Callable, Iterable

from fusewright.llm.cache import Cache, Span
from fusewright.llm.decoder import Decoder, read_prompts
from fusewright.llm.request import Request
from fusewright.llm.weights import Model

MAX_ROWS = 16


class Scheduler:
    def __init__(self, model: Model, decoder: Decoder, requests: Iterable[Request]) -> None:
        self.model, self.decoder = model, decoder
        self.waiting = deque(request for request in requests if request.finish_reason is None)
        self.seated: dict[int, Request] = {}
        self.under_way: deque[tuple[dict[int, Request], Callable[[], dict[int, int]]]] = deque()

    @property
    def done(self) -> bool:
        return not self.waiting and not self.seated

    def advance(self) -> None:
        """Deliver the tokens of one step, having first started as many later steps as are allowed."""
        if self.waiting and len(self.seated) < self.decoder.rows:
            self._admit()
        while len(self.under_way) < self.decoder.lookahead and self._start_step():
            pass
        riders, wait = self.under_way.popleft()
        for row, token in wait().items():
            request = riders[row]
            if request.finish_reason is None:  # else this step was started before its end was known
                request.accept(token)
                if request.finish_reason is not None:
                    self._retire(row)

    def _admit(self) -> None:
        free = [row for row in range(self.decoder.rows) if row not in self.seated]
        arrivals = {row: self.waiting.popleft() for row in free[: len(self.waiting)]}
        # A prompt's last token is left to the first decode step, so the prompt path needs no logits.
        spans = [_uncached(request) for request in arrivals.values()]
        for _ in read_prompts(self.model, self.decoder, spans, caches_only=True):
            pass
        for row, request in arrivals.items():
            self.decoder.seat(row, request)
        self.seated |= arrivals

    def _start_step(self) -> bool:
        riders = {row: request for row, request in self.seated.items() if request.wants_step}
        if riders:
            self.under_way.append((riders, self.decoder.step(riders)))
        for row, request in riders.items():
            request.position += 1
            if not request.wants_step:
                self.decoder.vacate(row)
        return bool(riders)

    def _retire(self, row: int) -> None:
        request = self.seated.pop(row)
        self.decoder.vacate(row)
        request.cache.tokens = request.tokens[:-1]
        request.cache = Cache(self.model)  # frees the memory now, unless a chat holds on to it


def _uncached(request: Request) -> Span:
    """The part of the prompt, up to its last token, that the cache does not hold yet."""
    cache, wanted = request.cache, request.tokens[:-1]
    shared = next((i for i, (a, b) in enumerate(zip(cache.tokens, wanted, strict=False)) if a != b), None)
    cache.tokens = cache.tokens[: len(wanted) if shared is None else shared]
    cache.reserve(request.prompt_length, expected=request.final_length)
    return Span(cache, len(cache.tokens), wanted[len(cache.tokens) :])
