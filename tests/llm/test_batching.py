"""Many requests at once: large batches, the paged KV cache, prefix reuse and continuous batching."""

import random
import threading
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
from support import DEVICE, DTYPES, GPU, kernels

import fusewright as fw
from fusewright.bench.shapes import SHAPES, random_model
from fusewright.llm.backends import paged_kv
from fusewright.llm.engine.scheduler import Scheduler
from fusewright.llm.loader import memory
from fusewright.testing import Difference

PAGE = 16


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", PAGE)


def gib(pages, settings=SMALLEST):
    """For a model in float32 whose layers all have one window."""
    head_dim = settings["hidden_size"] // settings["num_attention_heads"]
    return (
        pages
        * PAGE
        * settings["num_hidden_layers"]
        * 2
        * settings["num_key_value_heads"]
        * head_dim
        * 4
        / 2**30
    )


def prefilled(llm, monkeypatch):
    """A list that grows by the length of each prefill item."""
    runner, counts = llm._frontend.engine().loop.runner, []
    prefill = runner.prefill
    monkeypatch.setattr(
        runner, "prefill", lambda items: (counts.extend(item.count for item in items), prefill(items))
    )
    return counts


def assert_near_best(model, prompts, completions, tolerance):
    """Each token's log-probability is transformers', and it is the likeliest but for rounding."""
    for prompt, done in zip(prompts, completions, strict=True):
        exact = their_logits(model, prompt + done.token_ids[:-1])[len(prompt) - 1 :].log_softmax(1)
        chosen = exact.gather(1, torch.tensor(done.token_ids)[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(done.logprobs), chosen, rtol=0, atol=tolerance)
        assert (exact.amax(1) - chosen).max() <= 2 * tolerance


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.float16, 2e-2)], ids=str)
def test_a_batch_of_over_16_rows(dtype, tolerance):
    settings = {
        **FAMILIES["llama-biased"],
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "intermediate_size": 520,
    }
    model, prompts = build(settings, dtype), [token_ids(1 + i % 3, seed=i) for i in range(17)]
    with kernels("batched_gemm_kernel", "add_norm_kernel"):
        done = fw.load(model, device=DEVICE, dtype=dtype).generate_batch(
            prompts, max_new_tokens=9 if GPU else 1, logprobs=0
        )
    assert_near_best(model.float(), prompts, done, tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES if GPU else DTYPES[:1], ids=str)
@pytest.mark.parametrize("formats", [("int4", "int8"), ("int8", None), (None, None)], ids=str)
@pytest.mark.parametrize("rows", [32, 64, 128, 256] if GPU else [32])
def test_the_batched_gemm(rows, formats, dtype):
    from fusewright.llm.backends.cuda import batched_gemm
    from fusewright.llm.models.weights import MLP, Linear
    from fusewright.runtime.target import target_of

    x, out = (
        torch.randn(rows, 200, device=DEVICE, dtype=dtype),
        torch.empty(rows, 70, device=DEVICE, dtype=dtype),
    )
    dense = [torch.randn(70, 200, device=DEVICE, dtype=dtype) / 14 for _ in formats]
    weights = [
        w if format is None else fw.quantize(w, format) for w, format in zip(dense, formats, strict=True)
    ]
    with kernels("batched_gemm_kernel"):
        batched_gemm.gate_up(x, MLP(None, *map(Linear, weights), None, "silu"), out, target_of(DEVICE))
    values = [w if isinstance(w, torch.Tensor) else fw.dequantize(w, dtype) for w in weights]
    with fw.backend("reference"):
        plain, exact = (
            fw.gate_up_swiglu(*[t.to(wide) for t in (x, *values)]) for wide in (dtype, torch.float64)
        )
    assert (difference := Difference.between("out", out, plain, exact)).ok, difference


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_256_rows_of_very_different_lengths_shrink_through_every_bucket(quantize):
    settings = {**SHAPES["qwen2.5-1.5b"], "num_hidden_layers": 2, "vocab_size": 5000}
    model = random_model(settings, torch.bfloat16, DEVICE)
    prompts = [token_ids(6000 if i == 0 else 1 + 37 * i % 300, seed=i) for i in range(260)]
    lengths = [{"max_new_tokens": 80 - 8 * i.bit_length()} for i in range(260)]
    with kernels("batched_gemm_kernel", "merge_splits_kernel"):
        llm = fw.load(model, quantize=quantize)
        done = llm.generate_batch(prompts, per_prompt=lengths, logprobs=0)
    assert all(llm._frontend.engine().loop.runner.num_launches(2**power) for power in range(9))
    with fw.backend("reference"):
        exact = fw.load(model, dtype="float32", quantize=quantize)
        scores = exact.score([prompt + one.token_ids for prompt, one in zip(prompts, done, strict=True)])
    for one, expected in zip(done, scores, strict=True):
        assert one.logprobs == pytest.approx(expected[-len(one.logprobs) :], abs=0.1)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [2, 17])
