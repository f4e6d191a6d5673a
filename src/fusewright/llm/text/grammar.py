"""Constrained decoding by llguidance: compiling a grammar, and its token masks."""

import functools
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import llguidance
import llguidance.hf
from llguidance import LLMatcher

from fusewright.llm.text.answer_grammar import AnswerRules, answer_grammar
from fusewright.llm.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 32
# llguidance recurses along a chain of rules. A few thousand overflow the usual 8 MiB, and end the process.
_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # or an error would quote the model's output


class GrammarCompiler:
    """Threads may share one. While a grammar compiles, no lock is held, nor the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token: int) -> None:
        inner = tokenizer.inner
        try:
            vocabulary = llguidance.hf.from_tokenizer(inner, max(vocab_size, len(inner)), end_token)
        except ValueError as error:
            raise ValueError(f"llguidance cannot read this model's tokenizer: {error}") from None
        special = {text: i for text, i in inner.get_added_vocab().items() if vocabulary.is_special_token(i)}
        self.end_token = end_token
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(
            functools.partial(_compile, vocabulary, special)
        )

    def matcher(self, rules: AnswerRules, stop_token_ids: Collection[int]) -> "TokenMatcher":
        return TokenMatcher(self._compile(rules).deep_copy(), self.end_token, stop_token_ids)


class TokenMatcher:
    """One request's place in its grammar. Any stop token may stand for llguidance's one end token."""

    def __init__(self, matcher: LLMatcher, end_token: int, stop_token_ids: Collection[int]) -> None:
        self._matcher, self._end_token, self._stop_token_ids = matcher, end_token, stop_token_ids

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def fork(self) -> "TokenMatcher":
        return TokenMatcher(self._matcher.deep_copy(), self._end_token, self._stop_token_ids)

    def mask(self) -> bytes | bytearray:
        mask = self._matcher.compute_bitmask()
        self._check()
        if not mask[self._end_token // 8] >> self._end_token % 8 & 1:
            return mask
        widened = bytearray(mask)
        for token in self._stop_token_ids:
            if token < 8 * len(mask):  # a checkpoint may name one that it does not have
                widened[token // 8] |= 1 << token % 8
        return widened

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the grammar failed while generating: {_cause(self._matcher.get_error())}")


def _compile(vocabulary: llguidance.LLTokenizer, special: dict[str, int], rules: AnswerRules) -> LLMatcher:
    def build(grammar: str) -> LLMatcher:
        return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)

    def validate(part: str) -> str:
        return _cause(build(part).get_error())

    matcher = _on_a_deep_stack(lambda: build(answer_grammar(rules, special, validate)))
    matcher.compute_bitmask()  # which some grammars fail only now
    if matcher.is_error():
        name = "tools" if rules.constraint is None else rules.constraint.kind
        raise ValueError(f"{name} can't be enforced: {_cause(matcher.get_error())}")
    return matcher


def _on_a_deep_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    with ThreadPoolExecutor(1, "fusewright-grammar") as pool:
        with _stack_size_lock:  # the size is a setting of the whole process
            usual = threading.stack_size(_STACK_BYTES)
            try:
                built = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()


def _cause(error: str) -> str:
    """Without the lines of the grammar that llguidance quotes, which the caller may never have seen."""
    error = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0]
    error = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", error)
    return " ".join(error.replace("NoExtensionBias", "no token can continue it").split())[:300]
