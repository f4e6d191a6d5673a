"""Differential tests: llama.cpp defines what a GGUF file means."""

import json
import random
import re
import warnings

import pytest
import torch
from gguf import TokenType
from gguf_models import byte_level, find_tool, llama_cpp, llama_ids, llama_logits, sentence_piece, write_tiny
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import fusewright as fw
from fusewright.llm.loader.gguf import reader
from fusewright.llm.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from fusewright.llm.loader.gguf.tokenizer import build_tokenizer
from fusewright.llm.loader.sources import open_checkpoint

pytestmark = pytest.mark.llama_cpp

ADDED = {
    "<|user|>": TokenType.CONTROL,
    "<|endoftext|>": TokenType.CONTROL,
    "<|eot_id|>": TokenType.NORMAL,
    "<|fim_prefix|>": TokenType.NORMAL,
    "<think>": TokenType.USER_DEFINED,
    "Küche": TokenType.USER_DEFINED,
    "[PAD7]": TokenType.UNUSED,
}
FRAGMENTS = [
    *"the The THE camelCase HTTPServer naïve ÉCOLE straße ǅ ſ ʰ Привет λόγος".split(),
    *"日本語 かなカナ 한국어 नमस्ते ภาษา".split(),
    *"'s 'S 'll 'LL 'Re 'ſ ’s 1 23 456 7890 3.14 ٣ ² Ⅷ ½ １２".split(),
    *"🙂 👩‍💻 ❤️ € © → 。 ， “ … — ▁ <s> </s> <unk>".split(),
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    *"\t\n\r\v\f\x01\x1b\x1c\x7f\x85\xa0\xad\u1680\u2003\u200b\u2028\u3000\ufeff\ufffd\ue000",
    *[" "] * 20,
    *("  ", "   ", " " * 19, "\n\n", "\r\n", " \n", "e\u0301", "\u212b", "<|user", *ADDED),
]
WIDE_SPACES = "[\x85\xa0\u1680\u2003\u2028\u3000]"  # which we too strip after Phi-3's tokens


def awkward_text(seed, count):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=count))


