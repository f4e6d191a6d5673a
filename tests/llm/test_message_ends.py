"""With their real templates, recurrent models read only what is new in a conversation."""

from itertools import pairwise

import pytest
import torch
from chat_models import object_of, recite, tokenizer, tool, using
from models import FAMILIES

import fusewright as fw
from fusewright.bench.shapes import random_model

TOOLS = [tool("look", object_of())]
CASES = {
    "qwen3_5": (
        "qwen3_5_think",
        "Hm.\n</think>\n\n",
        "<tool_call>\n<function=look>\n</function>\n</tool_call>",
    ),
    "lfm2": ("lfm2_2_5_v2", "<think>Hm.</think>", "<|tool_call_start|>[look()]<|tool_call_end|>"),
}


def load(family, **options):
    settings = {**FAMILIES[family], "vocab_size": len(tokenizer()), "max_position_embeddings": 4096}
    model = random_model(settings, torch.float32, "cpu")
    model.generation_config.eos_token_id = tokenizer().eos_token_id
    return fw.load(model, device="cpu", tokenizer=tokenizer(), **options)


@pytest.mark.parametrize("family", CASES)
def test_a_question_after_a_long_tool_loop_resumes_at_the_question_before(monkeypatch, family):
    (name, reasoning, call), llm = CASES[family], load(family)
    chat, options, turns = llm.chat("Be brief."), {"tools": TOOLS, **using(name)}, []
    result = {"role": "tool", "content": "Nothing."}
    for message, answer in [("Where?", call), *[(result, call)] * 3, (result, "Gone."), ("Why?", "So.")]:
        with monkeypatch.context() as patch:
            recite(patch, llm, reasoning + answer)
            turns.append(chat.send(message, **options))
    for before, after in pairwise(turns[:5]):
        assert after.cached_tokens == before.prompt_tokens + len(before.token_ids) - 1
    question = llm.encode(chat.messages[:2], tools=TOOLS, **using(name, add_generation_prompt=False))
    assert turns[-1].cached_tokens == len(question)  # from there on, the template has dropped the reasoning


@pytest.mark.parametrize("family", CASES)
def test_calls_share_a_system_prompt(family):
    llm, system = load(family, prefix_caching=True), {"role": "system", "content": "1" * 270}
    first, second = (
        llm.generate(
            [system, {"role": "user", "content": text * 200}], max_new_tokens=1, **using(CASES[family][0])
        )
        for text in "23"
    )
    assert (first.cached_tokens, second.cached_tokens) == (0, 256)
