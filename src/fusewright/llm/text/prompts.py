"""The three kinds of prompt, turned into checked token ids."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.llm.text.chat_template import DATA_KWARGS, ChatTemplate
from fusewright.llm.text.escaping import SpecialTokenEscaper
from fusewright.llm.text.formats import (
    TAUGHT,
    AnswerSyntax,
    find_reasoning_format,
    find_tool_format,
    is_harmony,
)
from fusewright.llm.text.tokenizer import Tokenizer
from fusewright.llm.text.tool_prompt import Message
from fusewright.runtime.checks import INTEGERS

Prompt = str | Sequence[int] | Sequence[Message]

PROGRAM_ROLES = ("system", "developer")  # the program writes these, and may put control tokens in them

_CHUNK = 2**15  # characters that are counted at a time
_CUT_SLACK = 32  # more tokens than a cut between chunks adds


class PromptTooLongError(ValueError):
    """The prompt does not fit the context."""


class ChatPrompt(NamedTuple):
    ids: list[int]
    syntax: AnswerSyntax
    question: Callable[[], str | None]  # renders up to the last user message, if others follow it


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, (list, tuple)) and bool(prompt) and isinstance(prompt[0], Mapping)


class PromptProcessor:
    """Threads may share one. It holds no lock."""

    def __init__(self, tokenizer: Any | None, vocab_size: int, max_context: int) -> None:
        self.tokenizer, self.vocab_size, self.max_context = tokenizer, vocab_size, max_context
        self._tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
        self._escaper = None if self._tokenizer is None else SpecialTokenEscaper(self._tokenizer)
        self.added_tokens: dict[str, int] = {} if tokenizer is None else dict(tokenizer.get_added_vocab())

    def encode(self, prompt: Any, template_kwargs: Mapping[str, Any], **chat_options: Any) -> list[int]:
        if is_chat(prompt):
            return self.encode_chat(prompt, template_kwargs, **chat_options).ids
        if isinstance(prompt, str):
            self._check_text(prompt)
            prompt = self.require_tokenizer("a text prompt").encode_prompt(prompt)
        return self.check_ids(prompt)

    def encode_chat(
        self, given: Sequence[Any], kwargs: Mapping[str, Any], *, tools: list[dict[str, Any]] | None = None,
        allow_special_tokens: bool = False, trusted_roles: Collection[str] = PROGRAM_ROLES,
    ) -> ChatPrompt:  # fmt: skip
        """Special tokens in messages stay text, except in `trusted_roles` or with `allow_special_tokens`."""
        tokenizer, escaper = self.require_tokenizer("a chat prompt"), self._escaper
        template = ChatTemplate(tokenizer.inner, kwargs, tools)
        messages = list(map(template.normalize, given))
        try:
            text = template.render(messages, kwargs, tools)
        except ValueError:  # gpt-oss's refuses an earlier answer that spells a header, which is text to us
            if escaper is None or allow_special_tokens:
                raise
            text = escaper.unescape(template.render(escaper.escape(messages), kwargs, tools))
        self._check_text(text)
        template.warn_of_ignored(messages, kwargs, text)
        is_opened = bool(kwargs.get("continue_final_message")) and messages[-1]["role"] == "assistant"
        syntax = self._answer_syntax(template, text, str(messages[-1]["content"]) if is_opened else "", tools)

        encode: Callable[[str], list[int]] = tokenizer.encode
        if escaper is not None and not allow_special_tokens:
            escaped = [m if m["role"] in trusted_roles else escaper.escape(m) for m in messages]
            if is_opened:
                escaped[-1] = messages[-1]  # the program's own opening of the answer
            data = {name: kwargs[name] for name in DATA_KWARGS if name in kwargs}
            escaped_data, escaped_tools = escaper.escape((data, tools))
            if (escaped, escaped_data, escaped_tools) != (messages, data, tools):
                messages, kwargs, tools = escaped, {**kwargs, **escaped_data}, escaped_tools
                text, encode = template.render(messages, kwargs, tools), escaper.encode

        def question() -> str | None:
            count = max((i + 1 for i, m in enumerate(messages) if m["role"] == "user"), default=len(messages))
            settings = {**kwargs, "continue_final_message": False}
            return None if count == len(messages) else template.render(messages[:count], settings, tools)

        return ChatPrompt(self.check_ids(encode(text)), syntax, question)

    def message_ends(self, prompt: ChatPrompt, end_tokens: Collection[int]) -> list[int]:
        """Where a later prompt is likely to branch off: after the first message, and after the last.

        Also after the last question, since templates drop the reasoning from there on once another is asked.
        """
        ends = [position for position, token in enumerate(prompt.ids, 1) if token in end_tokens]
        wanted = [*ends[:1], *ends[-1:]]
        if ends and (question := prompt.question()) is not None:
            spellings = (self.decode([token], False) for token in {prompt.ids[end - 1] for end in ends})
            wanted += ends[: sum(map(question.count, spellings))][-1:]
        # A newline after the end token is part of every later prompt too.
        return sorted({end + self.decode(prompt.ids[end : end + 1], False).isspace() for end in wanted})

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

    def _answer_syntax(self, template: ChatTemplate, prompt: str, opening: str, tools: Any) -> AnswerSyntax:
        """`opening` is what the program has written of the answer."""
        calls = None if tools is None else find_tool_format(template.source) or TAUGHT
        reasoning, prompt = find_reasoning_format(template.source, self.added_tokens), prompt.rstrip()
        syntax = AnswerSyntax(reasoning, False, calls, is_harmony(template.source))
        if reasoning is None:
            return syntax
        if prompt.endswith(reasoning.open) or opening.rfind(reasoning.open) > opening.rfind(reasoning.close):
            return syntax._replace(starts_in_reasoning=True)
        return syntax._replace(reasoning=None) if opening or prompt.endswith(reasoning.close) else syntax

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
