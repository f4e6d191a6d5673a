"""The three kinds of prompt, turned into checked token ids."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fusewright.llm.text.chat_template import DATA_KWARGS, ChatTemplate, Message
from fusewright.llm.text.escaping import SpecialTokenEscaper
from fusewright.llm.text.tokenizer import Tokenizer
from fusewright.runtime.checks import INTEGERS

Prompt = str | Sequence[int] | Sequence[Message]

PROGRAM_ROLES = ("system", "developer")  # the program writes these, and may put control tokens in them

_CHUNK = 2**15  # characters that are counted at a time
_CUT_SLACK = 32  # more tokens than a cut between chunks adds


class PromptTooLongError(ValueError):
    """The prompt does not fit the context."""


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, (list, tuple)) and bool(prompt) and isinstance(prompt[0], Mapping)


class PromptProcessor:
    """Threads may share one. It holds no lock."""

    def __init__(self, tokenizer: Any | None, vocab_size: int, max_context: int) -> None:
        self.tokenizer, self.vocab_size, self.max_context = tokenizer, vocab_size, max_context
        self._tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
        self._escaper = None if self._tokenizer is None else SpecialTokenEscaper(self._tokenizer)

    def encode(
        self,
        prompt: Any,
        template_kwargs: Mapping[str, Any],
        *,
        allow_special_tokens: bool = False,
        trusted_roles: Collection[str] = PROGRAM_ROLES,
    ) -> list[int]:
        """Special tokens in messages stay text, except in `trusted_roles` or with `allow_special_tokens`."""
        if is_chat(prompt):
            prompt = self._encode_chat(prompt, template_kwargs, allow_special_tokens, trusted_roles)
        elif isinstance(prompt, str):
            self._check_text(prompt)
            prompt = self.require_tokenizer("a text prompt").encode_prompt(prompt)
        return self.check_ids(prompt)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.require_tokenizer("text").decode(ids, skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """Empty for an id that only pads the model's vocabulary."""
        table = self.require_tokenizer("a token's text").token_bytes
        return table[token] if 0 <= token < len(table) else b""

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
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocab_size:
            return list(ids)  # five times as fast as the loop, which names what is wrong
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, INTEGERS):
                raise TypeError(f"token ids must be integers, got {token!r:.60}")
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocab_size}")
        return [int(token) for token in ids]

    def require_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and this model has none; pass tokenizer= to load")
        return self._tokenizer

    def _encode_chat(
        self, given: Sequence[Any], kwargs: Mapping[str, Any], allow_special: bool, trusted: Collection[str]
    ) -> list[int]:
        tokenizer, escaper = self.require_tokenizer("a chat prompt"), self._escaper
        template = ChatTemplate(tokenizer.inner, kwargs)
        messages = list(map(template.normalize, given))
        text = template.render(messages, kwargs)
        self._check_text(text)
        template.warn_of_ignored(messages, kwargs, text)
        if escaper is None or allow_special:
            return tokenizer.encode(text)

        escaped = [m if m["role"] in trusted else escaper.escape(m) for m in messages]
        if kwargs.get("continue_final_message") and messages[-1]["role"] == "assistant":
            escaped[-1] = messages[-1]  # the program's own opening of the answer
        data = {name: kwargs[name] for name in DATA_KWARGS if name in kwargs}
        escaped_data = escaper.escape(data)
        if (escaped, escaped_data) == (messages, data):
            return tokenizer.encode(text)
        return escaper.encode(template.render(escaped, {**kwargs, **escaped_data}))

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise ValueError("the prompt is empty")
        if length > self.max_context:
            raise PromptTooLongError(
                f"the prompt has {length} tokens, more than the context of {self.max_context}"
            )

    def _check_text(self, text: str) -> None:
        """Tokenizing takes over 100 bytes a character, so a text that may not fit is counted in chunks."""
        if not text:
            raise ValueError("the prompt is empty")
        tokenizer, count = self.require_tokenizer("a text prompt"), 0
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        if size <= max(_CHUNK, self.max_context):
            return
        for cuts, start in enumerate(range(0, len(text), _CHUNK), 1):
            count += len(tokenizer.encode(chunk := text[start : start + _CHUNK]))
            if count - cuts * _CUT_SLACK > self.max_context:
                raise PromptTooLongError(
                    f"the prompt has {len(text)} characters, too many for the context of {self.max_context}"
                    f" tokens: the first {start + len(chunk)} already make {count} tokens"
                )
