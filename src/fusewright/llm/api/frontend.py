"""What `LLM` and `Chat` share: turning a prompt into a request, and choosing the engine that runs it."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fusewright.llm.api.options import Options, resolve
from fusewright.llm.api.outputs import TextRequest
from fusewright.llm.backends.device import DeviceModel
from fusewright.llm.engine.core import Engine, forked_error
from fusewright.llm.engine.loop import EngineLoop
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.prompts import PROGRAM_ROLES, Prompt, PromptProcessor, is_chat
from fusewright.runtime.checks import Checks

MAX_BATCH = 256


class CacheTooSmallError(MemoryError, ValueError):
    """A request could never fit `cache_gib`."""


@dataclass(frozen=True)
class EngineConfig:
    continuous_batching: bool
    prefix_caching: bool
    max_batch: int
    cache_gib: float | None

    def __post_init__(self) -> None:
        check = Checks("load")
        for name in ("continuous_batching", "prefix_caching"):
            if not isinstance(getattr(self, name), bool):
                check.fail(name, "be True or False", repr(getattr(self, name)), TypeError)
        check.integer("max_batch", self.max_batch, 1, MAX_BATCH)
        if self.cache_gib is not None:
            check.number("cache_gib", self.cache_gib, 1e-9)


class Frontend:
    def __init__(
        self, model: DeviceModel, tokenizer: Any | None, generation_config: Mapping[str, Any],
        max_context: int, config: EngineConfig, end_of_turn: int | None = None,
    ) -> None:  # fmt: skip
        self.model, self.generation_config, self.config = model, generation_config, config
        self.prompts = PromptProcessor(tokenizer, model.weights.spec.vocab_size, max_context)
        self._end_of_turn = end_of_turn  # a further end token, for answers to chat prompts
        self._engines: dict[str, Engine] = {}

    def engine(self) -> Engine:
        """The one for the code path that the calling thread has chosen."""
        name, config = self.model.backend_name(), self.config
        if (engine := self._engines.get(name)) is not None and engine.is_forked:
            if engine.loop.runnable:  # its state may be half changed, and its locks held
                raise forked_error()
            del self._engines[name]
            engine = None
        if engine is None:
            cache_bytes = None if config.cache_gib is None else int(config.cache_gib * 2**30)
            runner = self.model.new_runner(name, self.prompts.max_context, cache_bytes)
            loop = EngineLoop(runner, config.max_batch, config.continuous_batching, config.prefix_caching)
            engine = self._engines.setdefault(name, Engine(loop))
        return engine

    def options(self, kwargs: Mapping[str, Any]) -> Options:
        return resolve(kwargs, self.generation_config, self.prompts.vocab_size)

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        return self.prompts.encode(
            prompt,
            options.chat_template_kwargs,
            allow_special_tokens=options.allow_special_tokens,
            # Special tokens that are kept in answers go back to the model as it wrote them.
            trusted_roles=PROGRAM_ROLES if options.skip_special_tokens else (*PROGRAM_ROLES, "assistant"),
        )

    def warm_text(self) -> None:
        """Build the tables that the first request with a grammar would."""
        if self.prompts.tokenizer is not None:
            self.prompts.token_bytes(0)

    def request(self, prompt: Prompt, options: Options, index: int = 0) -> TextRequest:
        prompts, engine = self.prompts, self.engine()
        if options.stop:
            prompts.require_tokenizer("stop")
        tokens = self.encode(prompt, options)
        detokenizer = stop_checker = None
        if prompts.tokenizer is not None:
            tokenizer = prompts.require_tokenizer("text")
            continued = not is_chat(prompt) or options.chat_template_kwargs.get("continue_final_message")
            context = tokens if continued else ()  # a new message opens without a space
            new = partial(
                IncrementalDetokenizer, tokenizer, options.stop, context, options.skip_special_tokens
            )
            detokenizer, stop_checker = new(), _stop_checker(new()) if options.stop else None
        max_new_tokens = self._max_new_tokens(len(tokens), options)
        if max_new_tokens:  # one that the caller has not set ends where the cache does
            needed = len(tokens) + (0 if options.max_new_tokens is None else max_new_tokens - 1)
            max_new_tokens = min(max_new_tokens, self.require_cache(engine, needed) + 1 - len(tokens))
        params = options.params(index)
        if self._end_of_turn is not None and is_chat(prompt) and not options.ignore_eos:
            params = replace(params, stop_token_ids=params.stop_token_ids | {self._end_of_turn})
        return TextRequest(tokens, max_new_tokens, params, stop_checker, detokenizer, is_chat(prompt))

    def require_cache(self, engine: Engine, positions: int) -> int:
        """Raise unless one sequence of that length fits `cache_gib`. Returns the longest that does."""
        pool, longest = engine.loop.pool, self.prompts.max_context
        if pool.allocator.max_pages is not None:
            longest = bisect.bisect_right(
                range(1, longest + 1), pool.allocator.max_pages, key=pool.peak_pages
            )
        if positions > longest:
            raise CacheTooSmallError(
                f"the request needs a KV cache of {positions:,} tokens, and cache_gib={self.config.cache_gib}"
                f" holds {longest:,}; raise cache_gib, shorten the prompt or lower max_new_tokens"
            )
        return longest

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


def _stop_checker(detokenizer: IncrementalDetokenizer) -> Callable[[int], bool]:
    """For the engine's thread, which detokenizes only to look for stop strings."""

    def is_stopped(token: int) -> bool:
        detokenizer.extend([token], last=False)
        return detokenizer.stopped

    return is_stopped
