"""`sync_weights`, for each way that weights are held."""

import copy
import gc
import re
import runpy
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import gguf_models
import mtp_model
import pytest
import torch
from adapters import IDS, adapt, assert_differ, assert_runs_as, logits, peft, train
from models import MOE_FAMILIES, SMALLEST, build, byte_tokenizer, live_pages, token_ids
from support import DEVICE, GPU, ROOT

import fusewright as fw
from fusewright.llm.backends.reference import prepack

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")


@pytest.fixture(autouse=True)
def on_the_reference_path(request):
    with fw.backend("auto" if request.node.get_closest_marker("webgpu") else "reference"):
        yield


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A CPU then keeps its matrices as they are stored, and so writes in place."""
    monkeypatch.setattr(prepack.Prepacker, "keeps_packed", lambda self: True)


def load(source, **options):
    return fw.load(source, device=DEVICE, **options)


def test_graphs_see_the_new_weights(as_on_a_gpu, path):
    model = adapt(build())
    before, engine = logits(llm := load(model)), llm._frontend.engine()
    train(model, 2)
    assert torch.equal(logits(llm), before)  # it is a copy
    llm.sync_weights()
    assert_runs_as(llm, model)
    assert llm._frontend.engine() is engine and llm.backend == path


@pytest.mark.parametrize("settings", [SMALLEST, MOE_FAMILIES["qwen3_moe"]], ids=["dense", "experts"])
@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "int4"}], ids=str)
@pytest.mark.parametrize("prepare", [adapt, copy.deepcopy])
def test_it_gives_what_loading_again_would(as_on_a_gpu, settings, options, prepare):
    model = prepare(build(settings))
    before, engine = logits(llm := load(model, **options)), llm._frontend.engine()
    train(model, 2)
    llm.sync_weights()
    assert torch.equal(after := logits(llm), logits(load(model, **options))) and not torch.equal(
        after, before
    )
    assert llm._frontend.engine() is engine


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("webgpu", marks=[pytest.mark.webgpu, pytest.mark.slow])]
)
def test_prepacked_and_uploaded_weights_are_replaced(device, monkeypatch):
    monkeypatch.setattr(prepack, "MIN_FLOAT16_WEIGHTS", 0)
    model = adapt(build(dtype=torch.float16), target_modules=["embed_tokens", "q_proj", "up_proj"])
    llm = fw.load(model, device=device, tokenizer=byte_tokenizer())
    (chat := llm.chat()).send("Hi", max_new_tokens=2)
    before, old = logits(llm), weakref.ref(llm._frontend.engine())
    llm.sync_weights(train(model, 2))
    assert_runs_as(llm, model.float(), atol=2e-2)
    assert (logits(llm) - before).abs().max() > 0.1
    gc.collect()
    assert old() is None and chat.send("More", max_new_tokens=1).cached_tokens == 0


def test_a_shared_model_is_never_written_to():
    first, second = build(), train(build())
    llm, before = load(first), copy.deepcopy(first.state_dict())
    llm.sync_weights(second)
    assert_differ(first, second)
    assert_runs_as(llm, second)
    torch.testing.assert_close(first.state_dict(), before, rtol=0, atol=0)

    adapted = train(peft.get_peft_model(second, peft.LoraConfig(target_modules=["up_proj"])))
    before = copy.deepcopy(adapted.state_dict())
    llm.sync_weights()
    assert_runs_as(llm, adapted)
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)


def test_a_head_may_come_apart_from_the_embedding(as_on_a_gpu):
    model = adapt(build(SMALLEST | {"tie_word_embeddings": True}), modules_to_save=["lm_head"])
    with model.disable_adapter():
        tied_bytes = (llm := load(model)).weight_bytes
    llm.sync_weights()
    assert_runs_as(llm, model)
    assert llm.weight_bytes > tied_bytes


@pytest.mark.parametrize("prepare", [adapt, copy.deepcopy], ids=["copied", "shared"])
def test_cached_kv_is_dropped(as_on_a_gpu, prepare):
    llm, prompt = (
        load(model := prepare(build()), prefix_caching=True, tokenizer=byte_tokenizer()),
        token_ids(140),
    )
    assert [llm.generate(prompt, max_new_tokens=1).cached_tokens for _ in "12"] == [0, 128]
    llm.sync_weights(model)
    assert live_pages(llm) == 0 and llm.generate(prompt, max_new_tokens=1).cached_tokens == 0
    chat = llm.chat()
    assert [chat.send("Hi", max_new_tokens=1).cached_tokens > 0 for _ in "12"] == [False, True]
    llm.sync_weights()
    assert chat.send("Hi", max_new_tokens=1).cached_tokens == 0


def test_a_call_under_way_ends_and_leaves_no_stale_kv(as_on_a_gpu):
    model, prompt = adapt(build()), token_ids(126)
    llm = load(model, prefix_caching=True, tokenizer=byte_tokenizer())
    next(deltas := (stream := llm.stream(prompt, max_new_tokens=12, ignore_eos=True)).deltas())
    llm.sync_weights(train(model, 2))
    list(deltas)
    assert len(answer := stream.completion.token_ids) == 12
    assert llm.generate(prompt + answer, max_new_tokens=1).cached_tokens == 0


def test_no_step_sees_half_of_an_update(as_on_a_gpu):
    models = [adapt(build()), train(adapt(build()), 2)]
    expected = [load(model).logits([7]) for model in models]
    llm = load(models[0], continuous_batching=True)

    def probe(_):
        with fw.backend("reference"):
            return llm.logits([7])

    with ThreadPoolExecutor(1) as pool:
        results = pool.map(probe, range(60))
        for turn in range(20):
            llm.sync_weights(models[turn % 2])
    assert all(any(torch.allclose(got, each, rtol=0, atol=1e-4) for each in expected) for got in results)


@pytest.mark.gpu
def test_it_is_ordered_with_the_callers_stream():
    model = adapt(build())
    trained, llm = train(copy.deepcopy(model), 2), load(model)
    llm.sync_weights()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(2 * 10**8)
        for ours, theirs in zip(model.parameters(), trained.parameters(), strict=True):
            ours.copy_(theirs)
        llm.sync_weights()
        for parameter in model.parameters():
            parameter.zero_()
    torch.cuda.synchronize()
    assert_runs_as(llm, trained)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_failure_leaves_the_model_as_it_was(in_place, request):
    if in_place:
        request.getfixturevalue("as_on_a_gpu")
    before = logits(llm := load(adapt(build()), quantize="int8"))
    diverged, offloaded = train(adapt(build()), 2), train(build())
    diverged.base_model.model.model.layers[0].mlp.down_proj.lora_B["default"].weight.data[-1] = torch.nan
    offloaded.model.layers[0].mlp.down_proj.to("meta")
    for model, error, message in (
        (diverged, ValueError, "down_proj.weight must be finite"),
        (offloaded, ValueError, "down_proj.weight has no values"),
        (build(SMALLEST | {"vocab_size": 300}), ValueError, "architecture .* vocab_size 300, not 260"),
        (build(SMALLEST | {"intermediate_size": 64}), ValueError, "architecture .* other layers"),
        (diverged.state_dict(), TypeError, "a transformers or PEFT model"),
    ):
        with pytest.raises(error, match=message):
            llm.sync_weights(model)
        assert torch.equal(logits(llm), before)


def test_it_needs_a_model_and_keeps_none_alive(tmp_path):
    (model := build()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="came from files"):
        (llm := load(tmp_path)).sync_weights()
    llm.sync_weights(train(model))
    assert_runs_as(llm, model)
    gguf_models.write(tmp_path / "model.gguf", build(SMALLEST | {"intermediate_size": 64}), "Q8_0")
    with pytest.raises(ValueError, match="quantised checkpoint"):
        load(tmp_path / "model.gguf").sync_weights(model)
    del model
    gc.collect()
    with pytest.raises(ValueError, match="has been freed"):
        llm.sync_weights()


def test_the_stored_mtp_head_goes_on_drafting(as_on_a_gpu):
    llm, model = load(mtp_model.TRAINED, speculate="mtp", dtype="float32"), build(mtp_model.SETTINGS)
    engine = llm._frontend.engine()
    llm.sync_weights(model)
    assert llm._frontend.engine() is engine and engine.loop.runner.model.mtp is not None
    torch.testing.assert_close(llm.logits([1, 2, 3]), load(model).logits([1, 2, 3]), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_example_raises_its_reward(tmp_path, monkeypatch, capsys):
    build().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    flags = ["--model", tmp_path, "--steps", 40, "--lr", 1e-2, "--save", tmp_path / "adapter"]
    monkeypatch.setattr(sys, "argv", ["grpo.py", *map(str, flags)])
    runpy.run_path(str(ROOT / "examples" / "grpo.py"), run_name="__main__")
    steps = re.findall(r"reward (\S+), gap (\S+),", capsys.readouterr().out)
    rewards, gaps = torch.tensor([list(map(float, step)) for step in steps]).T
    print(rewards, gaps)
    assert rewards[-10:].mean() > 1.5 * rewards[:5].mean()
    assert gaps.max() < (0.05 if GPU else 1e-4)  # or the rollouts came from stale weights
    assert load(tmp_path / "adapter").generate(IDS, max_new_tokens=1).token_ids
