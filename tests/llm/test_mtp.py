"""Drafts from a checkpoint's MTP head: they follow its formula, and they never change an answer."""

import copy
import json
import shutil
import sys
from itertools import repeat

import pytest
import torch
from answers import REWRITING, send
from drafts import SAMPLED, make_drafts_free
from gguf_models import find_tool, llama_quantize, run
from models import FAMILIES, build, byte_tokenizer, live_pages, small_chunks, token_ids
from mtp_model import TRAINED, draft_logits, save, texts
from published import publish
from safetensors.torch import load_file, save_file
from support import DEVICE, kernels

import fusewright as fw
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.llm.backends import mtp, paged_kv
from fusewright.llm.backends.reference import sampler
from fusewright.llm.engine.scheduler import Scheduler

RANDOM = FAMILIES["qwen3_5"]
MTP_KERNELS = ("mtp_inputs_kernel", "mtp_append_kernel")
# The interpreter takes seconds for each step, so without a GPU only a few tests run the kernels.
on_a_gpu_too = pytest.mark.parametrize(
    "path", ["reference", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def small_pages_of_nan(monkeypatch):
    empty = paged_kv.PagedKV._empty
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", 16)
    monkeypatch.setattr(paged_kv.PagedKV, "_empty", lambda *args: empty(*args).fill_(torch.nan))


@pytest.fixture
def proposals(monkeypatch):
    """Makes the head draft three tokens wherever they fit. Lists each text with its drafts."""
    seen, acceptance, propose = [], mtp.MTPDrafter.acceptance, mtp.MTPDrafter.propose

    def record(drafter, jobs):
        drafts = propose(drafter, jobs)
        seen.extend((list(job.request.tokens), each) for job, each in zip(jobs, drafts, strict=True))
        return drafts

    monkeypatch.setattr(mtp.MTPDrafter, "acceptance", lambda *args: repeat(1.0, 3 * any(acceptance(*args))))
    monkeypatch.setattr(mtp.MTPDrafter, "propose", record)
    return seen


@pytest.fixture(scope="module")
def model():
    return add_mtp_head(build(RANDOM))


def load(source, speculate="mtp", **options):
    llm = fw.load(source, device=DEVICE, speculate=speculate, **{"dtype": "float32", **options})
    if speculate is not None:
        make_drafts_free(llm)
    return llm


def prompts(count, length=16):
    return texts(count, length, torch.Generator().manual_seed(1)).tolist()


def assert_follow_the_formula(model, proposals):
    assert proposals
    for tokens, drafts in proposals:
        assert drafts == draft_logits(model, tokens, max(len(drafts), 1)).argmax(-1).tolist()


@pytest.mark.kernels
def test_the_kernels_logits_follow_the_formula(model, proposals, monkeypatch):
    """Of each proposal's last draft. All but the first read entries that verifying steps have written."""
    from fusewright.llm.backends.cuda.runner import CudaRunner

    logits, draft = [], CudaRunner.draft_mtp

    def keep_logits(runner, items):
        drafts = draft(runner, items)
        logits.append(runner._buffers[1].logits(runner.model.spec)[0].clone())
        return drafts

    monkeypatch.setattr(CudaRunner, "draft_mtp", keep_logits)
    with kernels(*MTP_KERNELS):
        load(model).generate(token_ids(3), max_new_tokens=4)
    assert [len(drafts) for _, drafts in proposals] == [2, 1]
    for ours, (tokens, drafts) in zip(logits, proposals, strict=True):
        torch.testing.assert_close(ours, draft_logits(model, tokens, len(drafts))[-1], rtol=0, atol=1e-4)


def test_the_logits_follow_the_formula(model, proposals, monkeypatch):
    logits, sample = [], sampler.sample
    monkeypatch.setattr(sampler, "sample", lambda row, *args: logits.append(row) or sample(row, *args))
    with fw.backend("reference"):
        load(model).generate(token_ids(20), max_new_tokens=5)
    tokens, drafts = proposals[0]
    torch.testing.assert_close(torch.stack(logits[1:4]), draft_logits(model, tokens, 3), rtol=0, atol=1e-4)
    assert len(drafts) == 3


@pytest.mark.kernels
@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.gpu)])
def test_the_kernels_give_the_drafts_of_the_pytorch_path(quantize, model, proposals):
    """The first request's drafts cross a page, and the second's end early."""
    batch, options = [token_ids(16), [3]], {"per_prompt": [{"max_new_tokens": n} for n in (5, 3)]}
    with fw.backend("reference"):
        expected = load(model, quantize=quantize).generate_batch(batch, **options), list(proposals)
    proposals.clear()
    with kernels(*MTP_KERNELS):
        llm = load(model, quantize=quantize)
        assert (llm.generate_batch(batch, **options), proposals) == expected


