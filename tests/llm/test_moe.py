"""Mixtures of experts on the PyTorch path, from every kind of safetensors checkpoint."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from drafts import make_drafts_free, use_oracle
from makers.record import DATA
from models import MOE_FAMILIES, build, their_logits, their_tokens, token_ids
from mtp_model import draft_logits
from published import per_expert, publish, published_config, published_tensors, with_mxfp4_experts, wrapped
from safetensors.torch import load_file
from support import DEVICE, GPU

import fusewright as fw
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.bench.shapes import MOE_SHAPES, random_model
from fusewright.llm.api import loading
from fusewright.llm.backends import mtp
from fusewright.llm.backends.reference import prepack, projections
from fusewright.llm.loader import memory
from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack
from fusewright.llm.loader.sources import open_checkpoint
from fusewright.llm.loader.weights import HostWeights
from fusewright.runtime import compat

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fusewright")

IDS = token_ids(30)
QWEN = MOE_FAMILIES["qwen3_moe"]
EXPERTS = "model.layers.0.mlp.experts"
every_family = pytest.mark.parametrize("name", MOE_FAMILIES)


@pytest.fixture(autouse=True)
def reference_path(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # which would load the weights twice
    with fw.backend("reference"):
        yield


@pytest.fixture
def kept_packed(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_KEEP_PACKED", "1")


@pytest.fixture
def choices(monkeypatch):
    """The experts of each call of a router."""
    seen, route = [], projections.route
    monkeypatch.setattr(projections, "route", lambda *args: (seen.append((r := route(*args))[0]), r)[1])
    return seen


def assert_loads_as(source, model, ids=IDS, **options):
    llm = fw.load(source, device=DEVICE, dtype="float32", **options)
    ours = llm.logits(ids, prefill=len(ids) - 3)
    torch.testing.assert_close(ours, their_logits(model, ids), rtol=0, atol=5e-5)
    return llm


def save(folder, settings, layout=dict):
    model = build(settings)
    return publish(folder, published_config(settings), text=layout(published_tensors(model, settings))), model


@every_family
def test_in_memory_and_in_each_layout(name, tmp_path):
    folder, model = save(tmp_path / "stacked", MOE_FAMILIES[name])
    assert_loads_as(model, model)
    assert_loads_as(folder, model)
    model.save_pretrained(tmp_path / "saved")
    assert_loads_as(tmp_path / "saved", model)
    if name != "gpt_oss":
        assert_loads_as(*save(tmp_path / "per-expert", MOE_FAMILIES[name], per_expert))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_inside_a_multimodal_model(name, tmp_path):
    whole = wrapped(build(MOE_FAMILIES[name]), MOE_FAMILIES[name])
    assert_loads_as(whole, whole)
    whole.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, whole)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "hidden_act": "gelu_pytorch_tanh"}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_moe", {"num_experts": 1, "num_experts_per_tok": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8, "num_experts_per_tok": 6}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
        ("gemma4_moe", {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 260}),
        ("gpt_oss", {"attention_bias": False, "sliding_window": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_further_settings_are_applied(name, changes):
    model = build(MOE_FAMILIES[name] | changes)
    assert_loads_as(model, model)


def test_gpt_oss_clamps_and_a_sink_may_take_everything():
    model = build(MOE_FAMILIES["gpt_oss"])
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 6
        layer.mlp.experts.down_proj.data /= 20
        layer.self_attn.sinks.data[:3] = torch.tensor([200.0, -200.0, 3.0])
    assert_loads_as(model, model)


def test_an_expert_may_get_every_token_or_none_and_only_chosen_ones_are_read(choices):
    model = build(MOE_FAMILIES["lfm2_moe"])
    block = model.model.layers[1].feed_forward
    block.expert_bias[:2] = torch.tensor([5.0, -5.0])
    expected = their_logits(model, IDS)
    block.experts.gate_up_proj.data[1] = block.experts.down_proj.data[1] = torch.nan
    ours = fw.load(model, device=DEVICE).logits(IDS, prefill=27)
    torch.testing.assert_close(ours, expected, rtol=0, atol=5e-5)
    assert torch.cat(choices).flatten().bincount().tolist()[:2] == [len(IDS), 0]


def test_the_selection_bias_keeps_its_digits_in_bfloat16(choices):
    model = build(MOE_FAMILIES["lfm2_moe"])
    model.model.layers[1].feed_forward.expert_bias.copy_(4096 + 2 * torch.arange(6))
    fw.load(model, device=DEVICE, dtype="bfloat16").logits(IDS)
    assert torch.cat(choices).unique().tolist() == [4, 5]


@every_family
def test_bfloat16_is_as_near_to_float32_as_transformers_own(name):
    """A near tie in a router may go either way, so the positions' median is compared."""
    ids, model = token_ids(60), build(MOE_FAMILIES[name], torch.bfloat16)
    exact = their_logits(copy.deepcopy(model).float(), ids).log_softmax(1)

    def kl(logits):
        return (exact.exp() * (exact - logits.float().log_softmax(1))).sum(1).median()

    ours = fw.load(model, device=DEVICE, dtype="bfloat16").logits(ids, prefill=57)
    assert 0 < kl(ours) < 1.5 * kl(their_logits(model, ids))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_batches_and_drafts_give_transformers_tokens(name):
    model, prompts = build(MOE_FAMILIES[name]), [token_ids(25), token_ids(2, seed=1)]
    expected = [their_tokens(model, prompt, 10) for prompt in prompts]
    texts = [prompt + tokens for prompt, tokens in zip(prompts, expected, strict=True)]
    llm = use_oracle(fw.load(model, device=DEVICE, speculate="lookup"), texts, 5)
    done = llm.generate_batch(prompts, max_new_tokens=10)
    assert [each.token_ids for each in done] == expected and all(each.steps < 6 for each in done)


