"""Where an answer ends and what its text is, from models that recite a script; and generation configs."""

import json
import warnings

import pytest
import torch
from gguf import TokenType
from gguf_models import byte_level, sentence_piece

import fusewright as fw
from fusewright.bench.shapes import random_model, shape
from fusewright.llm.loader.gguf.tokenizer import build_tokenizer

CHAT = [{"role": "user", "content": "a"}]
MARKED = byte_level(extra={"<|x|>": TokenType.CONTROL})


@torch.no_grad()
def scripted(metadata, *script, end="</s>"):
    """A model that follows each token of `script` with the next, and its tokenizer."""
    tokenizer = build_tokenizer(metadata | {"tokenizer.chat_template": "{{ messages[-1].content }}"})
    settings = shape("llama", 32, 32, 1, 2, 1, len(tokenizer), tie_word_embeddings=False)
    model = random_model(settings, torch.float32, "cpu")
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    ids = tokenizer.convert_tokens_to_ids(list(script))
    for step in range(len(ids) - 1):
        model.model.embed_tokens.weight[ids[step], step] = model.lm_head.weight[ids[step + 1], step] = 1
    model.generation_config.eos_token_id = end and tokenizer.convert_tokens_to_ids(end)
    model.generation_config.max_new_tokens = len(ids) - 1
    return model, tokenizer


def reciting(*arguments, **settings):
    model, tokenizer = scripted(*arguments, **settings)
    return fw.load(model, device="cpu", tokenizer=tokenizer)


def answer(llm, prompt, **options):
    done = llm.generate(prompt, **options)
    stream = llm.stream(prompt, **options)
    assert "".join(stream) == done.text and stream.completion == done
    return done.text, done.finish_reason


def test_bytes_after_a_prompt_that_ends_in_many_bytes():
    llm = reciting(sentence_piece(), *(f"<0x{byte:02X}>" for byte in "語🎉".encode()[2:]), "</s>")
    assert answer(llm, "日本語") == ("🎉", "stop")


def test_text_and_ids_keep_the_opening_space_and_a_message_has_none():
    llm = reciting(sentence_piece(), "▁a", "▁ab", "</s>")
    assert answer(llm, "a") == answer(llm, llm.tokenizer.encode("a")) == (" ab", "stop")
    assert answer(llm, CHAT) == ("ab", "stop")


def test_a_special_token_is_skipped_kept_or_stopped_at():
    llm = reciting(MARKED, "a", "b", "<|x|>", "ok", "</s>")
    assert answer(llm, "a") == ("bok", "stop")
    assert answer(llm, "a", skip_special_tokens=False) == ("b<|x|>ok", "stop")
    for skip in (True, False):
        assert answer(llm, "a", stop="<|x|>", skip_special_tokens=skip) == ("b", "stop")
    assert len(llm.generate("a", stop="<|x|>").token_ids) == 2


def test_a_message_holds_control_tokens_only_if_allowed():
    llm = reciting(MARKED, "a", "b")
    assert llm.chat().send("<|x|>").prompt_tokens == 5
    assert llm.chat().send("<|x|>", allow_special_tokens=True).prompt_tokens == 1
    earlier = [{"role": "assistant", "content": "<|x|>"}]
    assert [llm.generate(earlier, skip_special_tokens=s).prompt_tokens for s in (True, False)] == [5, 1]


def test_the_end_token_of_a_tokenizer_that_is_passed(tmp_path):
    script = (MARKED, "a", "b", "</s>", "ok")
    llm = reciting(*script, end="<|x|>")
    assert answer(llm, CHAT) == ("b", "stop")
    assert answer(llm, "a") == answer(llm, CHAT, ignore_eos=True) == ("bok", "length")
    assert answer(reciting(*script, end=None), CHAT) == ("bok", "length")
    model, tokenizer = scripted(*script, end="<|x|>")
    model.save_pretrained(tmp_path)
    assert answer(fw.load(tmp_path, device="cpu", tokenizer=tokenizer), "a") == ("b", "stop")


@pytest.mark.parametrize("given", ["text", CHAT])
def test_logits_asks_for_token_ids(given):
    with pytest.raises(TypeError, match=r"logits takes token ids.*tokenizer\.encode"):
        reciting(MARKED, "a", "b").logits(given)


@pytest.fixture
def load_with(tmp_path):
    scripted(MARKED, "a", "b")[0].save_pretrained(tmp_path)

    def load_with(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return fw.load(tmp_path, device="cpu")

    return load_with


def test_every_setting_that_is_not_applied_warns(load_with):
    settings = {"guidance_scale": 2, "top_h": 0.4, "max_time": 1, "num_beams": 2, "forced_eos_token_id": 0}
    settings |= {"token_healing": True, "bad_words_ids": [[3]], "presence_penalty": 1}
    with pytest.warns(UserWarning, match=rf"generation_config\.json: .* applied: {', '.join(settings)}$"):
        load_with(**settings, use_cache=True)


def test_suppressed_tokens_are_never_generated(load_with):
    a, b = build_tokenizer(MARKED).convert_tokens_to_ids(["a", "b"])
    with warnings.catch_warnings(action="error", category=UserWarning):
        llm = load_with(suppress_tokens=[b, 10**6])  # like transformers, it ignores an id that is too large
    assert llm.generate([a], max_new_tokens=1).token_ids != [b]
    assert llm.generate([a], max_new_tokens=1, logit_bias={a: 1}).token_ids == [a]
    assert llm.generate([a], max_new_tokens=1, logit_bias={b: 0}).token_ids == [b]


def test_settings_that_change_nothing_are_quiet(load_with):
    off = {"guidance_scale": 1.0, "num_beams": 1, "min_length": 0, "suppress_tokens": [], "top_h": None}
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=UserWarning):
        llm = load_with(**off, pad_token_id=0, cache_implementation="hybrid", do_sample=True, top_k=-1)
    assert torch.equal(state, torch.get_rng_state())
    options = {"seed": 0, "max_new_tokens": 8, "logit_bias": {5: 1}}
    unfiltered, narrow = (llm.generate([1], top_k=k, **options) for k in (0, 1))
    assert llm.generate([1], top_k=-1, **options) == unfiltered != narrow


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "0.7"),
        ("top_p", 2),
        ("do_sample", "no"),
        ("eos_token_id", "</s>"),
        ("stop_strings", 3),
        ("suppress_tokens", 3),
    ],
)
def test_a_bad_value_names_its_file_at_load(load_with, name, value):
    with pytest.raises(ValueError, match=rf"generation_config\.json: {name} must"):
        load_with(**{"do_sample": True, name: value})
