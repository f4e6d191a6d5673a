"""What the generator asks of a transformers tokenizer."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

_BYTE_FALLBACK = re.compile(r"<0x[0-9A-Fa-f]{2}>")

# Byte-level BPE spells a printable byte as itself, and the others, in order, as the letters from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_FROM_BYTE_LEVEL = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """Threads share one without a lock, so a long prompt holds up no stream and a fork inherits none.

    That is safe because these calls only read the tokenizer, once its truncation and padding are off.
    """

    def __init__(self, inner: Any) -> None:
        self.inner, self._backend = inner, getattr(inner, "backend_tokenizer", None)
        self._ends_byte_run: dict[int, bool] = {}
        self.special_tokens: dict[int, str] = {
            index: token.content for index, token in inner.added_tokens_decoder.items() if token.special
        }
        # The first call is also the one that turns truncation and padding off.
        self._adds_bos = self.encode("", add_special_tokens=True)[:1] == [inner.bos_token_id]

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        core = self._backend
        if core is not None and not (core.truncation or core.padding or core.encode_special_tokens):
            # It tracks no offsets, which saves a third. transformers' call would also reset those settings.
            return core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self.inner(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def encode_prompt(self, text: str) -> list[int]:
        """With the tokenizer's start token, unless the text brings its own, as a rendered chat does."""
        ids = self.encode(text, add_special_tokens=True)
        is_doubled = self._adds_bos and ids[1:2] == ids[:1] and text.startswith(self.inner.bos_token)
        return ids[1:] if is_doubled else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self._backend is not None:  # transformers' checks of each id take longer than decoding it
            return self._backend.decode(ids, skip_special_tokens)
        # Cleaning up spaces would rewrite text that has already been streamed.
        return self.inner.decode(
            ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def ends_byte_run(self, token: int, skip_special_tokens: bool) -> bool:
        """False for a byte-fallback token, and for one that decoding leaves out."""
        if token in self.special_tokens:
            return not skip_special_tokens
        if token not in self._ends_byte_run:
            piece = self.inner.convert_ids_to_tokens(token)
            self._ends_byte_run[token] = piece is not None and not _BYTE_FALLBACK.fullmatch(piece)
        return self._ends_byte_run[token]

    @cached_property
    def is_byte_level(self) -> bool:
        return self.inner.convert_tokens_to_string(["ĠÃ©Ċ"]) == " é\n"

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text, when it is not the first."""
        vocab = self.inner.get_vocab()
        table = [b""] * (max(vocab.values()) + 1)
        for piece, token in vocab.items():
            table[token] = self._piece_bytes(piece)
        for token, added in self.inner.added_tokens_decoder.items():
            table[token] = added.content.encode()
        return table

    def _piece_bytes(self, piece: str) -> bytes:
        if not self.is_byte_level:
            is_byte = _BYTE_FALLBACK.fullmatch(piece)
            return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()
        try:
            return piece.translate(_FROM_BYTE_LEVEL).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()