@pytest.mark.parametrize("layout", [dict, per_expert])
def test_an_mtp_head_with_experts(layout, tmp_path, monkeypatch):
    """Published files may stack the model's experts and not the head's."""
    model = add_mtp_head(build(settings := MOE_FAMILIES["qwen3_5_moe"]))
    tensors = published_tensors(model, settings)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    folder = publish(tmp_path, published_config(settings), text=tensors, head=layout(head))
    seen, propose = [], mtp.MTPDrafter.propose

    def record(drafter, jobs):
        seen.append((list(jobs[0].request.tokens), *(drafts := propose(drafter, jobs))))
        return drafts

    monkeypatch.setattr(mtp.MTPDrafter, "propose", record)
    make_drafts_free(llm := fw.load(folder, device=DEVICE, speculate="mtp"))
    assert llm.generate(IDS, max_new_tokens=6).token_ids == their_tokens(model, IDS, 6)
    assert seen and all(draft_logits(model, text, len(ids)).argmax(1).tolist() == ids for text, ids in seen)


def test_a_model_in_memory_shares_its_stacks():
    model = build(QWEN)
    llm = assert_loads_as(model, model)
    assert llm.weight_bytes == sum(weight.nbytes for weight in model.parameters())
    for weight in model.model.layers[0].mlp.experts.parameters():
        weight.data.neg_()
    torch.testing.assert_close(llm.logits(IDS, prefill=30), their_logits(model, IDS), rtol=0, atol=5e-5)


