"""A long mix of requests on one loaded model."""

import gc
import random

import pytest
import torch
from models import FAMILIES, SMALLEST, byte_tokenizer, live_pages, token_ids
from support import DEVICE, GPU

import fusewright as fw
from fusewright.bench.shapes import random_model

ROUND = 100  # requests


def one(llm, draw, longest, **options):
    assert (
        len(llm.generate(token_ids(draw.randint(1, longest)), **options).token_ids)
        == options["max_new_tokens"]
    )


def batch(llm, draw, longest, **options):
    prompts = [
        token_ids(draw.randint(1, longest // 4)) for _ in range(draw.choice([2, 3, 80] if GPU else [2]))
    ]
    assert {len(done.token_ids) for done in llm.generate_batch(prompts, **options)} == {
        options["max_new_tokens"]
    }


def abandoned(llm, draw, longest, **options):
    stream = llm.stream("é" * draw.randint(1, longest // 2), **options | {"max_new_tokens": 50})
    next(stream)
    if draw.random() < 0.5:
        stream.close()


def chat(llm, draw, longest, **options):
    conversation = llm.chat()
    for text in ("one", "two"):
        conversation.send(text, **options)
    assert len(conversation.messages) == 4


def refused(llm, draw, longest, **options):
    prompt, wrong = draw.choice([([1] * 2000, {}), ([10**6], {}), ([], {}), ([1], {"top_p": 2})])
    with pytest.raises(ValueError):
        llm.generate_batch([[1, 2], prompt], **options | wrong)


def bytes_held(llm):
    live_pages(llm)  # waits for the engine to see the abandoned streams
    gc.collect()
    if llm.backend == "webgpu":
        return llm._frontend.model.model.engine.reserved_bytes
    if GPU:
        return torch.cuda.memory_allocated()
    return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor and x.is_inference())


@pytest.mark.parametrize("device", [DEVICE.type, pytest.param("webgpu", marks=pytest.mark.webgpu)])
def test_memory_stays_flat_and_the_first_answer_comes_again(device):
    """1,000 calls on a GPU, of over 5,000 requests, and 200 shorter ones without."""
    settings, rounds, longest, most = (FAMILIES["qwen3"], 10, 900, 60) if GPU else (SMALLEST, 2, 12, 3)
    llm = fw.load(random_model(settings, torch.float32, "cpu"), device=device, tokenizer=byte_tokenizer())
    assert llm.backend == {"cuda": "triton", "cpu": "reference"}.get(device, device)

    def first():
        return llm.generate("Hello", max_new_tokens=30, temperature=1.0, repetition_penalty=1.2, seed=1)

    answer, held = first(), []
    for number in range(rounds):
        kinds, draw = random.Random(0), random.Random(number)  # so every round needs the same runners
        for _ in range(ROUND):
            options = draw.choice([{}, {"temperature": 0.9, "top_p": 0.9}, {"repetition_penalty": 1.5}])
            request = kinds.choice([one, one, batch, abandoned, chat, refused])
            request(llm, draw, longest, max_new_tokens=draw.randint(1, most), ignore_eos=True, **options)
        held.append(bytes_held(llm))
    assert first() == answer
    # WebGPU's figure includes idle buffers, whose sizes follow the lengths that came.
    assert held[-1] <= held[len(held) // 2 - 1] * (1.25 if device == "webgpu" else 1), held
