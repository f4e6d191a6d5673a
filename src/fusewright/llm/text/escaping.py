"""Keeps a special token that a message spells from becoming a control token.

Before the chat template runs, each such spelling is swapped for a placeholder, so the special tokens of the
rendered text are the template's own. These are then renamed to aliases, the placeholders are swapped back,
and the text goes through a tokenizer that knows special tokens by their aliases alone. Nothing is cut up, so
merges and spaces around the spelling are those of any other text.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

import tokenizers

from fusewright.llm.text.tokenizer import Tokenizer


class SpecialTokenEscaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._spellings = tokenizer, tokenizer.special_tokens
        self._ids = {spelling: index for index, spelling in self._spellings.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # No message can guess it, and digits pass unchanged through a template's filters, such as tojson.
        self._nonce = str(10**24 + secrets.randbelow(10**24))
        self._placeholder = re.compile(rf"{self._nonce}(\d{{8}})")
        self._aliased: tuple[Any, dict[int, int]] | None = None

    def escape(self, value: Any) -> Any:
        """A copy with placeholders in every string, at any depth."""
        if isinstance(value, str):
            return self._special.sub(lambda match: f"{self._nonce}{self._ids[match[0]]:08}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            items = map(self.escape, value)
            return list(items) if isinstance(value, list) else tuple(items)
        return value

    def encode(self, rendered: str) -> list[int]:
        """The ids of a template's output for escaped messages."""
        if not hasattr(self._tokenizer.inner, "backend_tokenizer"):
            return self._encode_in_parts(rendered)
        core, original_ids = self._aliased = self._aliased or self._build_aliased()
        text = self.unescape(self._special.sub(lambda match: self._alias(self._ids[match[0]]), rendered))
        [encoding] = core.encode_batch([text], add_special_tokens=False)  # unlike `encode`, frees the GIL
        ids = []
        for position, token in enumerate(encoding.ids):
            if token in original_ids:
                ids.append(original_ids[token])
            elif token in self._spellings and self._spellings[token] in _source(text, encoding, position):
                # The vocabulary's own merges have reached it.
                ids += [part.id for letter in self._spellings[token] for part in core.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    def _encode_in_parts(self, rendered: str) -> list[int]:
        """For a tokenizer written in Python, which cuts a text at its special tokens in the same way."""
        ids, inner = [], self._tokenizer.inner
        for index, part in enumerate(self._special.split(rendered)):
            if index % 2:
                ids.append(self._ids[part])
            else:
                pieces = inner.tokenize(self.unescape(part), split_special_tokens=True)
                ids += inner.convert_tokens_to_ids(pieces)
        return ids

    def unescape(self, text: str) -> str:
        return self._placeholder.sub(lambda match: self._spellings[int(match[1])], text)

    def _alias(self, token: int) -> str:
        return f"<{self._nonce}:{token}>"

    def _build_aliased(self) -> tuple[Any, dict[int, int]]:
        """The tokenizer, which shares the original's vocabulary, and the original ids of its added tokens."""
        original = self._tokenizer.inner.backend_tokenizer
        core: Any = tokenizers.Tokenizer(original.model)
        core.normalizer, core.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        for index in added.keys() & self._spellings.keys():
            token = added[index]
            added[index] = tokenizers.AddedToken(
                self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        core.add_tokens(list(added.values()))
        return core, {core.token_to_id(token.content): index for index, token in added.items()}


def _source(text: str, encoding: Any, position: int) -> str:
    return text[slice(*encoding.token_to_chars(position))]