@pytest.mark.kernels
def test_the_kernels_draw_drafts_as_the_model_will(proposals):
    """At this temperature only the same random numbers give the same token."""
    options = {"max_new_tokens": 5, "temperature": 1e4, "top_k": 0, "seed": 1, "presence_penalty": 0.1}
    with kernels(*MTP_KERNELS):
        assert load(TRAINED).generate([1], **options).steps == 2


@pytest.mark.kernels
def test_in_16_bits_the_kernels_draft_through_an_int8_lm_head(proposals):
    with kernels(*MTP_KERNELS):
        llm = load(TRAINED, dtype="float16")
        assert llm.generate(prompts(1)[0], max_new_tokens=3).steps == 2
    weights = llm._frontend.model.weights
    assert weights.mtp.model.lm_head.weight.format.bits == 8 and weights.lm_head.weight.itemsize == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_after_a_warmup_it_drafts_well_in_16_bits(dtype, proposals):
    llm = load(TRAINED, dtype=dtype, max_batch=32)
    llm.warmup(32)
    graphs = set(llm._frontend.engine().loop.runner._graphs)
    for count in (1, 3, 16):
        assert all(done.steps <= 16 for done in llm.generate_batch(prompts(count), max_new_tokens=24))
    assert set(llm._frontend.engine().loop.runner._graphs) == graphs


@on_a_gpu_too
def test_a_batch_with_a_chunked_prefill(path, model, proposals, monkeypatch):
    small_chunks(monkeypatch, 9)
    batch, options = [token_ids(27), [3]], {"max_new_tokens": 7}
    llm = load(model)
    assert llm.generate_batch(batch, **options) == load(model, None).generate_batch(batch, **options)
    assert_follow_the_formula(model, proposals)
    assert {len(drafts) for _, drafts in proposals} == {1, 2, 3} and live_pages(llm) == 0


@on_a_gpu_too
def test_a_cached_prefix_holds_the_heads_cache_too(path, model, proposals):
    llm, prompt = load(model, prefix_caching=True), token_ids(20)
    first, second = (llm.generate(prompt, max_new_tokens=4) for _ in range(2))
    assert first == second and second.cached_tokens == 16
    assert_follow_the_formula(model, proposals)


@on_a_gpu_too
def test_a_chat(path, model, proposals):
    tokenizer = copy.deepcopy(byte_tokenizer())
    for template in (tokenizer.chat_template, REWRITING):
        tokenizer.chat_template = template
        chat = (llm := load(model, tokenizer=tokenizer)).chat()
        for text in ("Hello", "Go on"):
            proposals.clear()
            _, done = send(model, llm, chat, text, max_new_tokens=6)
        assert done.cached_tokens > 0 and proposals
        assert all(drafts for _, drafts in proposals), "it has read a slot that was never written"


@on_a_gpu_too
def test_preemption(path, model, proposals, monkeypatch):
    batch, options = [token_ids(14), token_ids(14, seed=1)], {"max_new_tokens": 8}
    kv = load(model)._frontend.engine().loop.pool.allocator
    llm = load(model, cache_gib=(3 + 2 * kv.state_pages) * kv.page_bytes / 2**30)
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *args: preempted.append(preempt(*args)))
    assert llm.generate_batch(batch, **options) == load(model, None).generate_batch(batch, **options)
    assert_follow_the_formula(model, proposals)
    assert preempted


@on_a_gpu_too
def test_accepted_drafts_change_no_greedy_or_sampled_answer(path, proposals):
    options = {"per_prompt": [None, SAMPLED, {"temperature": 1.0, "seed": 1}], "max_new_tokens": 14}
    ours, plain = (load(TRAINED, mode).generate_batch(prompts(3), **options) for mode in ("mtp", None))
    assert ours == plain and all(done.steps <= 10 for done in ours)


@on_a_gpu_too
def test_a_grammar(path, model, proposals):
    options = {"regex": "(ab|c[0-9]){3}!", **SAMPLED}
    ours, plain = (load(model, mode, tokenizer=byte_tokenizer()) for mode in ("mtp", None))
    assert ours.generate([1, 2], **options) == plain.generate([1, 2], **options) and proposals


def acceptance(source, proposals):
    """The share of the drafts that are accepted."""
    proposals.clear()
    done = load(source).generate_batch(prompts(8), max_new_tokens=24)
    return sum(24 - each.steps for each in done) / sum(len(drafts) for _, drafts in proposals)


def swap_halves(head):
    head["mtp.fc.weight"] = head["mtp.fc.weight"].roll(64, 1)


