"""Act-order in every kind of layer and step. The makers' own files are in test_quantized_checkpoints.py."""

import re
import zlib

import pytest
import torch
import torch.nn.functional as F
from drafts import make_drafts_free, use_oracle
from models import FAMILIES, SMALLEST, build, their_logits, token_ids
from mtp_model import draft_logits
from published import publish
from support import DEVICE, DTYPES, GPU, kernels

import fusewright as fw
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.bench.shapes import SHAPES
from fusewright.llm.backends import mtp

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fusewright")

GROUP, IDS = 16, token_ids(12)
WEIGHTS = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "actorder": "group"}
CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": WEIGHTS}},
}


def input_of(name):
    return re.sub(r"\.([qkv]_proj|in_proj_\w+)$|\.(gate_proj|up_proj|w1|w3)$", "", name)


def quantize(name, matrix, seed):
    """Rounds `matrix` in place, and returns what compressed-tensors would store for it."""
    (N, K), generator = matrix.shape, torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    g_idx = torch.randperm(K, generator=generator) // GROUP
    scales = 2.0 ** torch.randint(-7, -4, (N, -(-K // GROUP)), generator=generator)  # exact in 16 bits
    codes = (matrix.cpu() / scales[:, g_idx]).round().clamp(-8, 7)
    matrix.copy_(codes * scales[:, g_idx])
    nibbles = F.pad(codes + 8, (0, -K % 8)).byte()
    return {
        f"{name}.weight_packed": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32),
        f"{name}.weight_scale": scales.half(),
        f"{name}.weight_shape": torch.tensor([N, K]),
        f"{name}.weight_g_idx": g_idx.int(),
    }


def save(folder, settings, model=None, seed_of=input_of, skipped="in_proj_[ab]"):
    """The model, with its linear layers rounded, and its checkpoint."""
    model, packed = model or build(settings), {}
    for name, module in model.named_modules():
        is_tied = name == "lm_head" and settings["tie_word_embeddings"]
        if isinstance(module, torch.nn.Linear) and not is_tied and not re.search(skipped, name):
            packed |= quantize(name, module.weight.data, seed_of(name))
    tensors = {k: t.cpu() for k, t in model.state_dict().items() if f"{k}_packed" not in packed} | packed
    if settings["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    return model, publish(folder, settings | {"quantization_config": CONFIG}, text=tensors, mtp=head)


def assert_same_logits(model, folder, dtype=torch.float32, device=DEVICE, **options):
    ours = fw.load(folder, device=device, dtype=dtype, **options).logits(IDS, prefill=10)
    exact = their_logits(model, IDS)
    tolerance = 1e-3 if dtype == torch.float32 and not options else 0.15
    torch.testing.assert_close(ours, exact, rtol=0, atol=tolerance * float(exact.std()))


@pytest.mark.parametrize("keep_packed", "01")
@pytest.mark.parametrize("family", ["llama", "llama-biased", "qwen3_5", "gemma4", "lfm2", "phi3"])
def test_every_kind_of_layer(family, keep_packed, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_KEEP_PACKED", keep_packed)
    with fw.backend("reference"):
        assert_same_logits(*save(tmp_path, FAMILIES[family]), device="cpu")


def test_16_bits_on_a_cpu(tmp_path):
    with fw.backend("reference"):
        assert_same_logits(*save(tmp_path, SMALLEST), torch.float16, "cpu")


@pytest.mark.kernels
def test_the_kernels_with_norms_after_branches(tmp_path):
    with kernels("gather_kernel", "quantized_linear_kernel"):
        assert_same_logits(*save(tmp_path, FAMILIES["gemma3"]))


@pytest.mark.kernels
def test_a_layer_gathers_three_times_and_only_with_act_order(tmp_path):
    model, folder = save(tmp_path, SMALLEST, skipped="lm_head")
    counts = []
    for source, options in ((folder, {}), (model, {"quantize": "int4"})):
        with kernels("quantized_linear_kernel") as names:
            fw.load(source, device=DEVICE, dtype="float32", **options).logits(IDS[:1], prefill=0)
        counts.append(names.count("gather_kernel") / names.count("decode_attention_kernel"))
    assert counts == [3, 0]


@pytest.mark.kernels
@pytest.mark.parametrize(("rows", "drafts"), [(17, False), (1, True)])
def test_batches_prefill_graphs_and_verifying_pick_the_best_tokens(rows, drafts, tmp_path):
    wide = SHAPES["qwen2.5-1.5b"] | {"num_hidden_layers": 2, "vocab_size": 5000}
    model, folder = save(tmp_path, wide if GPU else SMALLEST)
    prompts, count = [token_ids(1 + 3 * drafts, seed=i) for i in range(rows)], 6 if GPU else 1 + 3 * drafts
    with kernels("gather_kernel", "verify_attention_kernel" if drafts else "decode_attention_kernel"):
        llm = fw.load(folder, device=DEVICE, dtype=DTYPES[-1], speculate="lookup" if drafts else None)
        if drafts:
            plain = llm.generate_batch(prompts, max_new_tokens=count)
            use_oracle(llm, [p + done.token_ids for p, done in zip(prompts, plain, strict=True)], 5)
        completions = llm.generate_batch(prompts, max_new_tokens=count)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = their_logits(model, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
        chosen = logits.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.1 * logits.std()


def test_an_mtp_head(tmp_path, monkeypatch):
    model, folder = save(tmp_path, settings := FAMILIES["qwen3_5"], add_mtp_head(build(settings)))
    seen, propose = [], mtp.MTPDrafter.propose

    def record(drafter, jobs):
        seen.append((list(jobs[0].request.tokens), *(drafts := propose(drafter, jobs))))
        return drafts

    monkeypatch.setattr(mtp.MTPDrafter, "propose", record)
    make_drafts_free(llm := fw.load(folder, device=DEVICE, dtype="float32", speculate="mtp"))
    llm.generate(IDS, max_new_tokens=6)
    assert seen and all(draft_logits(model, text, len(ids)).argmax(1).tolist() == ids for text, ids in seen)


def test_matrices_of_one_launch_with_different_orders_are_widened(tmp_path):
    model, folder = save(tmp_path, SMALLEST, seed_of=str)
    with fw.backend("reference"), pytest.warns(match="5 act-order matrices, such as .* are widened"):
        assert_same_logits(model, folder)
        assert_same_logits(model, folder, quantize="int8")
