"""What `LLM` and `Chat` share: turning a prompt into a request, and choosing the engine that runs it."""

from collections.abc import Mapping
from typing import Any

from fusewright.llm.api.options import Options
from fusewright.llm.backends.device import DeviceModel
from fusewright.llm.engine.core import Engine
from fusewright.llm.engine.request import Request
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.prompts import Prompt, PromptProcessor


class Frontend:
    def __init__(
        self,
        model: DeviceModel,
        tokenizer: Any | None,
        generation_config: Mapping[str, Any],
        max_context: int,
    ) -> None:
        self.model, self.generation_config = model, generation_config
        self.prompts = PromptProcessor(tokenizer, model.weights.spec.vocab_size, max_context)
        self._engines: dict[str, Engine] = {}

    def engine(self) -> Engine:
        """The one for the code path that the calling thread has chosen."""
        name = self.model.backend_name()
        return self._engines.get(name) or self._engines.setdefault(name, Engine(self.model.new_backend(name)))

    def request(self, prompt: Prompt, options: Options, index: int = 0) -> Request:
        prompts = self.prompts
        if options.stop:
            prompts.require_tokenizer("stop")
        tokens = prompts.encode(prompt, options.chat_template_kwargs)
        detokenizer = None
        if prompts.tokenizer is not None:
            preceding = tokens if isinstance(prompt, str) else ()
            detokenizer = IncrementalDetokenizer(prompts.decode, options.stop, preceding)
        return Request(tokens, self._max_new_tokens(len(tokens), options), options.params(index), detokenizer)

    def _max_new_tokens(self, prompt_length: int, options: Options) -> int:
        room = self.prompts.max_context - prompt_length
        if options.max_new_tokens is not None:
            return min(room, options.max_new_tokens)
        if options.max_length is None:
            return room
        if prompt_length >= options.max_length:
            raise ValueError(
                f"the prompt's {prompt_length} tokens fill the checkpoint's max_length of"
                f" {options.max_length}; set max_new_tokens"
            )
        return min(room, options.max_length - prompt_length)
