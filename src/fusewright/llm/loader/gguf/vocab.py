"""A file's vocabulary as llama.cpp reads it: token types, special ids and end-of-generation (EOG) tokens."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from gguf import TokenType

# Converters often leave these unnamed or mistyped, so llama.cpp recognises them by their text.
_EOG_TEXTS = frozenset(
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] <|end|> <|endoftext|> <|end_of_text|> <｜end▁of▁sentence｜>"
    " <|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response>"
    " <|return|> <|call|> <|calls|> <|flush|>".split()
)
# Likewise the fill-in-the-middle tokens, but only for a role that the file gives no id.
_FIM_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE>"
    " <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF>"
    " <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID>"
    " <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLD_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_EOG_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# llama.cpp prints these and <|end|> for its parser. As control tokens, they can't be forged by a message.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>")


class Vocab:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        prefix = "tokenizer.ggml."
        self.fields = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
        tokens = self.fields.get("tokens", [])
        if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
            raise ValueError(f"{prefix}tokens must be an array of strings")
        self.tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(tokens)]
        self.ids = {token: i for i, token in reversed(list(enumerate(self.tokens)))}
        self.is_sentence_piece = self.fields.get("model") == "llama"

    def special_id(self, role: str) -> int | None:
        """An id beyond the vocabulary, such as a -1 stored unsigned, counts as not given."""
        for index in (
            self.fields.get(f"{_OLD_ROLE_NAMES.get(role, role)}_token_id"),
            self.fields.get(f"{role}_token_id"),
            _SENTENCE_PIECE_IDS.get(role) if self.is_sentence_piece else None,
        ):
            if isinstance(index, int) and index >= 0 and (index < len(self.tokens) or not self.tokens):
                return index
        return None

    def per_token(self, key: str, default: Any) -> list[Any]:
        values = self.fields.get(key, [default] * len(self.tokens))
        if not isinstance(values, list) or len(values) < len(self.tokens):
            raise ValueError(f"tokenizer.ggml.{key} must have an entry for each of {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    @cached_property
    def eog_ids(self) -> list[int]:
        named = {index for role in _EOG_ROLES if (index := self.special_id(role)) is not None}
        guessed = {index for role in _EOG_ROLES for index in self._guessed(role)}
        return sorted((named | guessed | self._find(_EOG_TEXTS)) - self._find(self._not_eog))

    @cached_property
    def types(self) -> list[int]:
        types = self.per_token("token_type", TokenType.NORMAL)
        for index in self._find(_EOG_TEXTS).union(*map(self._guessed, _FIM_TEXTS)):
            types[index] = TokenType.CONTROL
        for text, kind in (dict.fromkeys(_HARMONY_MARKERS, TokenType.CONTROL) | self._not_eog).items():
            if text in self.ids:
                types[self.ids[text]] = kind
        return types

    @property
    def _not_eog(self) -> dict[str, int]:
        """Texts that some formats use within a turn, with the type that they have there."""
        has, exceptions = self.ids.__contains__, {}
        if (has("<|call|>") or has("<|calls|>")) and (has("<|return|>") or has("<|flush|>")):
            exceptions["<|end|>"] = TokenType.CONTROL
        if has("<|tool_response>"):
            exceptions["</s>"] = TokenType.NORMAL
        return exceptions

    def _guessed(self, role: str) -> set[int]:
        return self._find(_FIM_TEXTS.get(role, "").split()) if self.special_id(role) is None else set()

    def _find(self, texts: Iterable[str]) -> set[int]:
        return {self.ids[text] for text in texts if text in self.ids}