@pytest.mark.parametrize(
    "miswire",
    [
        None,
        swap_halves,
        lambda head: head["mtp.pre_fc_norm_hidden.weight"].fill_(-1),
        lambda head: head["mtp.pre_fc_norm_embedding.weight"].fill_(-1),
        lambda head: head["mtp.layers.0.self_attn.v_proj.weight"].zero_(),
        lambda head: head["mtp.layers.0.self_attn.k_proj.weight"].neg_(),
    ],
    ids=["intact", "halves swapped", "no hidden state", "no token", "no values", "wrong keys"],
)
def test_a_trained_head_drafts_well_only_with_all_its_inputs(miswire, proposals, tmp_path):
    head = load_file(TRAINED / "model-mtp.safetensors")
    if miswire is not None:
        miswire(head)
    shutil.copytree(TRAINED, tmp_path, dirs_exist_ok=True)
    save_file(head, tmp_path / "model-mtp.safetensors")
    rate = acceptance(tmp_path, proposals)
    assert 0.7 < rate < 0.95 if miswire is None else rate < 0.3


def test_auto_and_quantised_weights_draft_with_it():
    for options in ({"speculate": "auto"}, {"quantize": "int8"}):
        llm = load(TRAINED, **options)
        assert llm.generate(prompts(1)[0], max_new_tokens=24).steps <= 14
    assert llm._frontend.model.weights.mtp.fc.weight.format.bits == 8


def test_an_fp8_checkpoint_with_a_head_in_16_bits(proposals, tmp_path):
    shutil.copytree(TRAINED, tmp_path, dirs_exist_ok=True)
    tensors, config = (
        load_file(tmp_path / "model-text.safetensors"),
        json.loads((tmp_path / "config.json").read_text()),
    )
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = scale = tensors[name].abs().max().float() / 448
        tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
    config["quantization_config"] = {"quant_method": "fp8"}
    publish(tmp_path, config, text=tensors, mtp=load_file(TRAINED / "model-mtp.safetensors"))
    assert acceptance(tmp_path, proposals) > 0.7


def test_the_head_is_loaded_only_to_draft():
    sizes = {mode: load(TRAINED, mode).weight_bytes for mode in (None, "lookup", "mtp", "auto")}
    assert sizes[None] == sizes["lookup"] < sizes["mtp"] == sizes["auto"]


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_a_checkpoint_with_no_head(family):
    with pytest.raises(ValueError, match="speculate='mtp' needs an MTP head, and this checkpoint has none"):
        load(build(FAMILIES[family]))
    assert len(load(build(FAMILIES[family]), "auto")._frontend.engine().loop.speculator.drafters) == 1


def test_auto_does_without_a_head_that_is_damaged_or_missing(model, tmp_path):
    shard = save(model, RANDOM, tmp_path) / "model-mtp.safetensors"
    save_file({name: t for name, t in load_file(shard).items() if name != "mtp.norm.weight"}, shard)
    for cause in ("missing the weight mtp.norm.weight", "model-mtp.safetensors"):
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            load(tmp_path)
        with pytest.warns(UserWarning, match=f"the MTP head is not used: .*{cause}"):
            assert load(tmp_path, "auto").weight_bytes == load(model, None).weight_bytes
        shard.unlink(missing_ok=True)


@on_a_gpu_too
def test_a_head_of_nan_changes_nothing(path, model, proposals):
    broken = copy.deepcopy(model)
    broken.mtp.fc.weight.data[0] = torch.nan
    assert load(broken).generate([1], max_new_tokens=4) == load(model, None).generate([1], max_new_tokens=4)
    assert proposals and not any(drafts for _, drafts in proposals)


def test_scores_and_logits_are_the_models_own(model):
    ours, plain, ids = load(model), load(model, None), token_ids(18)
    assert ours.score([ids]) == plain.score([ids])
    assert torch.equal(ours.logits(ids, prefill=18), plain.logits(ids, prefill=18))


CONVERT = """
import runpy, sys
_, script, folder = sys.argv
sys.path.insert(0, script.rpartition("/")[0])
from conversion.qwen import Qwen3_5TextModel
Qwen3_5TextModel.set_vocab = Qwen3_5TextModel._set_vocab_none
sys.argv = [script, folder, "--outtype", "f32", "--outfile", folder + "/m.gguf"]
runpy.run_path(script)["main"]()
"""


@pytest.mark.llama_cpp
def test_gguf_files_draft_as_the_safetensors_do(proposals, tmp_path):
    shutil.copytree(TRAINED, tmp_path, dirs_exist_ok=True)
    expected = acceptance(TRAINED, proposals), list(proposals)
    run(sys.executable, "-c", CONVERT, find_tool("convert_hf_to_gguf.py"), tmp_path)
    assert (acceptance(tmp_path / "m.gguf", proposals), proposals) == expected
    assert acceptance(llama_quantize(tmp_path / "m.gguf", "Q8_0"), proposals) > 0.7
