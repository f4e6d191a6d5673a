"""Runs requests on the model: admission, preparation off the event loop, and what an error means."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from fusewright.llm import LLM, Delta, PromptTooLongError
from fusewright.server.errors import APIError
from fusewright.server.metrics import Metrics
from fusewright.server.request import JSON, Choice, GenerationRequest, sampling_defaults
from fusewright.server.settings import Settings

logger = logging.getLogger("fusewright")

# A plain request of this size is prepared within a millisecond. In a burst of them, threads would only fight
# the engine for the GIL.
INLINE_BYTES = 4096

T = TypeVar("T")
Reader = Callable[[Choice, Delta], Awaitable[None]]


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        if llm.tokenizer is None:
            raise ValueError(f"{settings.model_name} has no tokenizer; name one with --tokenizer")
        self.llm, self.settings, self.metrics = llm, settings, Metrics()
        self.failure: Exception | None = None  # once the model can answer no more
        self._capacity, self._num_open = llm.max_batch + settings.max_queue, 0
        self._probe: asyncio.Task[None] | None = None
        self._defaults = sampling_defaults(llm)
        self.metrics.open_choices.set_function(lambda: self._num_open)

    def check_model(self, name: str) -> None:
        if name != self.settings.model_name:
            message = f"the model {name!r:.100} is not served here; {self.settings.model_name!r} is"
            raise APIError(404, message, param="model", code="model_not_found")

    def check_health(self) -> None:
        if self.failure is not None:
            raise APIError(503, "the engine has failed, and the server is shutting down")

    @contextlib.contextmanager
    def admit(self, count: int) -> Iterator[None]:
        """An idle server takes a request of any size, or it could never be answered."""
        self.check_health()
        if self._num_open and self._num_open + count > self._capacity:
            message = f"the queue is full, with {self._num_open} choices running or waiting; try again later"
            raise APIError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._num_open += count
        try:
            yield
        finally:
            self._num_open -= count

    async def count_tokens(self, request: GenerationRequest) -> int:
        with self.admit(1), self._engine_errors_to_http(), _request_errors_to_http():
            return len(await asyncio.to_thread(self.llm.encode, request.prompts[0], **self._options(request)))

    async def prepare(self, request: GenerationRequest, body_bytes: float) -> list[Choice]:
        """Tokenize, and compile any grammar. A bad request fails here, before its answer has begun."""
        with self._engine_errors_to_http(), _request_errors_to_http():
            is_quick = body_bytes <= INLINE_BYTES and request.is_plain
            choices = self._choices(request) if is_quick else await asyncio.to_thread(self._choices, request)
        if request.scores_prompts:
            with self._engine_errors_to_http():
                prompts = [choice.stream.prompt_token_ids for choice in choices[:: request.n]]
                k = request.options["logprobs"]
                scores = await _gather([self.llm.ascore(prompt, top_logprobs=k) for prompt in prompts])
            for choice in choices:
                choice.prompt_scores = scores[choice.index // request.n]
        return choices

    async def generate(self, choices: list[Choice], read: Reader, admitted: float) -> None:
        """Cancelling this frees the choices' places in the batch."""
        with self._engine_errors_to_http():
            await _gather([self._generate(choice, read, admitted) for choice in choices])

    async def _generate(self, choice: Choice, read: Reader, admitted: float) -> None:
        metrics, count, outcome = self.metrics, 0, "error"
        try:
            with choice.stream as stream:
                async for delta in stream:
                    if not count:
                        metrics.first_token.observe(time.perf_counter() - admitted)
                    count += len(delta.token_ids)
                    await read(choice, delta)
            outcome = choice.completion.finish_reason
            metrics.duration.observe(time.perf_counter() - admitted)
            metrics.prompt_tokens.inc(choice.completion.prompt_tokens)
            metrics.cached_tokens.inc(choice.completion.cached_tokens)
            if choice.completion.steps:
                metrics.tokens_per_step.observe(count / choice.completion.steps)
        except (asyncio.CancelledError, TimeoutError):
            outcome = "abort"
            raise
        finally:
            metrics.generated_tokens.inc(count)
            metrics.choices.labels(outcome).inc()

    def _options(self, request: GenerationRequest) -> JSON:
        given = {name: value for name, value in request.options.items() if value is not None}
        return self._defaults | given

    def _choices(self, request: GenerationRequest) -> list[Choice]:
        options, choices = self._options(request), list[Choice]()
        for prompt in request.prompts:
            for draw in range(request.n):
                seed = {"seed": options["seed"] + draw} if "seed" in options else {}
                choices.append(Choice(len(choices), prompt, self.llm.astream(prompt, **options | seed)))
        return choices

    @contextlib.contextmanager
    def _engine_errors_to_http(self) -> Iterator[None]:
        try:
            yield
        except (APIError, TimeoutError):  # the latter if the client has stopped reading
            raise
        except ValueError as error:  # such as a grammar that is too costly, or that the bias contradicts
            raise APIError(400, str(error)) from None
        except MemoryError as error:
            raise APIError(503, str(error)) from None
        except FloatingPointError as error:
            raise APIError(500, str(error)) from None
        except Exception as error:
            if self._probe is None:
                logger.error("A request failed.", exc_info=error)
                self._probe = asyncio.create_task(self._probe_engine())
            raise APIError(
                500, f"generation failed with {type(error).__name__}; see the server's log"
            ) from None

    async def _probe_engine(self) -> None:
        """One token tells an error that has passed from a dead engine or a lost GPU."""
        try:
            async for _ in self.llm.astream([0], max_new_tokens=1):
                pass
        except (MemoryError, FloatingPointError):
            pass
        except Exception as error:
            self.failure = error
            return
        self._probe = None


@contextlib.contextmanager
def _request_errors_to_http() -> Iterator[None]:
    try:
        yield
    except PromptTooLongError as error:
        raise APIError(400, str(error), code="context_length_exceeded") from None
    except (ValueError, TypeError) as error:
        raise APIError(400, str(error)) from None


async def _gather(work: list[Awaitable[T]]) -> list[T]:
    """`gather`, but the first error cancels the rest."""
    if len(work) == 1:  # a task would start only after every other request that has arrived is prepared
        return [await work[0]]
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
