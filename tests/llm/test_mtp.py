"""Drafts from a checkpoint's MTP head: they follow its formula, and they never change an answer."""

import copy
import shutil
import sys
from itertools import repeat

import pytest
import torch
from answers import REWRITING, send
from gguf_models import find_tool, llama_quantize, run
from models import FAMILIES, build, byte_tokenizer, live_pages, small_chunks, token_ids
from mtp_model import TRAINED, draft_logits, save, texts
from safetensors.torch import load_file, save_file
from support import DEVICE

import fusewright as fw
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.llm.backends import mtp, paged_kv
from fusewright.llm.backends.reference import sampler

RANDOM = FAMILIES["qwen3_5"]
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.3, "frequency_penalty": 0.3}


@pytest.fixture(autouse=True)
def small_pages_of_nan(monkeypatch):
    empty = paged_kv.PagedKV._empty
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", 16)
    monkeypatch.setattr(paged_kv.PagedKV, "_empty", lambda *args: empty(*args).fill_(torch.nan))


@pytest.fixture
def proposals(monkeypatch):
    """Makes the head draft three tokens wherever they fit. Lists each text with its drafts."""
    seen, acceptance, propose = [], mtp.MTPDrafter.acceptance, mtp.MTPDrafter.propose

    def certain(drafter, *args):
        drafter.cost = 0.0
        return repeat(1.0, 3 * any(acceptance(drafter, *args)))

    def record(drafter, jobs):
        drafts = propose(drafter, jobs)
        seen.extend((list(job.request.tokens), each) for job, each in zip(jobs, drafts, strict=True))
        return drafts

    monkeypatch.setattr(mtp.MTPDrafter, "acceptance", certain)
    monkeypatch.setattr(mtp.MTPDrafter, "propose", record)
    return seen


@pytest.fixture(scope="module")
def model():
    return add_mtp_head(build(RANDOM))


def load(source, speculate="mtp", **options):
    return fw.load(source, device=DEVICE, dtype="float32", speculate=speculate, **options)


def prompts(count, length=16):
    return texts(count, length, torch.Generator().manual_seed(1)).tolist()


def assert_follow_the_formula(model, proposals):
    assert proposals
    for tokens, drafts in proposals:
        assert drafts == draft_logits(model, tokens, max(len(drafts), 1)).argmax(-1).tolist()


def test_the_logits_follow_the_formula(model, proposals, monkeypatch):
    logits, sample = [], sampler.sample
    monkeypatch.setattr(sampler, "sample", lambda row, *args: logits.append(row) or sample(row, *args))
    with fw.backend("reference"):
        load(model).generate(token_ids(20), max_new_tokens=5)
    tokens, drafts = proposals[0]
    torch.testing.assert_close(torch.stack(logits[1:4]), draft_logits(model, tokens, 3), rtol=0, atol=1e-4)
    assert len(drafts) == 3


def test_a_batch_with_a_chunked_prefill(model, proposals, monkeypatch):
    small_chunks(monkeypatch, 9)
    batch, options = [token_ids(27), [3]], {"max_new_tokens": 7}
    llm = load(model)
    assert llm.generate_batch(batch, **options) == load(model, None).generate_batch(batch, **options)
    assert_follow_the_formula(model, proposals)
    assert {len(drafts) for _, drafts in proposals} == {1, 2, 3} and live_pages(llm) == 0


def test_a_cached_prefix_holds_the_heads_cache_too(model, proposals):
    llm, prompt = load(model, prefix_caching=True), token_ids(20)
    first, second = (llm.generate(prompt, max_new_tokens=4) for _ in range(2))
    assert first == second and second.cached_tokens == 16
    assert_follow_the_formula(model, proposals)


def test_a_chat(model, proposals):
    tokenizer = copy.deepcopy(byte_tokenizer())
    for template in (tokenizer.chat_template, REWRITING):
        tokenizer.chat_template = template
        chat = (llm := load(model, tokenizer=tokenizer)).chat()
        for text in ("Hello", "Go on"):
            proposals.clear()
            _, done = send(model, llm, chat, text, max_new_tokens=6)
        assert done.cached_tokens > 0 and all(drafts for _, drafts in proposals) and proposals


def test_preemption(model, proposals, monkeypatch):
    batch, options = [token_ids(14), token_ids(14, seed=1)], {"max_new_tokens": 8}
    kv = load(model)._frontend.engine().loop.pool.allocator
    llm = load(model, cache_gib=(3 + 2 * kv.state_pages) * kv.page_bytes / 2**30)
    assert llm.generate_batch(batch, **options) == load(model, None).generate_batch(batch, **options)
    assert_follow_the_formula(model, proposals)


def test_accepted_drafts_change_no_greedy_or_sampled_answer(proposals):
    options = {"per_prompt": [None, SAMPLED, {"temperature": 1.0, "seed": 1}], "max_new_tokens": 14}
    ours, plain = (load(TRAINED, mode).generate_batch(prompts(3), **options) for mode in ("mtp", None))
    assert ours == plain and all(done.steps <= 10 for done in ours)


def test_a_grammar(model, proposals):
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


def test_it_drafts_unforced_and_quantised():
    for options in ({"speculate": "auto"}, {"quantize": "int8"}):
        llm = load(TRAINED, **options)
        llm._frontend.engine().loop.speculator.drafters[-1].cost = 0.1  # as in a model of many layers
        assert llm.generate(prompts(1)[0], max_new_tokens=24).steps <= 14
    assert llm._frontend.model.weights.mtp.fc.weight.format.bits == 8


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


def test_a_head_of_nan_changes_nothing(model, proposals):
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