def test_a_long_row_is_split_among_short_ones(rows, small_pages, monkeypatch):
    from fusewright.llm.backends.cuda import decode_attention

    monkeypatch.setattr(decode_attention, "LONG_ROW", 20)
    monkeypatch.setattr(decode_attention, "LONG_SPLITS", 4)
    (model, llm), prompts = load(), [token_ids(140), *[[i] for i in range(rows - 1)]]
    with kernels("merge_splits_kernel"):
        done = llm.generate_batch(prompts, max_new_tokens=1, logprobs=0)
    assert_near_best(model, prompts, done, 3e-5)


@pytest.mark.kernels
def test_long_fresh_prompts_take_the_attention_op(monkeypatch):
    from fusewright.llm.backends.cuda import prefill

    monkeypatch.setattr(prefill, "MIN_UNPAGED_TOKENS", 20)
    (model, llm), prompts = load(FAMILIES["qwen2-windowed"]), [token_ids(30), token_ids(5, seed=1)]
    with kernels("attention_kernel") as names:
        done = llm.generate_batch(prompts, max_new_tokens=1, logprobs=0)
    assert "paged_attention_kernel" not in names
    assert_near_best(model, prompts, done, 3e-5)


def test_a_shared_prefix_is_computed_once_in_a_batch(path, small_pages, monkeypatch):
    model, llm = load(FAMILIES["qwen2-windowed"])
    prompts, counts = [token_ids(35) + [i] * i for i in range(3)], prefilled(llm, monkeypatch)
    done = llm.generate_batch(prompts, max_new_tokens=2, logprobs=0)
    assert_near_best(model, prompts, done, 3e-5)
    assert [(one.prompt_tokens, one.cached_tokens, one.steps) for one in done] == [
        (35, 0, 2),
        (36, 32, 2),
        (37, 32, 2),
    ]
    assert counts == [34, 3, 4] and live_pages(llm) == 0
    assert llm.generate(prompts[0], max_new_tokens=1).cached_tokens == 0


def test_prefix_caching_reuses_prompts_and_answers(path, small_pages):
    model, llm = load(prefix_caching=True)
    first = llm.generate(prompt := token_ids(30), max_new_tokens=4)
    later = [prompt + first.token_ids + [1], [*prompt[:20], 2], [3, *prompt]]
    done = [llm.generate(each, max_new_tokens=2, logprobs=0) for each in later]
    assert [one.cached_tokens for one in done] == [32, 16, 0]
    assert_near_best(model, later, done, 3e-5)


