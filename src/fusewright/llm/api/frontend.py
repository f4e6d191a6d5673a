"""What `LLM` and `Chat` share: turning a prompt into a request, and choosing the engine that runs it."""

import bisect
import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from fusewright.llm.api.options import Options, resolve
from fusewright.llm.api.outputs import TextRequest
from fusewright.llm.api.speculation import NO_SPECULATION, Speculation
from fusewright.llm.backends.device import DeviceModel
from fusewright.llm.engine.core import Engine, forked_error
from fusewright.llm.engine.loop import EngineLoop
from fusewright.llm.engine.request import SamplingParams
from fusewright.llm.text.answer_grammar import AnswerRules
from fusewright.llm.text.answer_parser import AnswerParser
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.formats import HARMONY_END_TOKENS, AnswerSyntax
from fusewright.llm.text.grammar import GrammarCompiler
from fusewright.llm.text.harmony_reader import HarmonyReader
from fusewright.llm.text.message_reader import MessageReader, TextReader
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
    speculation: Speculation = NO_SPECULATION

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
        self._lock = threading.RLock()  # no engine is made while the weights change

    def engine(self) -> Engine:
        """The one for the code path that the calling thread has chosen."""
        name = self.model.backend_name()
        if (engine := self._engines.get(name)) is not None and engine.is_forked:
            if engine.loop.runnable:  # its state may be half changed, and its locks held
                raise forked_error()
            del self._engines[name]
            engine = None
        return engine or self._new_engine(name)

    def _new_engine(self, name: str) -> Engine:
        config = self.config
        with self._lock:
            if name not in self._engines:
                cache_bytes = None if config.cache_gib is None else int(config.cache_gib * 2**30)
                runner = self.model.new_runner(name, self.prompts.max_context, cache_bytes)
                speculator = config.speculation.speculator(self.model, runner)
                loop = EngineLoop(
                    runner, config.max_batch, config.continuous_batching, config.prefix_caching, speculator
                )
                self._engines[name] = Engine(loop)
            return self._engines[name]

    @contextlib.contextmanager
    def all_engines(self) -> Iterator[list[Engine]]:
        """There is at least one, and no other is made meanwhile."""
        with self._lock:
            self.engine()
            yield [engine for engine in self._engines.values() if not engine.is_forked]

    def replace_model(self, model: DeviceModel) -> None:
        """Calls that are under way keep their engine, and so the old model, until they end."""
        with self._lock:
            self.model, self._engines = model, {}

    def options(self, kwargs: Mapping[str, Any]) -> Options:
        return resolve(kwargs, self.generation_config, self.prompts.vocab_size)

    def encode(self, prompt: Prompt, options: Options, limit: int | None = None) -> list[int]:
        """`limit` is the most tokens, in place of the context."""
        prompts = copy.copy(self.prompts)
        prompts.max_context = limit or prompts.max_context
        return prompts.encode(prompt, options.chat_template_kwargs, **_chat_options(prompt, options))

    def request(self, prompt: Prompt, options: Options, index: int = 0) -> TextRequest:
        prompts, engine, chat = self.prompts, self.engine(), None
        if options.stop:
            prompts.require_tokenizer("stop")
        if is_chat(prompt):
            chat = prompts.encode_chat(prompt, options.chat_template_kwargs, **_chat_options(prompt, options))
        tokens, syntax = (self.encode(prompt, options), None) if chat is None else (chat.ids, chat.syntax)
        max_new_tokens = self._max_new_tokens(len(tokens), options)
        if max_new_tokens:  # one that the caller has not set ends where the cache does
            needed = len(tokens) + (0 if options.max_new_tokens is None else max_new_tokens - 1)
            max_new_tokens = min(max_new_tokens, self.require_cache(engine, needed) + 1 - len(tokens))
        params, tools = options.params(index), options.tools
        needs_grammar = options.constraint is not None or (tools is not None and tools.is_enforced)
        if syntax is not None:
            params = self._chat_params(params, options, syntax)
            if tools is not None and tools.choice == "none":
                syntax, tools = syntax._replace(calls=None), None
                needs_grammar |= syntax.is_harmony  # whose calls open with no token that could be banned
        grammar = None
        if needs_grammar:
            params = replace(params, stop_token_ids=params.stop_token_ids | {self._grammars.end_token})
            rules = AnswerRules(syntax or AnswerSyntax(), options.constraint, tools)
            grammar = self._grammars.matcher(rules, params.stop_token_ids)
        request = TextRequest(
            tokens, max_new_tokens, params, *self._readers(tokens, options, syntax, params.seed)
        )
        request.grammar = grammar
        if chat is not None and engine.loop.pool.allocator.state_pages:
            request.message_ends = prompts.message_ends(chat, self._end_tokens)
        return request

    @cached_property
    def _end_tokens(self) -> list[int]:
        """The tokenizer's, and then the checkpoint's."""
        own = self.prompts.require_tokenizer("structured output").inner.eos_token_id
        stored = self.options({"seed": 0}).sampling.stop_token_ids
        return [token for token in (own, *sorted(stored)) if token is not None]

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        if not self._end_tokens:
            raise ValueError("structured output needs an end token, and this model has none")
        tokenizer = self.prompts.require_tokenizer("structured output")
        return GrammarCompiler(tokenizer, self.prompts.vocab_size, self._end_tokens[0])

    def _chat_params(self, params: SamplingParams, options: Options, syntax: AnswerSyntax) -> SamplingParams:
        added, ends = self.prompts.added_tokens, [self._end_of_turn]
        if syntax.is_harmony:  # some copies of the checkpoint name only one
            ends += map(added.get, HARMONY_END_TOKENS)
        if syntax.calls is not None and options.tools is not None:
            ends.append(added.get(syntax.calls.end_token))
            if options.tools.choice == "none" and syntax.calls.open in added:
                params = replace(
                    params, logit_bias={**params.logit_bias, added[syntax.calls.open]: -math.inf}
                )
        if options.ignore_eos:
            return params
        return replace(params, stop_token_ids=params.stop_token_ids.union(t for t in ends if t is not None))

    def _readers(
        self, tokens: list[int], options: Options, syntax: AnswerSyntax | None, seed: int
    ) -> tuple[Callable[[int], bool] | None, TextReader | None]:
        """Of the new tokens: for stop strings, and for the text and the message."""
        if self.prompts.tokenizer is None:
            return None, None
        tokenizer, skips = self.prompts.require_tokenizer("text"), options.skip_special_tokens
        # A new message opens without a space, unless a grammar has asked for one.
        is_continued = syntax is None or options.chat_template_kwargs.get("continue_final_message")
        context = tokens if is_continued or options.constraint else ()
        new = partial(IncrementalDetokenizer, tokenizer, options.stop, context, skips)
        checker = TextReader(new()).is_stopped_by if options.stop else None
        if syntax is None:
            return checker, TextReader(new())
        added = self.prompts.added_tokens
        markers = {added[marker]: marker for marker in syntax.markers if marker in added}
        # With the prompt in their seed, the ids of calls differ from turn to turn.
        schemas, seed = (options.tools.schemas, hash((seed, *tokens))) if options.tools else ({}, 0)
        if syntax.is_harmony:
            harmony = partial(HarmonyReader, tokenizer, markers, syntax, options.stop, skips, schemas, seed)
            return harmony().is_stopped_by if options.stop else None, harmony()
        skipped = tokenizer.special_tokens.keys() & markers.keys() if skips else ()
        parser = AnswerParser(syntax, schemas, seed)
        return checker, MessageReader(new(), new(skipped) if skipped else None, parser, tokenizer)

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


def _chat_options(prompt: Prompt, options: Options) -> dict[str, Any]:
    if options.tools is not None and not is_chat(prompt):
        raise ValueError("tools need a prompt that is a list of messages")
    return {
        "tools": None if options.tools is None else options.tools.definitions,
        "allow_special_tokens": options.allow_special_tokens,
        # Special tokens that are kept in answers go back to the model as it wrote them.
        "trusted_roles": PROGRAM_ROLES if options.skip_special_tokens else (*PROGRAM_ROLES, "assistant"),
    }
