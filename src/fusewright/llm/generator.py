"""A loaded model, and a conversation with it."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from fusewright.llm.cache import Cache
from fusewright.llm.engine import Engine
from fusewright.llm.options import Keywords, Options, resolve
from fusewright.llm.prompts import Encoder, Prompt
from fusewright.llm.request import Request
from fusewright.llm.streams import Completion, Stream
from fusewright.llm.text import Transcript
from fusewright.llm.webgpu.model import WebGPUModel
from fusewright.llm.weights import Model
from fusewright.runtime.checks import Checks
from fusewright.runtime.devices import WEBGPU


class LLM:
    """A model ready to generate, as `fusewright.load` returns it. Threads may share one.

    A prompt is a string, which is continued as it stands, a list of token ids, or a list of chat
    messages. Options that are not given follow the checkpoint's generation config.
    """

    def __init__(
        self, model: Model, tokenizer: Any | None, generation: Mapping[str, Any], context: int
    ) -> None:
        self.config, self.tokenizer, self.max_context = model.config, tokenizer, context
        self.device: torch.device | str = WEBGPU if isinstance(model, WebGPUModel) else model.device
        self.dtype: torch.dtype = model.dtype
        self.weight_bytes = model.nbytes  # on the device
        self._engine = Engine(model)
        self._encoder = Encoder(tokenizer, model.config.vocabulary, context)
        self._generation = generation

    @property
    def backend(self) -> str:
        """The path that a call made now would take: `triton`, `webgpu` or `reference`."""
        if self.device == WEBGPU:
            return WEBGPU
        return "triton" if self._engine.fused else "reference"

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> Completion:
        """Continue one prompt."""
        return self._complete([prompt], options)[0]

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[Keywords]) -> list[Completion]:
        """Continue several prompts, 16 at a time; as one ends, the next takes its place."""
        if isinstance(prompts, (str, bytes, Mapping)) or not hasattr(prompts, "__iter__"):
            Checks("generate_batch").fail(
                "prompts", "be a list of prompts", type(prompts).__name__, TypeError
            )
        return self._complete(list(prompts), options)

    def stream(self, prompt: Prompt, **options: Unpack[Keywords]) -> Stream:
        """Continue one prompt, yielding text as it comes. Bad input is refused here, not on first read."""
        request = self._request(prompt, resolve(options, self._generation))
        return Stream(request, self._engine.run([request]))

    def chat(self, system: str | None = None) -> "Chat":
        """Start a conversation that keeps its cache between turns."""
        return Chat(self, system)

    def logits(self, token_ids: Sequence[int], *, prefill: int = 1) -> Tensor:
        """Score a text: float32 `[len(token_ids), vocabulary]` on the CPU, row i predicting token i + 1.

        The first `prefill` tokens take the prompt path, and the rest the decode step, one at a time.
        """
        tokens = self._encoder.checked(token_ids)
        Checks("logits").integer("prefill", prefill, 0)
        return self._engine.logits(tokens, prefill)

    def __repr__(self) -> str:
        return f"LLM({self.config.layers} layers of width {self.config.width}, {self.dtype}, {self.device})"

    def _complete(self, prompts: list[Prompt], keywords: Keywords) -> list[Completion]:
        options = resolve(keywords, self._generation)
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self._request(prompt, options, index))
            except (TypeError, ValueError) as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
        for _ in self._engine.run(requests):
            pass
        return [Completion.of(request) for request in requests]

    def _request(self, prompt: Prompt, options: Options, index: int = 0) -> Request:
        if options.stop:
            self._encoder.needs_tokenizer("stop")
        with self._engine.lock:  # tokenizers are not safe for threads
            tokens = self._encoder.encode(prompt, options.chat_template_kwargs)
            transcript = None
            if self.tokenizer is not None:
                transcript = Transcript(
                    self.tokenizer, options.stop, tokens if isinstance(prompt, str) else ()
                )
        budget = self.max_context - len(tokens)
        if options.max_new_tokens is not None:
            budget = min(budget, options.max_new_tokens)
        elif options.max_length is not None:
            if len(tokens) >= options.max_length:
                raise ValueError(
                    f"the prompt's {len(tokens)} tokens fill the checkpoint's max_length of"
                    f" {options.max_length}; set max_new_tokens"
                )
            budget = min(budget, options.max_length - len(tokens))
        return Request(tokens, budget, Cache(self._engine.model), options, index=index, transcript=transcript)


class Chat:
    """A conversation. Each turn computes only what the cache of the last one does not hold.

    `messages` gains a turn when its answer is complete, so one that fails or is abandoned leaves no
    trace. It may be edited between turns.
    """

    def __init__(self, llm: LLM, system: str | None = None) -> None:
        self.messages: list[Mapping[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._llm = llm
        self._cache: Cache | None = None

    def send(self, message: str, **options: Unpack[Keywords]) -> Completion:
        stream = self.stream(message, **options)
        for _ in stream:
            pass
        assert stream.completion is not None
        return stream.completion

    def stream(self, message: str, **options: Unpack[Keywords]) -> Stream:
        if not isinstance(message, str):
            Checks("chat").fail("message", "be a string", type(message).__name__, TypeError)
        question = {"role": "user", "content": message}
        request = self._llm._request([*self.messages, question], resolve(options, self._llm._generation))
        return Stream(request, self._turn(question, request, self._llm._engine.run([request])))

    def _turn(
        self, question: Mapping[str, Any], request: Request, progress: Generator[None, None, None]
    ) -> Generator[None, None, None]:
        # The turn takes the cache away while it runs, so that two open streams never write to one.
        cache, self._cache = self._cache or request.cache, None
        request.cache = cache
        try:
            yield from progress
        finally:
            self._cache = cache
        self.messages += [question, {"role": "assistant", "content": Completion.of(request).text}]
