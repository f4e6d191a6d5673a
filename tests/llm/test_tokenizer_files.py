"""A folder's tokenizer: tokenizer.json decides, whatever lies beside it."""

import json

import pytest
from models import build
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import fusewright as fw
from fusewright.llm.loader.sources import open_checkpoint

TEXT = "To do:\n\n1. wake  up!! <end> \u212b"
START, END = 258, 259


@pytest.fixture
def core():
    """It splits digits off first and normalises, which no model's tokenizer class expects."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "!!"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("Ċ", "Ċ"), ("!", "!")]))
    core.normalizer = normalizers.NFKD()
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<start>", "<end>"])
    core.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", START)])
    return core


@pytest.fixture
def save(core, tmp_path):
    def save(generation=None, config=None, **settings):
        model = build()
        model.config.update(config or {})
        model.save_pretrained(tmp_path)
        core.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation or {}))
        return tmp_path

    return save


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_bos_token": False},
        {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True, "eos_token": "<end>"},
        {"pad_token": "!"},
        {"added_tokens_decoder": {END: {"content": "<end>", "lstrip": True, "rstrip": True}}},
    ],
    ids=str,
)
def test_tokenizer_json_decides(save, core, settings):
    folder, ids = save(**settings), core.encode(TEXT).ids
    for llm in (fw.load(folder, device="cpu"), fw.load(build(), device="cpu", tokenizer=folder)):
        assert llm.tokenizer(TEXT)["input_ids"] == ids
        assert llm.tokenizer.decode([*ids, 0], skip_special_tokens=True) == core.decode([*ids, 0])
        assert llm.tokenizer.pad_token == settings.get("pad_token")
        assert llm.tokenizer.name_or_path == str(folder)


def test_added_tokens_decode_to_their_text(save, core):
    core.add_tokens(["Straße"])
    folder = save(added_tokens_decoder={261: {"content": "smør"}}, pad_token="<pad>")
    tokenizer = fw.load(folder, device="cpu").tokenizer
    assert tokenizer("Straßesmør<pad>")["input_ids"] == [START, 260, 261, tokenizer.pad_token_id]
    assert tokenizer.decode([260, 261]) == "Straßesmør"


def test_the_config_names_the_tokens_that_the_tokenizer_does_not(save):
    tokenizer = fw.load(save(config={"bos_token_id": START, "eos_token_id": END}), device="cpu").tokenizer
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<start>", "<end>")


def test_without_tokenizer_json_the_class_builds_it(save, core):
    folder = save(tokenizer_class="GPT2Tokenizer")
    (folder / "tokenizer.json").unlink()
    core.model.save(str(folder))
    assert fw.load(folder, device="cpu").tokenizer.tokenize("a b!!") == ["a", "Ġ", "b", "!!"]


@pytest.mark.parametrize(("named", "ends"), [(None, [END]), (7, [7, END]), ([END, 7], [END, 7])])
def test_the_tokenizers_end_token_ends_an_answer_too(save, named, ends):
    checkpoint = open_checkpoint(folder := save({"eos_token_id": named}, eos_token="<end>"))
    assert checkpoint.generation_config["eos_token_id"] == ends
    assert checkpoint.generation_config_source == str(folder / "generation_config.json")


def test_top_k_of_minus_one_is_off(save):
    llm = fw.load(save({"do_sample": True, "top_k": -1, "max_new_tokens": 20}), device="cpu")
    assert (
        llm.generate("a", seed=0) == llm.generate("a", seed=0, top_k=0) != llm.generate("a", seed=0, top_k=50)
    )


def test_a_broken_tokenizer_may_be_replaced(save, core):
    folder = save()
    sound = fw.load(folder, device="cpu").tokenizer
    (folder / "tokenizer.json").write_text("{")
    assert fw.load(folder, device="cpu", tokenizer=sound).tokenizer is sound


def test_other_files_are_not_opened(save, core):
    folder = save()
    (folder / "additional_chat_templates").mkdir()
    for name in ("train.json", "vocab.json", "other.model", "additional_chat_templates/._a.jinja"):
        (folder / name).symlink_to(folder / "gone")
    (folder / "notes.json").mkdir()
    (folder / "train.txt").write_bytes(b"\xff\xfe\x00")
    assert fw.load(folder, device="cpu").tokenizer(TEXT)["input_ids"] == core.encode(TEXT).ids


def test_a_broken_link_is_not_an_absent_file(save):
    (link := save() / "generation_config.json").unlink()
    link.symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"generation_config\.json is a broken link"):
        fw.load(link.parent)
