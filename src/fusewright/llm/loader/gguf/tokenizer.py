"""A transformers tokenizer that gives the ids that llama.cpp gives for a file's vocabulary."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fusewright.llm.loader.byte_level import decode_verbatim
from fusewright.llm.loader.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from fusewright.llm.loader.gguf.vocab import Vocab

_SPACE = "▁"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def build_tokenizer(metadata: Mapping[str, Any]) -> Any | None:
    vocab = Vocab(metadata)
    if not vocab.tokens:
        return None
    if (kind := vocab.fields.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its kind is {kind!r}, and only gpt2, llama and gemma4 are known")
    if steps := [key for key, value in vocab.fields.items() if key.startswith("normalizer.") and value]:
        raise ValueError(f"tokenizer.ggml.{steps[0]} is not supported")

    added = _added_tokens(vocab, str(metadata.get("general.name", "")))
    if vocab.is_sentence_piece:
        core, add_bos = _sentence_piece(vocab), True
    elif kind == "gemma4":
        core, add_bos = _gemma4(vocab), True
        vocab.fields.pop("add_bos_token", None)  # early files wrongly say false
    else:
        pre = _pre_tokenizer(vocab)
        core, add_bos = _byte_level(vocab, pre), pre.add_bos
        decode_verbatim(core, (token.content for token in added))
    core.add_tokens(added)
    core.post_processor = _post_processor(vocab, add_bos)

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=_chat_templates(metadata)
    )
    for attribute, role in _ROLES.items():  # the constructor would make each special, whatever its type
        if (index := vocab.special_id(role)) is not None:
            setattr(tokenizer, attribute, vocab.tokens[index])
    return tokenizer


def _added_tokens(vocab: Vocab, model_name: str) -> list[AddedToken]:
    """Those that are matched in the text before it is split. Phi-3's swallow the whitespace after them."""
    is_phi3 = re.search("phi-?3", model_name, re.IGNORECASE) is not None
    return [
        AddedToken(
            token,
            normalized=False,
            special=kind != TokenType.USER_DEFINED,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocab.tokens, vocab.types, strict=True)
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def _pre_tokenizer(vocab: Vocab) -> PreTokenizer:
    if not (name := vocab.fields.get("pre")):
        message = "the GGUF file names no pre-tokenizer, so 'default' is used, which may degrade the output"
        warnings.warn(f"{message}; convert the model again, or pass tokenizer=", stacklevel=2)
        name = "default"
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"its pre-tokenizer is {name!r}, and only {', '.join(PRE_TOKENIZERS)} are known")
    return PRE_TOKENIZERS[name]


def _byte_level(vocab: Vocab, pre: PreTokenizer) -> Tokenizer:
    core = Tokenizer(models.BPE(vocab.ids, _listed_merges(vocab), ignore_merges=pre.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    return core


def _listed_merges(vocab: Vocab) -> list[tuple[str, str]]:
    ranked = dict.fromkeys(vocab.fields.get("merges", ()))  # a repeated merge keeps its first rank
    return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in ranked]


def _gemma4(vocab: Vocab) -> Tokenizer:
    """SentencePiece's spelling with a list of merges, none of which joins a line break to other text."""
    core = _byte_fallback(vocab, _listed_merges(vocab), space_prefix=False)
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return core


def _sentence_piece(vocab: Vocab) -> Tokenizer:
    return _byte_fallback(vocab, _merges_by_score(vocab), vocab.fields.get("add_space_prefix", True))


def _byte_fallback(vocab: Vocab, merges: list[tuple[str, str]], space_prefix: bool) -> Tokenizer:
    unknown = vocab.tokens[vocab.special_id("unknown") or 0]
    core = Tokenizer(models.BPE(vocab.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # A normalizer runs on each stretch between added tokens, so every one of them gets the prefix.
    prefix = [normalizers.Prepend(_SPACE)] if space_prefix else []
    core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    core.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", len(prefix)),
        ]
    )
    return core


def _merges_by_score(vocab: Vocab) -> list[tuple[str, str]]:
    """SentencePiece has no list: two pieces merge if they make a third, the highest-scoring first."""
    ids, scores = vocab.ids, vocab.per_token("scores", 0.0)

    def rank(pair: tuple[str, str]) -> tuple[float, int, int]:
        # Runs of spaces share one score, and a tie goes to the leftmost pair: so a run grows from its left.
        merged = "".join(pair)
        return -scores[ids[merged]], ids[merged] if merged.strip(_SPACE) else len(scores), -len(pair[0])

    pairs = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    return sorted((pair for pair in pairs if pair[0] in ids and pair[1] in ids), key=rank)


def _post_processor(vocab: Vocab, add_bos: bool) -> processors.TemplateProcessing:
    ids = {}
    for role, default in (("bos", add_bos), ("eos", False)):
        index, asked = vocab.special_id(role), vocab.fields.get(f"add_{role}_token")
        if asked and index is None:
            raise ValueError(f"it sets add_{role}_token, but has no valid {role}_token_id")
        if index is not None and (default if asked is None else asked):
            ids[role] = index
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ids]
    return processors.TemplateProcessing(single=template, special_tokens=list(ids.items()))


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """Given several by name, transformers picks `tool_use` for a call with tools."""
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): v for name, v in metadata.items() if name.startswith(f"{key}.")}
    if not named:
        return metadata.get(key)
    return named | {"default": metadata[key]} if key in metadata else named
