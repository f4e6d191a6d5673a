"""Generation on both paths: tokens, ends, batches, seeds, and surviving trouble."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import (
    FAMILIES,
    SMALLEST,
    build,
    live_pages,
    load,
    small_chunks,
    their_logits,
    their_tokens,
    token_ids,
)
from support import DEVICE, GPU, kernels

import fusewright as fw
from fusewright.bench.shapes import SHAPES, random_model
from fusewright.llm.backends import paged_kv
from fusewright.llm.backends.reference.steps import TorchSteps

NEW = 40 if GPU else 4
PROMPT = token_ids(5)


@pytest.mark.parametrize("penalty", [1.0, 1.8, 0.3])
def test_greedy_tokens_are_those_of_transformers(penalty, path):
    model, llm = load()
    prompt = token_ids(90)
    completion = llm.generate(prompt, max_new_tokens=NEW, repetition_penalty=penalty)
    assert completion.token_ids == their_tokens(model, prompt, NEW, repetition_penalty=penalty)
    assert completion.text == llm.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
    assert (completion.finish_reason, llm.backend) == ("length", path)


def test_an_end_token_is_kept_in_the_ids_and_left_out_of_the_text(path):
    model = build()
    expected = their_tokens(model, PROMPT, 3)
    model.generation_config.eos_token_id = [259, expected[1]]
    llm = fw.load(model, device=DEVICE, tokenizer=load()[1].tokenizer)
    assert llm.generate(PROMPT) == fw.Completion(llm.tokenizer.decode(expected[:1]), expected[:2], "stop")
    assert llm.generate(PROMPT, ignore_eos=True, max_new_tokens=3).token_ids == expected


def test_the_context_ends_generation(path):
    model, llm = load(max_context=7)
    assert llm.generate(PROMPT).token_ids == their_tokens(model, PROMPT, 2)
    assert (
        llm.generate(token_ids(7))
        == llm.generate(PROMPT, max_new_tokens=0)
        == fw.Completion("", [], "length")
    )


def test_the_kv_cache_grows_while_decoding(path, monkeypatch):
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", 16)
    (model, llm), prompt = load(), token_ids(14)
    assert llm.generate(prompt, max_new_tokens=NEW + 2).token_ids == their_tokens(model, prompt, NEW + 2)


def test_a_batch_with_different_lengths_and_ends_queues_for_rows(path, monkeypatch):
    max_batch = 2 if path == "triton" and not GPU else 20
    small_chunks(monkeypatch, 16)
    model = build(FAMILIES["qwen3"] if GPU else SMALLEST)
    prompts = [token_ids(1 + i * 11 % 30, seed=i) for i in range(max_batch * 2 + 1)]
    model.generation_config.eos_token_id = [their_tokens(model, prompts[i], i + 1)[-1] for i in (0, 1)]
    llm = fw.load(model, device=DEVICE, max_context=50, max_batch=max_batch)
    completions = llm.generate_batch(prompts, max_new_tokens=NEW, repetition_penalty=1.3)
    expected = [their_tokens(model, p, min(NEW, 50 - len(p)), repetition_penalty=1.3) for p in prompts]
    assert [completion.token_ids for completion in completions] == expected
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    assert llm.generate_batch([]) == []


def test_the_seed_decides_the_text(path):
    _, llm = load()

    def tokens(**options):
        return llm.generate(PROMPT, max_new_tokens=3, temperature=1.5, **options).token_ids

    assert tokens(seed=1) == tokens(seed=1) != tokens(seed=2)
    first, second = llm.generate_batch([PROMPT] * 2, max_new_tokens=3, temperature=1.5, seed=1)
    assert first.token_ids == tokens(seed=1) != second.token_ids


def test_without_a_seed_it_follows_torch():
    _, llm = load()
    texts = []
    for seed in (5, None, 5):
        if seed:
            torch.manual_seed(seed)
        texts.append(llm.generate(PROMPT, max_new_tokens=8, temperature=1.0).token_ids)
    assert texts[0] == texts[2] != texts[1]


def test_every_step_draws_afresh_from_the_filtered_distribution(path):
    model = build()
    model.model.embed_tokens.weight.data[:] = model.model.embed_tokens.weight.data[0]  # every step is alike
    llm, count = fw.load(model, device=DEVICE), 12 if path == "triton" and not GPU else 1000
    drawn = torch.tensor(
        llm.generate([0], max_new_tokens=count, temperature=0.2, top_k=4, top_p=0.85, seed=0).token_ids
    )
    values, ids = (their_logits(model, [0])[0] / 0.2).topk(4)
    p = values.softmax(0)
    p = p * (p.cumsum(0) - p < 0.85)
    p, shares = p / p.sum(), (drawn[:, None] == ids).double().mean(0)
    assert len(drawn.unique()) > 1 and shares.sum().item() == pytest.approx(1)
    assert ((shares - p).abs() <= 4 * (p * (1 - p) / count).sqrt()).all()


def test_streams_interleave_and_may_be_abandoned(path):
    model, llm = load()
    first, second = llm.stream(PROMPT, max_new_tokens=NEW), llm.stream([9], max_new_tokens=500)
    opening = next(first)
    next(second)
    assert first.completion is None
    assert llm.generate([7], max_new_tokens=2).token_ids == their_tokens(model, [7], 2)
    assert opening + "".join(first) == first.completion.text
    assert first.completion.token_ids == their_tokens(model, PROMPT, NEW)
    assert live_pages(llm) == 1
    del second
    assert live_pages(llm) == 0
    assert llm.generate([7], max_new_tokens=2).token_ids == their_tokens(model, [7], 2)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (torch.OutOfMemoryError("CUDA out of memory"), MemoryError)],
)
def test_the_model_works_after_a_failed_step(raised, seen, path, monkeypatch):
    (model, llm), calls = load(), []
    runner = llm._frontend.engine().loop.runner
    decode = runner.decode

    def failing(items, build_masks):
        calls.append(len(items))
        if len(calls) == 3:
            raise raised
        return decode(items, build_masks)

    monkeypatch.setattr(runner, "decode", failing)
    with pytest.raises(seen):
        llm.generate_batch([token_ids(30), PROMPT], max_new_tokens=50)
    assert live_pages(llm) == 0
    completions = llm.generate_batch([[3], [4]], max_new_tokens=2)
    assert [c.token_ids for c in completions] == [their_tokens(model, [token], 2) for token in (3, 4)]


def test_threads_share_a_model(path):
    model, llm = load()
    prompts = [token_ids(2 + i, seed=i) for i in range(12 if GPU else 2)]

    def work(prompt):
        with fw.backend(path):
            return llm.generate(prompt, max_new_tokens=NEW).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, prompts)) == [their_tokens(model, prompt, NEW) for prompt in prompts]


def test_the_callers_autocast_does_not_reach_the_model(path):
    _, llm = load()
    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        inside = llm.logits(PROMPT, prefill=4)
    assert torch.equal(inside, llm.logits(PROMPT, prefill=4)) and not inside.is_inference()


def test_a_chat_reads_only_what_is_new(path, monkeypatch):
    _, llm = load()
    chat, read = llm.chat(system="Be brief."), []
    chat.send("Hello there", max_new_tokens=2)
    with chat.stream("This one is dropped") as dropped:
        next(dropped)
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant"]

    embed = TorchSteps.embed
    with monkeypatch.context() as patch:
        patch.setattr(TorchSteps, "embed", lambda steps: read.append(len(steps.tokens)) or embed(steps))
        answer = chat.send("Go on", max_new_tokens=2)
    assert answer == llm.generate(chat.messages[:-1], max_new_tokens=2)
    assert 0 < read[0] < 20

    chat.messages[0] = {"role": "system", "content": "Be long!!"}
    assert chat.send("More", max_new_tokens=2) == llm.generate(chat.messages[:-1], max_new_tokens=2)


@pytest.mark.kernels
def test_a_layer_is_a_handful_of_launches():
    _, llm = load(FAMILIES["qwen3"])
    with kernels("next_token_kernel") as names:
        llm.generate([1], max_new_tokens=1)
    assert len(names) == (2 * 6 + 4) * (2 if GPU else 1)  # a GPU runs the step once, and then captures it


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 16, 40])
@pytest.mark.parametrize("name", ["qwen2.5-1.5b", "llama-3.2-1b", "smollm2-135m"])
def test_a_bfloat16_batch_picks_the_best_tokens(name, rows):
    model = random_model({**SHAPES[name], "num_hidden_layers": 2, "vocab_size": 5000}, torch.bfloat16, DEVICE)
    prompts = [token_ids(1 + 700 * i % 1500, seed=i) for i in range(rows)]
    with kernels("skinny_gemm_kernel" if rows <= 16 else "batched_gemm_kernel"):
        completions = fw.load(model).generate_batch(prompts, max_new_tokens=300)
    model.float()
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = their_logits(model, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
        chosen = logits.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.1  # the logits spread by 1, and bfloat16 errs by 0.03


@pytest.mark.gpu
def test_requests_leave_no_memory_behind():
    _, llm = load()
    allocated = []
    for length in (5, 900, 5):
        first = llm.generate(token_ids(length), max_new_tokens=50)
        gc.collect()
        allocated.append((torch.cuda.memory_allocated(), first))
    assert allocated[0] == allocated[2] and allocated[1][0] == allocated[0][0]