@pytest.mark.skipif(not compat.has_float16_gemm(), reason="needs FBGEMM")
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_a_cpu_holds_the_experts_in_16_bits(name, monkeypatch):
    monkeypatch.setattr(prepack, "MIN_FLOAT16_WEIGHTS", 0)
    model = random_model(MOE_FAMILIES[name], torch.float32, "cpu")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    llm, exact = fw.load(model, device="cpu"), their_logits(copy.deepcopy(model).float(), IDS)
    torch.testing.assert_close(llm.logits(IDS, prefill=27), exact, rtol=0, atol=1e-4)
    assert llm.weight_bytes < 1.05 * sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("name", "format", "layout"),
    [("qwen3_5_moe", "int4", per_expert), ("gpt_oss", "int4", dict), ("gemma4_moe", "int8", dict)],
)
def test_quantising_while_loading_spares_the_routers(name, format, layout, tmp_path, kept_packed):
    folder, model = save(tmp_path, MOE_FAMILIES[name], layout)
    for key, weight in model.named_parameters():
        if weight.ndim > 1 and not any(part in key for part in ("gate.", "router", "conv", "bias")):
            chosen = "int8" if any(part in key for part in ("embed_", "lm_head", "_a.", "_b.")) else format
            matrices = weight.data.mT if name == "gpt_oss" and weight.ndim == 3 else weight.data
            matrices.copy_(fw.dequantize(fw.quantize(matrices.flatten(0, -2), chosen)).view(matrices.shape))
    llm = assert_loads_as(folder, model, quantize=format)
    assert llm.weight_bytes < 0.5 * sum(weight.nbytes for weight in model.parameters())


def expert_weights(folder):
    checkpoint = open_checkpoint(folder, None)
    tensors = HostWeights(checkpoint.spec, checkpoint.family, checkpoint.open_tensors()).tensors
    return [weight for weight in tensors.values() if len(weight.shape) == 3]


def test_gpt_oss_in_mxfp4_stays_packed(tmp_path, kept_packed):
    model = build(settings := MOE_FAMILIES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96})
    config = published_config(settings) | {"quantization_config": {"quant_method": "mxfp4"}}
    folder = publish(tmp_path, config, text=(tensors := with_mxfp4_experts(model)))
    assert_loads_as(folder, model)
    assert {(w.format.bits, w.format.scale_type) for w in expert_weights(folder)} == {(4, "e8m0")}
    del tensors[f"{EXPERTS}.down_proj_scales"]
    with pytest.raises(ValueError, match=r"is missing .*experts\.0\.down_proj\.weight_scale"):
        fw.load(publish(tmp_path, config, text=tensors))