@pytest.mark.parametrize("how", ["fused optimizer", "data", "one row"])
def test_training_the_shared_weights_drops_cached_kv(how, small_pages):
    model, llm = load(prefix_caching=True)
    chat = llm.chat(system="Be brief, and then be briefer.")
    chat.send("One", max_new_tokens=2)
    assert chat.send("Two", max_new_tokens=2).cached_tokens > 30
    if how == "fused optimizer":
        model(ids := torch.tensor([token_ids(9)], device=DEVICE), labels=ids).loss.backward()
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    elif how == "data":
        model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    else:
        with torch.no_grad():
            model.model.embed_tokens.weight[256] += 1
    answer = chat.send("Three", max_new_tokens=4)
    fresh = fw.load(model, device=DEVICE, tokenizer=llm.tokenizer)
    assert answer.cached_tokens == 0 and answer == fresh.generate(chat.messages[:-1], max_new_tokens=4)


def test_a_full_cache_preempts_and_changes_no_token(path, small_pages, monkeypatch):
    (model, roomy), new = load(), 40 if GPU or path == "reference" else 5
    llm = fw.load(model, device=DEVICE, cache_gib=gib(4 if new == 40 else 2))
    prompts, counts = [token_ids(14, seed=i) for i in range(2)], prefilled(llm, monkeypatch)
    options = {
        "max_new_tokens": new,
        "temperature": 1.0,
        "seed": 3,
        "frequency_penalty": 1.5,
        "repetition_penalty": 1.3,
    }
    assert [c.token_ids for c in llm.generate_batch(prompts, **options)] == [
        c.token_ids for c in roomy.generate_batch(prompts, **options)
    ]
    assert len(counts) > 2 and live_pages(llm) == 0


def test_windowed_layers_give_pages_back(path, small_pages):
    settings = {**SMALLEST, "model_type": "mistral", "sliding_window": 10}
    (model, llm), prompt = load(settings, cache_gib=gib(2)), token_ids(63)
    assert_near_best(model, [prompt], [llm.generate(prompt, max_new_tokens=4, logprobs=0)], 3e-5)


def test_what_could_never_fit_is_refused_at_once(small_pages):
    model, llm = load(cache_gib=gib(2))
    for prompt, new in ((token_ids(33), None), ([1], 33)):
        with pytest.raises(MemoryError, match=r"33 tokens, and cache_gib=\S+ holds 32"):
            llm.stream(prompt, max_new_tokens=new)
    with pytest.raises(MemoryError, match=r"prompt 1: .* holds 32"):
        llm.score([[1], token_ids(34)])
    assert llm.generate(token_ids(30)).token_ids == their_tokens(model, token_ids(30), 3)


def test_a_prompt_too_large_for_the_device_is_refused(monkeypatch):
    _, llm = load()
    monkeypatch.setattr(memory, "available", lambda device: 50_000)
    with pytest.raises(MemoryError, match="KV cache of 900 tokens"):
        llm.generate(token_ids(900))
    assert len(llm.generate([1], max_new_tokens=2).token_ids) == 2


def test_pages_are_taken_from_an_idle_chat_and_an_unread_stream(small_pages):
    model, llm = load(cache_gib=gib(3))
    chat, stream = llm.chat(), llm.stream(token_ids(20), max_new_tokens=20)
    chat.send("Hi", max_new_tokens=2)
    next(stream)
    assert llm.generate(token_ids(40), max_new_tokens=5).token_ids == their_tokens(model, token_ids(40), 5)
    assert list(stream) and stream.completion.token_ids == their_tokens(model, token_ids(20), 20)
    assert chat.send("Ho", max_new_tokens=2) == llm.generate(chat.messages[:-1], max_new_tokens=2)


