"""The three kinds of prompt, turned into checked token ids."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from fusewright.runtime.checks import INTEGERS

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class PromptProcessor:
    """Threads may share one. All use of the tokenizer goes through its lock, as that is not thread-safe."""

    def __init__(self, tokenizer: Any | None, vocab_size: int, max_context: int) -> None:
        self.tokenizer, self.vocab_size, self.max_context = tokenizer, vocab_size, max_context
        self._lock = threading.RLock()

    def encode(self, prompt: Any, template_kwargs: Mapping[str, Any]) -> list[int]:
        is_chat = isinstance(prompt, (list, tuple)) and prompt and isinstance(prompt[0], Mapping)
        if is_chat or isinstance(prompt, str):
            with self._lock:
                text = self._render(prompt, template_kwargs) if is_chat else prompt
                prompt = self._tokenize(text, add_special_tokens=not is_chat)
        return self.check_ids(prompt)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        with self._lock:  # cleaning up spaces would rewrite text that has already been streamed
            return self.require_tokenizer("text").decode(
                ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )

    def check_ids(self, ids: Any) -> list[int]:
        if getattr(ids, "ndim", None) == 1:
            self._check_length(len(ids))
            ids = ids.tolist()
        if not isinstance(ids, (list, tuple, range)):
            kind = f"one of shape {list(ids.shape)}" if hasattr(ids, "shape") else type(ids).__name__
            raise TypeError(
                f"a prompt must be a string, a list of token ids or a list of messages, got {kind}"
            )
        self._check_length(len(ids))
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, INTEGERS):
                raise TypeError(f"token ids must be integers, got {token!r:.60}")
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocab_size}")
        return [int(token) for token in ids]

    def require_tokenizer(self, what: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and this model has none; pass tokenizer= to load")
        return self.tokenizer

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise ValueError("the prompt is empty")
        if length > self.max_context:
            raise ValueError(f"the prompt has {length} tokens, more than the context of {self.max_context}")

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if not text:
            return []  # not even the start token that the tokenizer would add
        tokenizer = self.require_tokenizer("a text prompt")
        if len(text) > 16 * self.max_context and len(text) > self._longest_token * self.max_context:
            raise ValueError(
                f"the prompt has {len(text)} characters, too many for the context of {self.max_context}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.require_tokenizer("a text prompt").get_vocab()))

    def _render(self, messages: Sequence[Any], template_kwargs: Mapping[str, Any]) -> str:
        tokenizer = self.require_tokenizer("a chat prompt")
        for message in messages:
            if (
                not isinstance(message, Mapping)
                or "role" not in message
                or not message.keys() & {"content", "tool_calls"}
            ):
                raise ValueError(
                    f"a chat message must be a dict with a role and content, got {message!r:.80}"
                )
        if not tokenizer.chat_template and "chat_template" not in template_kwargs:
            raise ValueError(
                "this model has no chat template; give it plain text (--raw on the command line)"
            )
        settings = {
            "add_generation_prompt": not template_kwargs.get("continue_final_message"),
            **template_kwargs,
        }
        try:
            return tokenizer.apply_chat_template(list(messages), **{**settings, "tokenize": False})
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error
