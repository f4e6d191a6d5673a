"""Completions and chat turns against transformers."""

import pytest
import torch
from models import byte_tokenizer, their_logits, token_ids

NEW = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
# As reasoning models have it: the generation prompt opens a thought, which the finished turn leaves out.
REWRITING = byte_tokenizer().chat_template.replace("<assistant>{% endif", "<assistant>hm{% endif")
ASCII = {token: 100 for token in byte_tokenizer().encode("abcdefgh", add_special_tokens=False)}


def assert_as_alone(model, prompt, done, bias={}):  # noqa: B006
    """Against transformers, with no cache: each token comes from a whole pass over those before it."""
    for index, (token, logprob) in enumerate(zip(done.token_ids, done.logprobs, strict=True)):
        exact = their_logits(model, prompt + done.token_ids[:index])[-1].log_softmax(0)
        assert logprob == pytest.approx(exact[token].item(), abs=2e-4)
        exact[list(bias)] += torch.tensor(list(bias.values()))
        assert token == exact.argmax()


def send(model, llm, chat, message, **options):
    """Returns the prompt's length and the completion."""
    prompt = llm.tokenizer.apply_chat_template(
        [*chat.messages, {"role": "user", "content": message}], add_generation_prompt=True, return_dict=False
    )
    done = chat.send(message, **{**NEW, "logit_bias": ASCII, **options})
    assert_as_alone(model, prompt, done, ASCII)
    return len(prompt), done


def assert_longrope_switches(model, llm):
    """In a batch and in a chat, on either side of an original context of 32."""
    prompts = [token_ids(length) for length in (20, 40, 30, 32, 33)]
    for prompt, done in zip(prompts, llm.generate_batch(prompts, **NEW), strict=True):
        assert_as_alone(model, prompt, done)
    chat = llm.chat()
    turns = [send(model, llm, chat, question) for question in ("A", "B" * 20, "C")]
    assert [done.cached_tokens for _, done in turns] == [0, 0, turns[1][0] + 5]


def end_answers_after(llm, count):
    """As an end token would, so that the steps after it have been queued."""
    request = llm._frontend.request

    def ending_early(*args):
        made = request(*args)
        made.stop_checker = lambda _: len(made.output_tokens) == count
        return made

    llm._frontend.request = ending_early