def train(pre_tokenizer, size):
    """Merges that cross every kind of boundary, so that a split in the wrong place changes the ids."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    texts = [
        re.sub("|".join(map(re.escape, [*ADDED, "<s>", "</s>", "<unk>"])), "", awkward_text(seed, 8))
        for seed in range(3000)
    ]
    core.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, max_token_length=12, show_progress=False)
    )
    return json.loads(core.to_str())["model"]


@pytest.fixture(scope="module")
def merges():
    learned = train(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), 6000)["merges"]
    return list(map(tuple, learned))


@pytest.fixture(scope="module")
def scores():
    """As in Llama 2, the runs of spaces share the lowest score."""
    pieces = train(pre_tokenizers.Metaspace(prepend_scheme="never", split=False), 2000)["vocab"]
    kept = {
        piece: -float(i)
        for piece, i in pieces.items()
        if not set(piece) & set("🙂語\n") and "▁▁" not in piece
    }
    return kept | {"▁" * length: -1e9 for length in (2, 4, 8, 5, 3, 6, 7)}


def assert_same_ids(path, metadata, text):
    file = write_tiny(path / "m.gguf", metadata)
    return assert_tokenizes_alike(file, open_checkpoint(file).open_tokenizer(), text)


def assert_tokenizes_alike(file, tokenizer, text):
    ours, theirs = tokenizer(text)["input_ids"], llama_ids(file, text)
    at = next(
        (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
    )
    near = [[tokenizer.decode([i]) for i in ids[max(at - 4, 0) : at + 4]] for ids in (ours, theirs)]
    assert (at, at) == (len(ours), len(theirs)), near
    return tokenizer


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_byte_level_ids(pre, merges, tmp_path):
    unmergeable = {"Ġunreached": TokenType.NORMAL}  # only a pre-tokenizer that ignores merges finds it
    text = "<|user|> unreached\n" + awkward_text(pre, 20_000)
    tokenizer = assert_same_ids(tmp_path, byte_level(merges, ADDED | unmergeable, pre=pre), text)
    assert tokenizer.decode(tokenizer(text, add_special_tokens=False)["input_ids"]) == text


@pytest.mark.parametrize(
    ("opening", "fields", "name"),
    [
        ("a", {}, "Llama"),
        (" a", {"add_eos_token": True}, "Llama"),
        ("<s>a", {"add_bos_token": False}, "Llama"),
        ("a", {"add_space_prefix": False}, "Llama"),
        ("a", {}, "Phi-3.5"),
    ],
    ids=str,
)
def test_sentence_piece_ids(opening, fields, name, scores, tmp_path):
    text = opening + awkward_text(str(fields), 20_000)
    if name == "Phi-3.5":
        text = re.sub(WIDE_SPACES, "", text)
    assert_same_ids(tmp_path, sentence_piece(scores, ADDED, **fields) | {"general.name": name}, text)


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "phi-3"])
def test_published_vocabularies(name):
    """llama.cpp keeps these for its own tests, with texts and the ids that the original tokenizers give."""
    file = find_tool("convert_hf_to_gguf.py").parent / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = build_tokenizer(reader.read(file)[0])
    separator = "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert tokenizer(texts, add_special_tokens=False)["input_ids"] == expected
    assert tokenizer.batch_decode(expected) == texts
    text = "<|turn>a<turn|><|im_start|><|end|> " + "\n" * 40 + awkward_text(name, 20_000)
    assert_tokenizes_alike(file, tokenizer, re.sub(WIDE_SPACES, "", text) if name == "phi-3" else text)


def test_a_file_that_names_no_pre_tokenizer(merges, tmp_path):
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        assert_same_ids(tmp_path, byte_level(merges, pre=None), awkward_text(0, 1000))


@pytest.mark.parametrize(
    ("texts", "fields"),
    [
        ("<|im_end|> <|end|> <|eot_id|> <|eom_id|> <|endoftext|> <|end_of_text|> <end_of_turn> <|user|>", {}),
        ("<EOT> _<EOT> [EOT] [EOS] <eos> <turn|> <end_of_utterance> <｜end▁of▁sentence｜> <|EOT|>", {}),
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>", {}),
        ("<PAD> <REPO>", {"fim_pad_token_id": 5, "eot_token_id": 6, "eom_token_id": 7, "eos_token_id": 8}),
        ("<|end|> <|return|> <|call|> <|channel|>", {}),
        ("<|end|> <|flush|> <|calls|> <|tool_response>", {"eos_token_id": 8, "eot_token_id": 9}),
    ],
    ids=["chat", "rare", "fim", "named", "harmony", "solar"],
)
def test_end_tokens(texts, fields, tmp_path):
    metadata = byte_level(extra=dict.fromkeys(texts.split(), TokenType.NORMAL), **fields)
    assert_same_ids(tmp_path, metadata, f"{texts} </s>")
    log = llama_cpp("llama-tokenize", "-m", tmp_path / "m.gguf", "-p", "a", "--ids").stderr.decode(
        errors="replace"
    )
    theirs = sorted(map(int, re.findall(r"EOG token += (\d+)", log)))
    assert open_checkpoint(tmp_path / "m.gguf").generation_config["eos_token_id"] == theirs


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
# What llama.cpp reads for other architectures only.
FOREIGN = {
    f"rope.scaling.yarn_{key}": 0.5 for key in ("attn_factor", "ext_factor", "log_multiplier", "beta_slow")
}
FOREIGN |= {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.alpha": 9.0, "rope.freq_base_swa": 50.0}
FOREIGN |= {"attention.sliding_window": 4, "attention.scale": 1.0, "attention.clamp_kqv": 0.1}
FOREIGN |= {"attention.max_alibi_bias": 8.0, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 0.5}
FOREIGN |= {"logit_scale": 2.0, "embedding_scale": 2.0, "residual_scale": 2.0}
HPARAMS = {
    "older key": {"rope.scale_linear": 4.0},
    "no type": {"rope.scaling.factor": 2.0, "rope.scale_linear": 4.0, "rope.freq_base": 500.0},
    "none": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.5},
    "zero factor": {"rope.scaling.type": "linear", "rope.scaling.factor": 0.0},
    "yarn": YARN | {"rope.scaling.attn_factor": 0.7},
    "yarn, whole context": {"rope.scaling.type": "yarn", "rope.scale_linear": 8.0},
    "foreign": YARN | FOREIGN,
}


@pytest.mark.parametrize(
    ("family", "case"), [*[("llama", case) for case in HPARAMS], ("qwen2", "foreign"), ("qwen3", "foreign")]
)
def test_logits(family, case, tmp_path):
    keys = {f"{family}.{key}": value for key, value in HPARAMS[case].items()}
    file, prompt = write_tiny(tmp_path / "m.gguf", byte_level() | keys, family), "abcdefghijklm" * 7
    theirs = llama_logits(file, prompt)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        llm = fw.load(file, device="cpu")
    ids = llm.tokenizer(prompt)["input_ids"]
    torch.testing.assert_close(llm.logits(ids, prefill=len(ids))[-1], theirs, rtol=0, atol=1e-4)
    named = re.findall(rf"{family}\.([\w.]+)", " ".join(str(warning.message) for warning in caught))
    assert set(named) == HPARAMS[case].keys() & FOREIGN.keys()
