"""A loaded model."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import torch
from torch import Tensor

from fusewright.llm.api.chat import Chat
from fusewright.llm.api.config import ModelConfig
from fusewright.llm.api.frontend import Frontend
from fusewright.llm.api.options import GenerateKwargs, resolve
from fusewright.llm.api.outputs import Completion, Stream
from fusewright.llm.engine.request import Request, SamplingParams
from fusewright.llm.engine.runner import Batch, WorkItem
from fusewright.llm.text.prompts import Prompt
from fusewright.runtime.checks import Checks


class LLM:
    """A model ready to generate, as `fusewright.load` returns it. Threads may share one.

    A prompt is a string, which is continued as it stands, a list of token ids, or a list of chat
    messages. Options that are not given follow the checkpoint's generation config.
    """

    def __init__(self, frontend: Frontend, config: ModelConfig) -> None:
        self.config, self.tokenizer = config, frontend.prompts.tokenizer
        self.max_context = frontend.prompts.max_context
        self.device: torch.device | str = frontend.model.device
        self.dtype: torch.dtype = frontend.model.dtype
        self.weight_bytes = frontend.model.weights.nbytes  # on the device
        self._frontend = frontend

    @property
    def backend(self) -> str:
        """The path that a call made now would take: `triton`, `webgpu` or `reference`."""
        return "webgpu" if self.device == "webgpu" else self._frontend.model.backend_name()

    def generate(self, prompt: Prompt, **options: Unpack[GenerateKwargs]) -> Completion:
        """Continue one prompt."""
        return self._complete([prompt], options)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], **options: Unpack[GenerateKwargs]
    ) -> list[Completion]:
        """Continue several prompts, 16 at a time; as one ends, the next takes its place."""
        if isinstance(prompts, (str, bytes, Mapping)) or not hasattr(prompts, "__iter__"):
            Checks("generate_batch").fail(
                "prompts", "be a list of prompts", type(prompts).__name__, TypeError
            )
        return self._complete(list(prompts), options)

    def stream(self, prompt: Prompt, **options: Unpack[GenerateKwargs]) -> Stream:
        """Continue one prompt, yielding text as it comes. Bad input is refused here, not on first read."""
        frontend = self._frontend
        request = frontend.request(prompt, resolve(options, frontend.generation_config))
        return Stream(request, frontend.engine().run([request]))

    def chat(self, system: str | None = None) -> Chat:
        """Start a conversation that keeps its KV cache between turns."""
        return Chat(self, system)

    def logits(self, token_ids: Sequence[int], *, prefill: int = 1) -> Tensor:
        """Score a text: float32 `[len(token_ids), vocab_size]` on the CPU, row i predicting token i + 1.

        The first `prefill` tokens go through prefill, and the rest through the decode step, one at a time.
        """
        tokens = self._frontend.prompts.check_ids(token_ids)
        Checks("logits").integer("prefill", prefill, 0)
        prefill, engine = min(prefill, len(tokens)), self._frontend.engine()
        result = torch.empty(len(tokens), self.config.vocabulary, dtype=torch.float32, device="cpu")
        with engine.runner(1) as runner, engine.on_device():
            request, done = Request(tokens, 0, SamplingParams()), 0
            while done < prefill:
                item = WorkItem(request, done, min(prefill - done, runner.max_prefill_tokens))
                for rows in runner.prefill_logits(item):
                    result[done : done + len(rows)] = rows
                    done += len(rows)
            for position in range(prefill, len(tokens)):
                runner.reset()  # or it would continue from the token that it sampled
                runner.submit(Batch(decode=[WorkItem(request, position, 1)]))()
                result[position] = runner.decode_logits()
        return result

    def __repr__(self) -> str:
        return f"LLM({self.config.layers} layers of width {self.config.width}, {self.dtype}, {self.device})"

    def _complete(self, prompts: list[Prompt], kwargs: GenerateKwargs) -> list[Completion]:
        frontend, requests = self._frontend, []
        options = resolve(kwargs, frontend.generation_config)
        for index, prompt in enumerate(prompts):
            try:
                requests.append(frontend.request(prompt, options, index))
            except (TypeError, ValueError) as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
        for _ in frontend.engine().run(requests):
            pass
        return [Completion.of(request) for request in requests]
