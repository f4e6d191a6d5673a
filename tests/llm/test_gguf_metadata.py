"""What a GGUF file's metadata does to tokens, text and sampling."""

import pytest
from gguf import TokenType
from gguf_models import byte_level, sentence_piece, write_tiny

import fusewright as fw
from fusewright.llm.loader.sources import open_checkpoint


@pytest.fixture
def load(tmp_path):
    return lambda metadata: fw.load(write_tiny(tmp_path / "m.gguf", metadata), device="cpu")


def test_a_file_is_known_by_its_first_bytes(load, tmp_path):
    named = load(byte_level()).generate("ok", max_new_tokens=4)
    blob = (tmp_path / "m.gguf").rename(tmp_path / "sha256-6a0746a1")
    assert fw.load(blob, device="cpu").generate("ok", max_new_tokens=4) == named
    assert open_checkpoint(blob).generation_config_source == str(blob)


def test_sentence_piece_has_a_space_after_every_special_token(load):
    tokenizer = load(sentence_piece()).tokenizer
    pieces = tokenizer.convert_ids_to_tokens(tokenizer("abc é</s>ab")["input_ids"])
    assert pieces == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>", "▁ab"]
    assert tokenizer.decode(tokenizer(" abc é")["input_ids"], skip_special_tokens=True) == " abc é"


@pytest.mark.parametrize("role", ["padding", "unknown", "bos"])
def test_a_role_does_not_make_an_ordinary_token_special(load, role):
    tokenizer = load(byte_level([("!", "!")], **{f"{role}_token_id": 0})).tokenizer
    assert tokenizer.tokenize("a!!") == ["a", "!!"]
    assert tokenizer.decode([0], skip_special_tokens=True) == "!"


def test_an_id_beyond_the_vocabulary_is_not_given(load):
    assert load(byte_level(padding_token_id=2**32 - 1)).tokenizer.pad_token is None


@pytest.mark.parametrize("text", ["Küche", "é", "Ġ£", "a b", "日本", "(ü|*)"])
def test_added_tokens_are_plain_text(load, text):
    token = f"<{text}>"
    tokenizer = load(byte_level(extra={token: TokenType.USER_DEFINED})).tokenizer
    assert tokenizer.tokenize(token) == [token]
    assert tokenizer.decode(tokenizer(f"ü{token}é")["input_ids"], skip_special_tokens=True) == f"ü{token}é"


def test_a_mistyped_end_of_turn_token_is_whole_and_ends_the_answer(load, tmp_path):
    tokenizer = load(byte_level(extra={"<|end|>": TokenType.NORMAL})).tokenizer
    *_, end = ids = tokenizer("ok<|end|>")["input_ids"]
    assert len(ids) == 2 and tokenizer.decode(ids, skip_special_tokens=True) == "ok"
    assert end in open_checkpoint(tmp_path / "m.gguf").generation_config["eos_token_id"]


def test_named_templates(load):
    templates = {"": "plain", ".tool_use": "{{ tools[0].name }}", ".rag": "documents"}
    llm = load(byte_level() | {f"tokenizer.chat_template{name}": text for name, text in templates.items()})
    for options, text in [
        ({}, "plain"),
        ({"tools": [{"name": "f"}]}, "f"),
        ({"chat_template": "rag"}, "documents"),
    ]:
        assert llm.tokenizer.apply_chat_template([{"role": "user"}], tokenize=False, **options) == text


def sampling(**keys):
    return byte_level() | {f"general.sampling.{key}": value for key, value in keys.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 3, "mirostat": 0, "mirostat_tau": 5.0, "penalty_last_n": 64}, {"top_k": 3}),
        ({"penalty_repeat": 9.0, "penalty_last_n": -1}, {"repetition_penalty": 9.0}),
        ({"penalty_repeat": 9.0, "penalty_last_n": 0}, {}),
    ],
)
def test_sampling_keys_are_applied(load, keys, options):
    fixed = {"prompt": "ok", "max_new_tokens": 30, "seed": 0, "ignore_eos": True}
    expected = load(byte_level()).generate(**fixed, temperature=2.0, **options)
    assert load(sampling(temp=2.0, **keys)).generate(**fixed) == expected


@pytest.mark.parametrize("key", ["mirostat", "xtc_probability", "penalty_last_n"])
def test_other_sampling_keys_are_reported(load, key):
    with pytest.warns(UserWarning, match=rf"m\.gguf: .* not applied: general\.sampling\.{key}"):
        load(sampling(penalty_repeat=1.5, **{key: 1}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.scaling.factor", -2.0),
        ("llama.rope.scaling.attn_factor", float("nan")),
        ("llama.rope.dimension_count", 16),
        ("llama.attention.value_length", 16),
        ("llama.attention.causal", False),
        ("llama.attention.head_count_kv", [1, 2]),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(load, key, value):
    with pytest.raises((TypeError, ValueError), match=key):
        load(byte_level() | {key: value})
