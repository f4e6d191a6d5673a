"""A loaded model."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from fusewright.llm.api.async_stream import AsyncCall, AsyncStream
from fusewright.llm.api.chat import Chat
from fusewright.llm.api.config import ModelConfig
from fusewright.llm.api.frontend import MAX_BATCH, Frontend
from fusewright.llm.api.options import GenerateKwargs
from fusewright.llm.api.outputs import Completion, Stream, TextRequest
from fusewright.llm.api.scores import ScoreRecorder, Scores
from fusewright.llm.api.sync import WeightSync
from fusewright.llm.engine.core import Engine
from fusewright.llm.engine.request import MAX_TOP_LOGPROBS, Probe, Request, SamplingParams, non_finite_logits
from fusewright.llm.text.prompts import Prompt, is_chat
from fusewright.runtime.checks import Checks

MAX_ENCODED_TOKENS = 2**19  # tokenizing takes some 400 bytes for each


class LLM:
    """A model ready to generate, as `fusewright.load` returns it. Threads may share one.

    A prompt is a string, which is continued as it stands, a list of token ids, or a list of chat
    messages. Options that are not given follow the checkpoint's generation config.
    """

    def __init__(self, frontend: Frontend, config: ModelConfig, sync: WeightSync) -> None:
        self.config = config
        self.tokenizer: Any = frontend.prompts.tokenizer  # transformers', or None
        self.max_context = frontend.prompts.max_context
        self.device: torch.device | str = frontend.model.device
        self.dtype: torch.dtype = frontend.model.dtype
        self.weight_bytes = frontend.model.weights.nbytes  # on the device
        self.generation_config: Mapping[str, Any] = dict(frontend.generation_config)  # the checkpoint's
        self._frontend, self._sync = frontend, sync

    @property
    def backend(self) -> str:
        """The path that a call made now would take: `triton`, `webgpu` or `reference`."""
        return "webgpu" if self.device == "webgpu" else self._frontend.model.backend_name()

    @property
    def max_batch(self) -> int:
        """The most requests that decode together."""
        return self._frontend.engine().loop.max_batch

    def generate(self, prompt: Prompt, **options: Unpack[GenerateKwargs]) -> Completion:
        """Continue one prompt, and return the `Completion`."""
        request = self._frontend.request(prompt, self._frontend.options(options))
        self._finish([request])
        return Completion.of(request)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        per_prompt: Sequence[GenerateKwargs | None] | None = None,
        **options: Unpack[GenerateKwargs],
    ) -> list[Completion]:
        """Continue several prompts together, and return a `Completion` for each, in order.

        Up to `max_batch` run at a time; as one ends, the next takes its place. `per_prompt` has a dict of
        options for each prompt, which override the common ones.
        """
        check, frontend = Checks("generate_batch"), self._frontend
        prompts = _as_list(check, "prompts", prompts, "a list of prompts")
        overrides = (
            [None] * len(prompts)
            if per_prompt is None
            else _as_list(check, "per_prompt", per_prompt, "a list of dicts")
        )
        if len(overrides) != len(prompts):
            check.fail("per_prompt", f"have an entry for each of the {len(prompts)} prompts", len(overrides))
        common, requests = frontend.options(options), list[TextRequest]()
        for index, (prompt, own) in enumerate(zip(prompts, overrides, strict=True)):
            with _naming_prompt(index, len(prompts)):
                if not isinstance(own, Mapping | None):
                    check.fail("per_prompt", "hold dicts", type(own).__name__, TypeError)
                own = {name: value for name, value in (own or {}).items() if value is not None}
                chosen = frontend.options({**options, **own}) if own else common
                requests.append(frontend.request(prompt, chosen, 0 if "seed" in own else index))
        self._finish(requests)
        return [Completion.of(request) for request in requests]

    def stream(self, prompt: Prompt, **options: Unpack[GenerateKwargs]) -> Stream:
        """Continue one prompt, and return a `Stream` that yields the text as it comes.

        Bad input is refused here, not on the first read.
        """
        request = self._frontend.request(prompt, self._frontend.options(options))
        return Stream(request, self._run([request], self._frontend.engine(), streaming=True))

    def astream(self, prompt: Prompt, **options: Unpack[GenerateKwargs]) -> AsyncStream:
        """Continue one prompt, and return a stream for `async for` that yields the new text and tokens.

        This call tokenizes and checks, and may be made in any thread.
        """
        request = self._frontend.request(prompt, self._frontend.options(options))
        self._stamp([request])
        return AsyncStream(request, self._frontend.engine())

    def chat(self, system: str | None = None) -> Chat:
        """Start a conversation that keeps its KV cache between turns."""
        return Chat(self, system)

    def score(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        """For each prompt, the log-probability of each of its tokens after the first."""
        prompts, probes = _as_list(Checks("score"), "prompts", prompts, "a list of prompts"), []
        for index, prompt in enumerate(prompts):
            with _naming_prompt(index, len(prompts)):
                tokens = self._frontend.prompts.encode(prompt, {})
                out = torch.empty(len(tokens) - 1, dtype=torch.float64, device="cpu")
                probes.append((self._probe(tokens, Probe("logprobs", out, len(out))), out))
        self._finish([request for request, _ in probes])
        for index, (_, out) in enumerate(probes):
            with _naming_prompt(index, len(prompts)):
                if out.isnan().any():
                    raise non_finite_logits(int(out.isnan().nonzero()[0]))
        return [out.tolist() for _, out in probes]

    async def ascore(self, token_ids: Sequence[int], *, top_logprobs: int = 0) -> Scores:
        """Await the log-probabilities of one prompt's tokens, and of the likeliest at each position.

        It can be cancelled.
        """
        Checks("ascore").integer("top_logprobs", top_logprobs, 0, MAX_TOP_LOGPROBS)
        tokens = self._frontend.prompts.check_ids(token_ids)
        out = ScoreRecorder(tokens[1:], min(top_logprobs, self.config.vocabulary))
        request = self._probe(tokens, Probe("logits", out, len(out)))
        with contextlib.closing(AsyncCall(self._frontend.engine(), request, streaming=False)) as call:
            await call.wait()
        return out.scores()

    def encode(self, prompt: Prompt, **options: Unpack[GenerateKwargs]) -> list[int]:
        """Return the token ids that the model would be given for a prompt, even one that is too long."""
        limit = max(self.max_context, MAX_ENCODED_TOKENS)
        return self._frontend.encode(prompt, self._frontend.options(options), limit)

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to a text, which may be part of a character.

        A special token gives its spelling.
        """
        return self._frontend.prompts.token_bytes(token)

    def logits(self, token_ids: Sequence[int], *, prefill: int = 1) -> Tensor:
        """Return float32 logits `[len(token_ids), vocab_size]` on the CPU; row i predicts token i + 1.

        The first `prefill` tokens go through prefill, and the rest through the decode step, one at a time.
        """
        if isinstance(token_ids, (str, bytes)) or is_chat(token_ids):
            raise TypeError("logits takes token ids, not text or messages; pass llm.tokenizer.encode(text)")
        if not isinstance(token_ids, (list, tuple, range)) and getattr(token_ids, "ndim", None) != 1:
            got = list(token_ids.shape) if hasattr(token_ids, "shape") else type(token_ids).__name__
            Checks("logits").fail("token_ids", "be a list or a 1-D tensor of token ids", got, TypeError)
        tokens = self._frontend.prompts.check_ids(token_ids)
        Checks("logits").integer("prefill", prefill, 0)
        out = torch.empty(len(tokens), self.config.vocabulary, dtype=torch.float32, device="cpu")
        self._finish([self._probe(tokens, Probe("logits", out, min(prefill, len(tokens))))])
        return out

    def warmup(self, max_batch: int = 1) -> None:
        """Compile kernels and capture graphs now, so that no later call of up to `max_batch` prompts does."""
        Checks("warmup").integer("max_batch", max_batch, 1, MAX_BATCH)
        engine = self._frontend.engine()
        engine.execute(engine.loop.runner.begin_call())
        engine.execute(lambda: engine.loop.warmup(max_batch))

    def sync_weights(self, model: Any = None) -> None:
        """Take the present weights of a transformers or PEFT model, and drop all cached KV.

        `model` defaults to the last one that `load` or this method was given. It is left unchanged.
        """
        self._sync.run(model)
        self.weight_bytes = self._frontend.model.weights.nbytes

    def __repr__(self) -> str:
        return f"LLM({self.config.layers} layers of width {self.config.width}, {self.dtype}, {self.device})"

    def _probe(self, tokens: list[int], probe: Probe) -> Request:
        self._frontend.require_cache(self._frontend.engine(), len(probe.out))
        return Request(tokens, 0, SamplingParams(), probe=probe)

    def _stamp(self, requests: Sequence[Request]) -> None:
        if self._frontend.config.prefix_caching:
            version = self._frontend.model.weights_version()
            for request in requests:
                request.weights_version = version

    def _run(
        self, requests: Sequence[Request], engine: Engine, *, streaming: bool = False
    ) -> Generator[None, None, None]:
        self._stamp(requests)
        yield from engine.run(requests, streaming=streaming)

    def _finish(self, requests: Sequence[Request]) -> None:
        try:
            for _ in self._run(requests, self._frontend.engine()):
                pass
        except FloatingPointError as error:
            with _naming_prompt(next(i for i, r in enumerate(requests) if r.error is error), len(requests)):
                raise


def _as_list(check: Checks, name: str, value: Any, expected: str) -> list[Any]:
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__iter__"):
        check.fail(name, f"be {expected}", type(value).__name__, TypeError)
    return list(value)


@contextlib.contextmanager
def _naming_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, FloatingPointError) as error:
        if count > 1:
            error.args = (f"prompt {index}: {error}",)
        raise