@pytest.mark.parametrize("shared", [True, False])
def test_any_arrival_order_gives_the_tokens_of_each_alone(shared, small_pages, monkeypatch):
    small_chunks(monkeypatch, 24)
    settings, draw = FAMILIES["mistral"], random.Random(0)
    model, llm = load(
        settings,
        continuous_batching=shared,
        prefix_caching=True,
        cache_gib=gib(12, settings),
        max_batch=40 if GPU else 6,
    )
    prompts = [token_ids(draw.randint(1, 50), seed=i % 2) + [i] for i in range(100 if GPU else 16)]
    sizes, decode = [], (runner := llm._frontend.engine().loop.runner).decode
    monkeypatch.setattr(
        runner, "decode", lambda items, masks: sizes.append(len(items)) or decode(items, masks)
    )
    with ThreadPoolExecutor(len(prompts)) as pool:
        done = list(pool.map(lambda prompt: llm.generate(prompt, max_new_tokens=12).token_ids, prompts))
    assert done == [their_tokens(model, prompt, 12) for prompt in prompts]
    assert (max(sizes) > 1) == shared


def test_an_error_an_abort_and_a_slow_reader_harm_no_other_request(path, monkeypatch):
    model = build()
    model.model.embed_tokens.weight.data[255] = torch.nan
    model.lm_head.weight.data[255] = 0  # so that it is never generated
    llm = fw.load(model, device=DEVICE, tokenizer=load()[1].tokenizer, continuous_batching=True)
    new, everyone_is_in, step = 30 if GPU or path == "reference" else 3, threading.Event(), Scheduler.step

    def step_when_all_have_come(scheduler):
        if len(scheduler.waiting) == 4:
            everyone_is_in.set()
        return step(scheduler) if everyone_is_in.is_set() else []

    monkeypatch.setattr(Scheduler, "step", step_when_all_have_come)
    unread, dropped = llm.stream([1], max_new_tokens=new), llm.stream([2], max_new_tokens=900)
    poisoned, plain = llm.stream([3, 255], max_new_tokens=new), llm.stream([4], max_new_tokens=new)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(next, unread, ""), pool.submit(lambda: (next(dropped), dropped.close()))]
        failure, text = pool.submit(list, poisoned), pool.submit("".join, plain)
    assert isinstance(failure.exception(), FloatingPointError) and not any(job.exception() for job in jobs)
    assert text.result() == plain.completion.text and plain.completion.token_ids == their_tokens(
        model, [4], new
    )
    list(unread)
    assert unread.completion.token_ids == their_tokens(model, [1], new) and live_pages(llm) == 0


@pytest.mark.gpu
def test_nothing_compiles_or_is_captured_after_warmup(monkeypatch):
    import triton

    from fusewright.runtime import cuda_driver

    settings = {
        **SHAPES["smollm2-135m"],
        "num_hidden_layers": 1,
        "vocab_size": 777,
        "intermediate_size": 8192,
    }
    llm, late = fw.load(random_model(settings, torch.bfloat16, DEVICE)), []
    llm.warmup(max_batch=20)
    monkeypatch.setattr(cuda_driver, "capture", lambda _: late.append("a graph"))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **kwargs: late.append(kwargs["repr"])
    )
    for count, length in ((1, 1), (1, 17), (1, 1000), (1, 1025), (1, 9001), (3, 1500), (20, 50), (20, 700)):
        prompts = [token_ids(length + i, seed=i) for i in range(count)]
        llm.generate_batch(
            prompts, per_prompt=[{"max_new_tokens": 1 + i} for i in range(count)], temperature=1.0, logprobs=2
        )
    assert late == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_batch", 0),
        ("max_batch", 257),
        ("cache_gib", 0),
        ("cache_gib", "1"),
        ("continuous_batching", 1),
        ("prefix_caching", "no"),
    ],
)
def test_bad_engine_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"load: {name} must"):
        load(**{name: value})


def test_warmup_between_two_reads_of_a_stream_changes_nothing(path):
    _, llm = load()
    stream = llm.stream([1], max_new_tokens=4, logit_bias=dict.fromkeys(range(100, 260), -99))
    next(stream)
    llm.warmup(2)
    list(stream)
    assert stream.completion == llm.generate(
        [1], max_new_tokens=4, logit_bias=dict.fromkeys(range(100, 260), -99)
    )
    with pytest.raises(ValueError, match="warmup: max_batch must be from 1 to 256"):
        llm.warmup(0)
