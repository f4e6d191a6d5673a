"""Prompts, options and the text that comes out."""

import math

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from models import VOCABULARY, build, byte_tokenizer, load, their_tokens
from support import DEVICE

import fusewright as fw
from fusewright.llm.api.options import resolve
from fusewright.llm.engine.request import SamplingParams
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def loaded():
    return load()


def detokenize(text, stop=(), tokenizer=None, preceding=""):
    """The detokenizer's text after each token."""
    tokenizer = tokenizer or byte_tokenizer()
    before, ids = (tokenizer.encode(part, add_special_tokens=False) for part in (preceding, text))
    detokenizer, history = IncrementalDetokenizer(Tokenizer(tokenizer), stop, before), []
    for count, token in enumerate(ids, 1):
        detokenizer.extend([token], last=count == len(ids))
        history.append(detokenizer.text)
        if detokenizer.stop_string is not None:
            break
    return history


def test_a_character_over_several_tokens_comes_whole():
    assert detokenize("a🙂b") == ["a", "a", "a", "a", "a🙂", "a🙂b"]


def test_no_part_of_a_stop_string_gets_out():
    assert detokenize("xEyEND!", stop=["END"]) == ["x", "x", "xEy", "xEy", "xEy", "xEy"]
    assert detokenize("xEN", stop=["END"])[-1] == "xEN"


@settings(max_examples=200)
@given(
    st.text("ab é🙂", min_size=1, max_size=20), st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=2)
)
def test_text_only_grows_and_ends_at_the_first_stop_to_be_completed(text, stop):
    history = detokenize(text, stop)
    said = next((text[:n] for n in range(len(text) + 1) if any(s in text[:n] for s in stop)), text)
    assert history[-1] == said[: min((said.find(s) for s in stop if s in said), default=None)]
    assert all(history[-1].startswith(earlier) for earlier in history)


def test_spaces_survive_a_tokenizer_that_drops_the_opening_one():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "?": 2}, unk_token="?"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    assert detokenize("one two one", tokenizer=tokenizer)[-1] == "one two one"
    assert detokenize("two one", tokenizer=tokenizer, preceding="one")[-1] == " two one"


def test_a_stop_string_ends_generation(loaded):
    whole = loaded[1].generate("Hi", max_new_tokens=30)
    stop = next(letter for letter in whole.text[3:] if letter.isascii())
    cut = loaded[1].generate("Hi", max_new_tokens=30, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_each_kind_of_prompt_is_tokenized_as_transformers_does(loaded):
    (model, llm), messages = loaded, [{"role": "user", "content": "Hé"}]
    plain = llm.tokenizer("Hé")["input_ids"]
    templated = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, greeting="Hi")[
        "input_ids"
    ]
    for prompt, ids in [("Hé", plain), (torch.tensor(plain), plain), (messages, templated)]:
        completion = llm.generate(prompt, max_new_tokens=6, chat_template_kwargs={"greeting": "Hi"})
        assert completion.token_ids == their_tokens(model, ids, 6)


def test_without_a_tokenizer_ids_still_work():
    llm = fw.load(build(), device=DEVICE)
    stream = llm.stream([1], max_new_tokens=2)
    assert list(stream) == [] and stream.completion.text is None and len(stream.completion.token_ids) == 2
    for call in (lambda: llm.generate("Hi"), lambda: llm.generate([1], stop="x")):
        with pytest.raises(ValueError, match="needs a tokenizer"):
            call()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([], "the prompt is empty"),
        ([1, VOCABULARY], "token id 260 is outside the vocabulary of 260"),
        ([-1], "token id -1 is outside"),
        ([1.0], "must be integers"),
        ([True], "must be integers"),
        (None, "a prompt must be a string"),
        (torch.ones(1, 3, dtype=torch.int64), r"shape \[1, 3\]"),
        ([1] * 1025, "1025 tokens, more than the context of 1024"),
        ("a" * 10**6, "too many for the context"),
        ("bad \udc80", "not valid Unicode"),
        ([{"role": "user"}], "a role and content"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_prompts_are_refused_before_anything_runs(loaded, prompt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loaded[1].stream(prompt)
    with pytest.raises((TypeError, ValueError), match=f"prompt 1: .*{message}"):
        loaded[1].generate_batch([[1], prompt])


def test_one_string_is_not_a_batch(loaded):
    with pytest.raises(TypeError, match="list of prompts"):
        loaded[1].generate_batch("Hi")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", -1),
        ("max_new_tokens", 2.5),
        ("temperature", math.nan),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("seed", "x"),
        ("stop", [""]),
        ("stop", [3]),
        ("ignore_eos", "yes"),
        ("chat_template_kwargs", []),
        ("max_tokens", 5),
    ],
)
def test_bad_options_are_named(loaded, name, value):
    with pytest.raises((TypeError, ValueError), match=f"generate: .*{name}"):
        loaded[1].generate([1], **{name: value})


def test_options_follow_the_checkpoint_and_then_transformers():
    stored = {
        "do_sample": True,
        "temperature": 0.6,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "eos_token_id": 2,
    }
    default_top_k = transformers.GenerationConfig._get_default_generation_params()["top_k"]
    assert resolve({"top_p": None}, stored).sampling == SamplingParams(
        0.6, default_top_k, 0.9, 0, 1.1, stop_token_ids={2}
    )
    assert resolve({"temperature": 0}, stored).sampling.temperature == 0
    assert resolve({}, {**stored, "do_sample": False}).sampling.temperature == 0
    assert resolve({"temperature": 2, "top_k": 0}, {}).sampling == SamplingParams(2, 0, 1, 0)
    with pytest.warns(UserWarning, match="do nothing in greedy"):
        assert resolve({"top_p": 0.5}, {}).sampling.temperature == 0


@pytest.mark.parametrize(("stored", "count"), [({"max_new_tokens": 3}, 3), ({"max_length": 6}, 4), ({}, 10)])
def test_the_length_follows_the_checkpoint(stored, count):
    model = build()
    model.generation_config.update(**stored)
    assert len(fw.load(model, device=DEVICE, max_context=12).generate([1, 2]).token_ids) == count
