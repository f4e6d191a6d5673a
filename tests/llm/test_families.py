"""Each family as it is published: inside a multimodal checkpoint, in FP8, or with refused settings."""

import contextlib
import copy
import json

import pytest
import torch
from mock_hub import REPO, mock_hub
from models import MOE_FAMILIES, ONE_OF_EACH, build, byte_tokenizer, their_logits, token_ids
from published import publish, published_config, published_tensors, wrapped, wrapper_of
from support import DEVICE

import fusewright as fw
from fusewright.llm.api.loading import _auto_dtype
from fusewright.llm.models import registry

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fusewright")

IDS = token_ids(24)


@pytest.fixture(autouse=True)
def reference_path():
    with fw.backend("reference"):
        yield


def assert_loads_as(source, model, **options):
    llm = fw.load(source, device=DEVICE, dtype="float32", **options)
    torch.testing.assert_close(llm.logits(IDS, prefill=22), their_logits(model, IDS), rtol=0, atol=5e-5)
    return llm


def save(folder, name, outer=None, more=None, **changes):
    model, config = build(ONE_OF_EACH[name]), published_config(ONE_OF_EACH[name] | changes) | (outer or {})
    return publish(folder, config, text=published_tensors(model, ONE_OF_EACH[name]) | (more or {})), model


def test_every_family_has_a_tiny_config():
    tested = {settings["model_type"] for settings in (ONE_OF_EACH | MOE_FAMILIES).values()}
    assert tested == {*registry.FAMILIES}, "add one to tests/models.py, under the name of its model_type"


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_from_a_folder(name, tmp_path):
    folder, model = save(tmp_path / "published", name)
    assert_loads_as(folder, model)
    model.save_pretrained(tmp_path / "text")
    assert_loads_as(tmp_path / "text", model)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_batch_continues_from_a_cached_prefix(name):
    model = build(ONE_OF_EACH[name])
    llm, prefix = fw.load(model, device=DEVICE, prefix_caching=True), token_ids(130)
    llm.generate(prefix, max_new_tokens=1)
    prompts = [prefix + token_ids(count, seed=count) for count in (2, 5)]
    for prompt, done in zip(prompts, llm.generate_batch(prompts, max_new_tokens=1, logprobs=0), strict=True):
        expected = their_logits(model, prompt)[-1].log_softmax(0)[done.token_ids]
        assert done.cached_tokens >= 128 and done.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", [name for name, settings in ONE_OF_EACH.items() if wrapper_of(settings)])
def test_a_multimodal_model_in_memory_and_as_transformers_saves_it(name, tmp_path):
    # No published Gemma 3 caps its logits, and transformers' multimodal class would not.
    settings = ONE_OF_EACH[name] | ({"final_logit_softcapping": None} if name == "gemma3" else {})
    whole = wrapped(text := build(settings), settings)
    text_bytes = fw.load(text, device=DEVICE).weight_bytes
    assert assert_loads_as(whole, whole).weight_bytes == text_bytes
    whole.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, whole)


def test_other_modalities_and_the_mtp_head_are_not_downloaded(tmp_path):
    model, settings = build(ONE_OF_EACH["qwen3_5"]), ONE_OF_EACH["qwen3_5"]
    text = published_tensors(model, settings)
    others = {"model.visual.weight": text.pop("model.visual.weight"), "mtp.fc.weight": torch.ones(2)}
    folder = publish(tmp_path / "model", published_config(settings), text=text, others=others)
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish({file.name: file.read_bytes() for file in folder.iterdir()})
        assert_loads_as(REPO, model)
    assert "text.safetensors" in str(hub.requests) and "others" not in str(hub.requests)


def test_only_weights_that_are_known_to_be_spare_go_unreported(tmp_path):
    shared = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.ones(2)}
    assert_loads_as(*save(tmp_path / "shared", "gemma4", more=shared))
    router = {"model.language_model.layers.3.router.weight": torch.ones(2)}
    with pytest.warns(UserWarning, match=r"no use for 1 of the weights, such as model\.layers\.3\.router"):
        fw.load(save(tmp_path / "router", "gemma4", more=router)[0], device=DEVICE)


