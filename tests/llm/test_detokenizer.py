"""Streamed text, whole text and the tokenizer's own decoding agree."""

import random

import pytest
from gguf import TokenType
from gguf_models import byte_level, sentence_piece

from fusewright.llm.loader.gguf.tokenizer import build_tokenizer
from fusewright.llm.text.detokenizer import IncrementalDetokenizer
from fusewright.llm.text.tokenizer import Tokenizer

FRAGMENTS = ["a", "b", " a", " ab", "ok", " ", "  ", "\n", "é", "界", "🙂", "新世界", "<s>", "</s>", "Küche"]
BROKEN = "\N{REPLACEMENT CHARACTER}"


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request):
    extra = {"Küche": TokenType.USER_DEFINED}
    if request.param == "byte-fallback":
        return Tokenizer(build_tokenizer(sentence_piece(extra=extra)))
    # The last two merges make tokens that end and begin inside a character.
    return Tokenizer(build_tokenizer(byte_level([("o", "k"), ("Ġ", "ð"), ("Ĥ", "a")], extra)))


def draw(rng, tokenizer, fragments):
    return tokenizer.encode("".join(rng.choices(FRAGMENTS, k=fragments)))


def chunked(tokenizer, tokens, sizes, stop=(), prompt=(), skip=True):
    """The text, and whether a stop string ended it."""
    detokenizer, start = IncrementalDetokenizer(tokenizer, stop, prompt, skip), 0
    while start < len(tokens):
        before, size = detokenizer.text, sizes()
        detokenizer.extend(tokens[start : start + size], last=False)
        assert detokenizer.text.startswith(before)
        start += size
    detokenizer.extend([], last=True)
    return detokenizer.text, detokenizer.stop_string is not None


def at_every_chunking(rng, tokenizer, tokens, **settings):
    results = {
        chunked(tokenizer, tokens, sizes, **settings)
        for sizes in (lambda: 1, lambda: rng.randint(1, 7), lambda: len(tokens))
    }
    assert len(results) == 1, (tokens, settings)
    return results.pop()


@pytest.mark.parametrize("skip", [True, False])
def test_an_answer_is_what_it_adds_to_the_prompts_text(tokenizer, skip):
    rng = random.Random(0)
    for _ in range(300):
        tokens = draw(rng, tokenizer, rng.randint(1, 25))
        cut = rng.randint(0, len(tokens))  # perhaps inside a character, which then belongs to the answer
        texts = (tokenizer.decode(tokens[:end], skip) for end in range(cut, -1, -1))
        known = next(text for text in texts if BROKEN not in text)
        if (partial := tokenizer.decode(tokens[:cut], skip).rstrip(BROKEN)).startswith(known):
            known = partial
        text, _ = at_every_chunking(rng, tokenizer, tokens[cut:], prompt=tokens[:cut], skip=skip)
        assert known + text == tokenizer.decode(tokens, skip), (tokens, cut)


@pytest.mark.parametrize("skip", [True, False])
def test_stray_bytes_and_unknown_ids_decode_as_the_tokenizer_has_them(tokenizer, skip):
    rng = random.Random(1)
    for _ in range(300):
        prompt, tokens = draw(rng, tokenizer, rng.randint(0, 4)), draw(rng, tokenizer, 12)
        for _ in range(rng.randint(1, 8)):
            tokens.insert(rng.randint(0, len(tokens)), rng.randrange(len(tokenizer.inner) + 20))
        text, _ = at_every_chunking(rng, tokenizer, tokens, prompt=prompt, skip=skip)
        known, whole = tokenizer.decode(prompt, skip), tokenizer.decode(prompt + tokens, skip)
        assert text == (whole[len(known) :] if whole.startswith(known) else tokenizer.decode(tokens, skip))


@pytest.mark.parametrize("skip", [True, False])
def test_the_engine_and_the_caller_stop_at_the_same_place(tokenizer, skip):
    rng, num_stopped = random.Random(2), 0
    for _ in range(300):
        tokens = tokenizer.encode("a") + draw(rng, tokenizer, 20)
        sources = [tokenizer.decode(tokens, rng.random() < 0.5) + "xyz" for _ in range(rng.randint(1, 3))]
        stop = [text[(at := rng.randrange(len(text))) : at + rng.randint(1, 7)] for text in sources]
        ends = [
            end
            for end in range(len(tokens) + 1)
            if any(s in tokenizer.decode(tokens[:end], view) for s in stop for view in {skip, False})
        ]
        engine = IncrementalDetokenizer(tokenizer, stop, (), skip)
        count = 0
        while count < len(tokens) and engine.stop_string is None:
            engine.extend([tokens[count]], last=False)
            count += 1
        assert count == min(ends, default=len(tokens)), (tokens, stop)
        text, stopped = at_every_chunking(rng, tokenizer, tokens[:count], stop=stop, skip=skip)
        assert stopped == bool(ends) and not any(s in text for s in stop)
        assert text == (engine.text if stopped else tokenizer.decode(tokens, skip))
        assert tokenizer.decode(tokens, skip).startswith(text)
        num_stopped += stopped
    assert num_stopped > 150


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<s>", "ab"), ("b<s>", "a"), ("s>", "ab"), ("b<s>b", "a"), ("bb", "a"), ("</s>", "abba")],
)
def test_a_stop_string_sees_a_skipped_token_and_sees_past_it(tokenizer, stop, text):
    tokens = tokenizer.inner.convert_tokens_to_ids(["a", "b", "<s>", "b", "a"])
    assert at_every_chunking(random.Random(0), tokenizer, tokens, stop=[stop]) == (text, text != "abba")


@pytest.mark.parametrize("stop", [(), ("never",)])
def test_the_work_is_linear(tokenizer, monkeypatch, stop):
    tokens, decoded, decode = tokenizer.encode("a 🙂 ab " * 200), [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, skip: decoded.append(len(ids)) or decode(ids, skip))
    chunked(tokenizer, tokens, lambda: len(tokens), stop, tokens)
    assert len(tokens) <= sum(decoded) < len(tokens) + 100
    decoded.clear()
    chunked(tokenizer, tokens, lambda: 1, stop, tokens)
    assert max(decoded) < 40
