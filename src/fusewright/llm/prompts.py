"""Tokenizers, and the three kinds of prompt turned into checked token ids."""

import codecs
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from fusewright.llm.files import Files
from fusewright.runtime.checks import INTEGERS

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def load_tokenizer(files: Files, config: Any) -> Any | None:
    # Given no vocabulary, transformers would quietly build an empty tokenizer.
    if not any(files.find(name) for name in _VOCABULARIES):
        return None
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = files.name if files.folder is None else _without_marks(files.folder, Path(scratch))
            loaded = transformers.AutoTokenizer.from_pretrained(
                source, config=config, trust_remote_code=False
            )
        if not isinstance(limit := loaded.model_max_length, (int, float)):  # or the first prompt would fail
            raise TypeError(f"model_max_length must be a number, got {limit!r}")
        return loaded
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"the tokenizer of {files.name} could not be loaded: {error}") from error


def _without_marks(folder: Path, scratch: Path) -> Path:
    """`folder`, or a copy of its text files if an editor gave some a byte-order mark."""
    texts = {
        path: path.read_bytes() for kind in ("json", "jinja", "txt") for path in folder.glob(f"*.{kind}")
    }
    if not any(content.startswith(_MARKS) for content in texts.values()):
        return folder
    for path, content in texts.items():
        if content.startswith(_MARKS):
            encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-16"
            content = content.decode(encoding).encode()
        (scratch / path.name).write_bytes(content)
    for path in folder.glob("*.model"):
        shutil.copy(path, scratch)
    return scratch


class Encoder:
    def __init__(self, tokenizer: Any | None, vocabulary: int, context: int) -> None:
        self.tokenizer, self.vocabulary, self.context = tokenizer, vocabulary, context

    def encode(self, prompt: Any, template_kwargs: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt, str):
            return self.checked(self._tokenize(prompt, add_special_tokens=True))
        if isinstance(prompt, (list, tuple)) and prompt and isinstance(prompt[0], Mapping):
            return self.checked(
                self._tokenize(self._render(prompt, template_kwargs), add_special_tokens=False)
            )
        return self.checked(prompt)

    def checked(self, ids: Any) -> list[int]:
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
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocabulary}")
        return [int(token) for token in ids]

    def needs_tokenizer(self, what: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and this model has none; pass tokenizer= to load")
        return self.tokenizer

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise ValueError("the prompt is empty")
        if length > self.context:
            raise ValueError(f"the prompt has {length} tokens, more than the context of {self.context}")

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if not text:
            return []  # not even the start token that the tokenizer would add
        tokenizer = self.needs_tokenizer("a text prompt")
        if len(text) > 16 * self.context and len(text) > self._longest_token * self.context:
            raise ValueError(
                f"the prompt has {len(text)} characters, too many for the context of {self.context}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.needs_tokenizer("a text prompt").get_vocab()))

    def _render(self, messages: Sequence[Any], template_kwargs: Mapping[str, Any]) -> str:
        tokenizer = self.needs_tokenizer("a chat prompt")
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
