"""A transformers tokenizer from a file's metadata, and its end-of-generation tokens."""

from collections.abc import Mapping
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_EOG_TEXTS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>")

# A file only names its pre-tokenizer. These are the patterns of the original tokenizers.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_PATTERNS = {
    "gpt-2": (_GPT2,),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3,)),
}


def build_tokenizer(metadata: Mapping[str, Any]) -> Any | None:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not (tokens := fields.get("tokens")):
        return None
    ids = {token: i for i, token in reversed(list(enumerate(tokens)))}
    if fields.get("model") not in ("gpt2", "llama"):
        raise ValueError(f"its kind is {fields.get('model')!r}, and only gpt2 and llama are known")
    core = (_byte_level if fields["model"] == "gpt2" else _sentence_piece)(fields, ids)
    for token, kind in zip(tokens, fields.get("token_type", ()), strict=False):
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            core.add_tokens([AddedToken(token, normalized=False, special=kind != _USER_DEFINED)])
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    named = {
        f"{role}_token": tokens[fields[f"{key}_token_id"]]
        for role, key in roles.items()
        if f"{key}_token_id" in fields
    }
    usual = fields["model"] == "llama" or _PATTERNS.get(fields.get("pre", "")) == (_LLAMA3,)
    if fields.get("add_bos_token", usual) and "bos_token" in named:
        special = [("start", fields["bos_token_id"])]
        core.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=special)
    template = metadata.get("tokenizer.chat_template")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


def _byte_level(fields: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    if (patterns := _PATTERNS.get(fields.get("pre", "gpt-2"))) is None:
        raise ValueError(f"its pre-tokenizer is {fields['pre']!r}, and only {', '.join(_PATTERNS)} are known")
    merges = [
        (merge[0] + merge[1:].partition(" ")[0], merge[1:].partition(" ")[2])
        for merge in fields.get("merges", ())
    ]
    core = Tokenizer(models.BPE(ids, merges, ignore_merges=patterns == (_LLAMA3,)))
    if patterns == (_QWEN2,):
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    return core


def _sentence_piece(fields: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    """It has no list of merges: two pieces merge if they make a third, the highest-scoring first."""
    scores, spaced = fields["scores"], fields.get("add_space_prefix", True)
    pairs = [(token[:cut], token[cut:]) for token in ids for cut in range(1, len(token))]
    merges = [pair for pair in pairs if pair[0] in ids and pair[1] in ids]
    merges.sort(key=lambda pair: (-scores[ids["".join(pair)]], ids["".join(pair)], ids[pair[0]]))
    unknown = fields["tokens"][fields.get("unknown_token_id", 0)]
    core = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if spaced else "never", split=False)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", int(spaced)),
    ]
    core.decoder = decoders.Sequence(steps)
    return core


def eos_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    """A file names one or two, and llama.cpp knows the others by their text."""
    named = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    known = [i for i, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _EOG_TEXTS]
    return sorted({token for token in (*named, *known) if isinstance(token, int)})