@pytest.mark.parametrize(("outer", "ends"), [(None, [7]), ([8, 9], [8, 9])])
def test_end_tokens_and_a_processors_template(outer, ends, tmp_path):
    folder, _ = save(tmp_path, "gemma3", {"eos_token_id": outer}, eos_token_id=7)
    byte_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": "<user>{{ messages[0].content }}"})
    )
    llm, question = fw.load(folder, device=DEVICE), [{"role": "user", "content": "Hi"}]
    for token in (7, 8, 9, byte_tokenizer().eos_token_id):
        answer = llm.generate(question, max_new_tokens=2, logit_bias={token: 100})
        assert answer.prompt_tokens == 3 and (answer.finish_reason == "stop") == (token in ends or token > 9)
    with pytest.raises((TypeError, ValueError), match="image"):
        llm.generate([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


@pytest.mark.parametrize("block", [None, [24, 48], [32, 20]])
def test_fp8(block, tmp_path):
    model, settings, more = build(ONE_OF_EACH["ministral3"]), ONE_OF_EACH["ministral3"], {}
    is_widened = block == [32, 20]
    for name, weight in model.model.layers.named_parameters("language_model.model.layers"):
        if weight.ndim == 2:
            height, width = block or weight.shape
            scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) / 100 + 0.01
            full = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
            more[name] = (weight.data.cpu() / full).to(torch.float8_e4m3fn)
            more[f"{name}_scale_inv"] = scales if block else scales.squeeze()
            more[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
            weight.data.copy_((more[name].float() * full).to(torch.bfloat16 if is_widened else torch.float32))
    config = published_config(settings)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    tensors = published_tensors(model, settings) | more
    with pytest.warns(match="widened.*groups have 20 weights") if is_widened else contextlib.nullcontext():
        assert_loads_as(publish(tmp_path, config, text=tensors), model)
    del tensors[f"{name}_scale_inv".replace("post_attention_layernorm", "mlp.up_proj")]
    with pytest.raises(ValueError, match=r"is missing .*up_proj\.weight_scale_inv"):
        fw.load(publish(tmp_path, config, text=tensors))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_quantising_while_loading(name, tmp_path):
    folder, model = save(tmp_path, name)
    for key, weight in model.named_parameters():
        if weight.ndim == 2:
            is_sensitive = any(part in key for part in ("embed_", "lm_head", "in_proj_a", "in_proj_b"))
            weight.data = fw.dequantize(fw.quantize(weight, "int8" if is_sensitive else "int4"))
    assert_loads_as(folder, model, quantize="int4")


ROPE = {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("name", "outer", "changes", "message"),
    [
        ("qwen3_5", {"text_config": None}, {}, "text_config must"),
        ("qwen3_5", {"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method must"),
        ("qwen3_5", {}, {"attn_output_gate": False}, "attn_output_gate must"),
        ("qwen3_5", {}, {"output_gate_type": "sigmoid"}, "output_gate_type must"),
        ("qwen3_5", {}, {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act must"),
        ("qwen3_5", {}, {"linear_num_value_heads": 3}, "linear_num_value_heads must"),
        ("qwen3_5", {}, {"linear_key_head_dim": 256}, "linear_key_head_dim must"),
        ("qwen3_5", {}, {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types must"),
        ("qwen3_5", {}, {"layer_types": None, "num_hidden_layers": 10**9}, "num_hidden_layers must"),
        ("gemma3", {"architectures": ["Gemma3ForSequenceClassification"]}, {}, "ForSequenceClassification"),
        ("gemma3", {}, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping must"),
        ("gemma3", {}, {"use_bidirectional_attention": True}, "use_bidirectional_attention must"),
        ("gemma3", {}, {"hidden_activation": "gelu"}, "hidden_activation must"),
        ("gemma3", {}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type must"),
        ("gemma4", {}, {"enable_moe_block": True}, "num_experts must"),
        ("gemma4", {}, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention must"),
        ("gemma4", {}, {"num_kv_shared_layers": 3}, "num_kv_shared_layers must"),
        ("gemma4", {}, {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input must"),
        ("gemma4", {}, {"global_head_dim": 1024}, "head_dim must"),
        (
            "gemma4",
            {},
            {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 64}}},
            "per_layer_config must",
        ),
        (
            "gemma4",
            {},
            {"per_layer_config": {"0": {"rms_norm_eps": 0.1}, "2": {"rms_norm_eps": 0.1}}},
            "per_layer_config must",
        ),
        ("lfm2", {}, {"conv_L_cache": 9}, "conv_L_cache must"),
        ("lfm2", {}, {"layer_types": ["conv", "conv"]}, "layer_types must include an attention layer"),
        ("phi3", {}, {"hidden_act": "relu"}, "hidden_act must"),
        (
            "smollm3",
            {},
            {"no_rope_layers": [1], "layer_types": ["full_attention"] * 2},
            "no_rope_layers must",
        ),
        ("ministral3", {}, {"rope_parameters": ROPE}, "llama_4_scaling_beta must"),
        (
            "ministral3",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": 8}},
            {},
            "weight_block_size must",
        ),
        ("granite", {"model_type": "granitemoehybrid"}, {}, "'granitemoehybrid'"),
        ("granite", {}, {"logits_scaling": 0}, "logits_scaling must"),
        ("granite", {}, {"is_causal": False}, "is_causal"),
        ("olmo2", {"model_type": "olmo3"}, {}, "'olmo3'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_applied_is_refused_by_name(name, outer, changes, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        fw.load(publish(tmp_path, published_config(ONE_OF_EACH[name] | changes) | outer))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smollm3", {"use_sliding_window": False}),
        ("ministral3", {"sliding_window": 8}),
        ("phi3", {"sliding_window": 8, "rope_scaling": None}),
        ("lfm2", {"block_ff_dim": 90, "block_ffn_dim_multiplier": 1.5}),
        (
            "qwen3_5",
            {
                "rope_parameters": ROPE
                | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
            },
        ),
        ("gemma4", {"attention_k_eq_v": False, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_further_settings_are_applied(name, changes):
    model = build(copy.deepcopy(ONE_OF_EACH[name] | changes))
    assert_loads_as(model, model)


@pytest.mark.parametrize(("has_bfloat16", "chosen"), [(True, torch.bfloat16), (False, torch.float32)])
def test_gemma_3_never_defaults_to_float16(has_bfloat16, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    gpu, gemma, llama = torch.device("cuda"), *map(registry.FAMILIES.get, ("gemma3_text", "llama"))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    assert {_auto_dtype(stored, gpu, gemma) for stored in (torch.float16, torch.bfloat16)} == {chosen}
    assert _auto_dtype(torch.float16, gpu, llama) == torch.float16


def test_the_config_summarises_unlike_layers():
    hybrid, gemma = (
        fw.load(build(ONE_OF_EACH[name]), device=DEVICE).config for name in ("qwen3_5", "gemma4")
    )
    assert hybrid.layer_types == ("linear_attention", "full_attention")
    assert (hybrid.layers, hybrid.heads, hybrid.head_dim, len(hybrid.rotary.frequencies)) == (2, 6, 24, 6)
    assert gemma.layer_types == ("sliding_attention", "full_attention") * 2
    assert (gemma.windows[0], gemma.hidden, gemma.kv_heads, gemma.head_dim) == (20, 72, 2, 16)