def test_fp8_stacks_with_blocks_of_scales(tmp_path, kept_packed):
    model, config = build(QWEN), published_config(QWEN)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    tensors = published_tensors(model, QWEN)
    for name in [name for name in tensors if ".experts." in name]:
        count, rows, columns = tensors[name].shape
        scales = torch.rand(count, -(-rows // 16), -(-columns // 16)) / 100 + 0.01
        full = torch.kron(scales, torch.ones(1, 16, 16))[:, :rows, :columns]
        tensors |= {name: (tensors[name] / full).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        tensors[f"{name}_activation_scale"] = torch.ones(count)
        model.get_parameter(name).data.copy_(tensors[name].float() * full)
    assert_loads_as(folder := publish(tmp_path, config, text=tensors), model)
    assert {weight.format.values for weight in expert_weights(folder)} == {"e4m3"}
    assert fw.load(folder, device=DEVICE, quantize="int4").logits(IDS).isfinite().all()


def from_a_makers_mlp(case):
    """Two experts from the quantised modules of a dense MLP. The second swaps gate and up."""
    config, files = json.loads((DATA / case / "config.json").read_text()), DATA / case / "model.safetensors"
    size, width = config["intermediate_size"], config["hidden_size"]
    settings = QWEN | {"num_hidden_layers": 1, "num_experts": 2, "hidden_size": width}
    model = build(settings := settings | {"moe_intermediate_size": size})
    tensors = {k: t for k, t in published_tensors(model, settings).items() if ".experts." not in k}
    values, experts = open_checkpoint(DATA / case, None).open_tensors(), model.model.layers[0].mlp.experts
    for index, sources in enumerate((("gate", "up", "down"), ("up", "gate", "down"))):
        matrices = *experts.gate_up_proj.data[index].chunk(2), experts.down_proj.data[index]
        for role, source, matrix in zip(("gate", "up", "down"), sources, matrices, strict=True):
            old, new = f"model.layers.0.mlp.{source}_proj", f"{EXPERTS}.{index}.{role}_proj"
            tensors |= {k.replace(old, new): t for k, t in load_file(files).items() if k.startswith(old)}
            matrix.copy_(values[f"{old}.weight"].widen(DEVICE, torch.float32))
    return model, published_config(settings) | {"quantization_config": config["quantization_config"]}, tensors


@pytest.mark.parametrize(
    "case",
    [
        *("autoawq-4bit", "autogptq-4bit", "gptqmodel-v2-mixed", "transformers-fp8-blocks"),
        *("compressed-asymmetric", "compressed-fp8-per-channel", "compressed-nvfp4"),
    ],
)
def test_experts_in_each_makers_format_stay_packed(case, tmp_path, kept_packed):
    model, config, tensors = from_a_makers_mlp(case)
    assert_loads_as(folder := publish(tmp_path, config, text=tensors), model)
    assert all(isinstance(weight, LazyQuantized) for weight in expert_weights(folder))


def test_act_order_experts_are_widened(tmp_path):
    model, config, tensors = from_a_makers_mlp("autogptq-act-order")
    model.model.layers[0].mlp.experts.half().float()
    with pytest.warns(match="6 act-order matrices, .* are widened .* since they are experts"):
        assert_loads_as(publish(tmp_path, config, text=tensors), model)


def test_an_expert_that_was_left_unquantised_and_a_router_that_was_not(tmp_path):
    model, config, tensors = from_a_makers_mlp("compressed-fp8-per-channel")
    block, router = model.model.layers[0].mlp, "model.layers.0.mlp.gate.weight"
    tensors = {name: t for name, t in tensors.items() if not name.startswith(f"{EXPERTS}.1.down")}
    tensors[f"{EXPERTS}.1.down_proj.weight"] = block.experts.down_proj.data[1].cpu().clone()
    tensors |= {router: (8 * tensors[router]).to(torch.float8_e4m3fn), f"{router}_scale": torch.tensor(1 / 8)}
    block.gate.weight.data.copy_(tensors[router].float() / 8)
    with pytest.warns(match=r"1 stacks of experts, such as .*down_proj.* are widened"):
        assert_loads_as(publish(tmp_path, config, text=tensors), model)


@pytest.mark.parametrize(
    ("layout", "name", "tensor", "message"),
    [
        (per_expert, "4.up_proj.weight", None, r"missing the weight .*experts\.4\.up_proj\.weight"),
        (
            per_expert,
            "2.down_proj.weight",
            torch.ones(48, 41),
            r"2\.down_proj\.weight must have shape \[48, 40",
        ),
        (dict, "gate_up_proj", torch.ones(6, 48, 80), r"gate_up_proj must have shape \[6, 80, 48\]"),
        (dict, "down_proj", torch.ones(6, 48, 40, dtype=torch.int8), "no quantization_config"),
    ],
    ids=["missing", "shape", "transposed", "dtype"],
)
def test_a_wrong_tensor_is_named(layout, name, tensor, message, tmp_path):
    tensors = layout(published_tensors(build(QWEN), QWEN)) | {f"{EXPERTS}.{name}": tensor}
    with pytest.raises(ValueError, match=message):
        fw.load(
            publish(tmp_path, published_config(QWEN), t={k: t for k, t in tensors.items() if t is not None})
        )


@pytest.mark.parametrize(
    ("key", "value"), [("num_experts", 10**6), ("num_experts_per_tok", 7), ("num_experts_per_tok", 0)]
)
def test_sizes_past_the_limits_are_refused(key, value, tmp_path):
    with pytest.raises(ValueError, match=f"{key} must"):
        fw.load(publish(tmp_path, published_config(QWEN | {key: value})))


def test_webgpu_refuses_them_and_auto_goes_elsewhere(monkeypatch):
    monkeypatch.setattr(loading, "_webgpu_engine", lambda *_: object())
    with pytest.raises(ValueError, match="webgpu does not run mixtures of experts"):
        fw.load(build(QWEN), device="webgpu")
    assert fw.load(build(QWEN)).backend == "reference"


def test_the_config():
    qwen, lfm2 = (
        fw.load(build(MOE_FAMILIES[name]), device=DEVICE).config for name in ("qwen3_moe", "lfm2_moe")
    )
    assert (qwen.experts, qwen.experts_per_token, qwen.hidden, lfm2.hidden) == (6, 2, 40, 72)
    assert fw.load(build(), device=DEVICE).config.experts == 0


def test_a_model_that_cannot_fit_is_refused_unread_with_what_would(tmp_path, monkeypatch, kept_packed):
    folder, _ = save(tmp_path, QWEN | {"hidden_size": 128, "moe_intermediate_size": 128})
    size = fw.load(folder, device=DEVICE, quantize="int4").weight_bytes
    monkeypatch.setattr(LazyStack, "stack", None)
    monkeypatch.setattr(memory, "available", lambda device: size)
    with pytest.raises(MemoryError, match=r"need [\d.]+ GiB and [\d.]+ GiB are free; try quantize='int4' \("):
        fw.load(folder, device=DEVICE)
    monkeypatch.setattr(memory, "available", lambda device: size // 2)
    with pytest.raises(MemoryError, match="try a smaller model"):
        fw.load(folder, device=DEVICE, quantize="int4")


def test_the_benchmarks_random_routers_spread_their_tokens(choices):
    """At its real depth, where this is hardest. Uniform choices would give 8 tokens 51.6 experts."""
    narrow = {"hidden_size": 256, "moe_intermediate_size": 4, "num_attention_heads": 4, "vocab_size": 256}
    model = build(MOE_SHAPES["qwen3-30b-a3b"] | narrow)
    fw.load(model, device=DEVICE).logits(list(range(32)), prefill=32)
    assert sum(len(ids.unique()) for ids in choices[-1].split(8)) / 4 > 45


# The peak of anonymous memory, which leaves out the mapped files, whose pages the system takes back at will.
MEASURE = """
import re, sys, threading, time, torch, fusewright as fw
def anonymous(): return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
def watch():
    while True: samples.append(anonymous()), time.sleep(0.002)
small, large, device = sys.argv[1:]
with fw.backend("reference"):
    fw.load(small, device=device, quantize="int4")
    samples = [anonymous()]
    threading.Thread(target=watch, daemon=True).start()
    size = fw.load(large, device=device, quantize="int4").weight_bytes
print(size, max(samples) - samples[0], torch.cuda.max_memory_reserved() if device != "cpu" else 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_streams(tmp_path):
    """Beside any packed weights, the host holds under a quarter of the checkpoint: 16 GiB of a 35B model."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 64, "num_hidden_layers": 8}
    model = random_model(QWEN | sizes, torch.bfloat16, "cpu")
    tensors = per_expert(published_tensors(model, QWEN))
    large = publish(tmp_path / "large", published_config(QWEN | sizes), text=tensors)
    command = [sys.executable, "-c", MEASURE, save(tmp_path / "small", QWEN)[0], large, str(DEVICE)]
    output = subprocess.check_output(command, env=os.environ | {"FUSEWRIGHT_KEEP_PACKED": "1"}, text=True)
    (packed, host, device), stored = map(int, output.split()), sum(t.nbytes for t in tensors.values())
    assert packed < 0.3 * stored and host - packed * (not GPU) < stored / 4
    assert device < packed + 2**29
