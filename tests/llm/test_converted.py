"""Every newer family as llama.cpp's converter and `llama-quantize` write it, against llama.cpp's logits."""

import json
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from gguf_models import find_tool, llama_ids, llama_logits, llama_quantize, run
from models import build, byte_tokenizer, their_logits
from published import per_expert, publish, published_config, published_tensors, with_mxfp4_experts
from support import DEVICE, kernels

import fusewright as fw
from fusewright.bench.shapes import shape
from fusewright.llm.loader.sources import open_checkpoint
from fusewright.llm.loader.weights import HostWeights
from fusewright.llm.models import gpt_oss, registry

pytestmark = [pytest.mark.llama_cpp, pytest.mark.filterwarnings("error::UserWarning:fusewright")]

VOCABULARY = 320
PROMPT = "Zwölf Boxkämpfer jagen 12 Viktors quer   über den großen Sylter Deich.\n\n" * 10 + "It's"
ADDED = ["<|endoftext|>", "\n\n", "▁▁"]  # Gemma 3 has runs of whitespace among its added tokens


def wide(model_type, layers, **more):
    """Its rows hold whole blocks of the K types, and its keys are spelt as in published configs."""
    settings = shape(model_type, 256, 256, layers, 4, 2, VOCABULARY, max_position_embeddings=1024)
    return settings | {"rms_norm_eps": 1e-4, "pad_token_id": None} | more


_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "moe_intermediate_size": None,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 9000.0},
    },
}
_NARROW = {"hidden_size": 32, "intermediate_size": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 16.0, "original_max_position_embeddings": 64}
_YARN |= {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}

# Each with its tokenizer: the name of a byte-level pre-tokenizer, or another kind.
MODELS = {
    "qwen3_5": (
        "qwen35",
        wide(
            "qwen3_5_text",
            2,
            full_attention_interval=2,
            head_dim=64,
            linear_num_key_heads=2,
            linear_num_value_heads=8,
            linear_key_head_dim=64,
            linear_value_head_dim=64,
            linear_conv_kernel_dim=4,
            mtp_num_hidden_layers=1,
            rope_parameters={"rope_theta": 5000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
            tie_word_embeddings=False,
        ),
    ),
    "gemma3": (
        "sentencepiece",
        wide(
            "gemma3_text",
            6,
            head_dim=32,
            query_pre_attn_scalar=32,
            sliding_window=20,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
    ),
    "gemma3-27b": (
        "sentencepiece",
        wide("gemma3_text", 62, **_NARROW, head_dim=4, query_pre_attn_scalar=8, sliding_window=20),
    ),
    "gemma4-e2b": (
        "gemma4",
        wide(
            "gemma4_text",
            4,
            **_GEMMA4,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=64,
        ),
    ),
    "gemma4-31b": (
        "gemma4",
        wide(
            "gemma4_text",
            4,
            **_GEMMA4,
            num_kv_shared_layers=0,
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
        ),
    ),
    "lfm2": (
        "lfm2",
        wide(
            "lfm2",
            2,
            layer_types=["conv", "full_attention"],
            conv_L_cache=3,
            norm_eps=1e-4,
            rope_theta=5000.0,
            block_auto_adjust_ff_dim=True,
            block_ffn_dim_multiplier=1.0,
            block_multiple_of=256,
        ),
    ),
    "phi3": (
        "sentencepiece",
        wide(
            "phi3",
            2,
            rope_theta=5000.0,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=256,
            sliding_window=262_144,
            rope_scaling={
                "type": "longrope",
                "short_factor": [1 + i / 20 for i in range(24)],
                "long_factor": [1.5 + i for i in range(24)],
            },
        ),
    ),
    "smollm3": ("smaug-bpe", wide("smollm3", 4, rope_theta=5000.0)),
    "ministral3": (
        "tekken",
        wide("ministral3", 2, head_dim=32, rope_parameters=_YARN | {"llama_4_scaling_beta": 0.3}),
    ),
    "mistral-small": ("tekken", wide("mistral", 2, head_dim=32, rope_theta=5000.0, sliding_window=None)),
    "granite": (
        "refact",
        wide(
            "granite",
            2,
            embedding_multiplier=3.0,
            attention_multiplier=0.2,
            residual_multiplier=0.4,
            logits_scaling=1.7,
        ),
    ),
    "olmo2": ("dbrx", wide("olmo2", 2, rope_theta=5000.0, tie_word_embeddings=False)),
}


def sparse(name, **changes):
    return MODELS[name][0], MODELS[name][1] | changes


MODELS |= {
    "qwen3_moe": (
        "qwen2",
        wide("qwen3_moe", 2, **_EXPERTS, head_dim=64, norm_topk_prob=True, rope_theta=5e3),
    ),
    "qwen3_5_moe": sparse(
        "qwen3_5", model_type="qwen3_5_moe_text", **_EXPERTS, shared_expert_intermediate_size=256
    ),
    "gemma4-26b": sparse(
        "gemma4-31b", enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=96
    ),
    "lfm2_moe": sparse("lfm2", model_type="lfm2_moe", **_EXPERTS, num_dense_layers=1),
    "gpt_oss": (
        "gpt-4o",
        wide(
            "gpt_oss",
            2,
            head_dim=64,
            sliding_window=20,
            num_local_experts=4,
            num_experts_per_tok=2,
            rope_theta=5000.0,
            rope_scaling={
                "rope_type": "yarn",
                "factor": 4.0,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
                "original_max_position_embeddings": 256,
            },
            tie_word_embeddings=False,
        ),
    ),
}

# One process converts them all. The converter knows a pre-tokenizer by a hash of a real vocabulary's ids,
# so it is told each one's name. It reads config.json as it stands, since newer transformers rename its keys.
CONVERT = """
import json, runpy, sys
script, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, script.rpartition("/")[0])
main = runpy.run_path(script)["main"]
from conversion.base import ModelBase, TextModel
ModelBase.load_hparams = staticmethod(lambda path, *_, **__: json.loads((path / "config.json").read_text()))
for folder, pre in jobs.items():
    TextModel.get_vocab_base_pre = lambda *_: pre
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", folder + "/m.gguf"]
    main()
"""


def save_tokenizer(kind, folder):
    if kind == "sentencepiece":
        with (folder / "tokenizer.model").open("wb") as file:
            options = {"model_type": "bpe", "vocab_size": VOCABULARY, "byte_fallback": True, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([PROMPT]), model_writer=file, user_defined_symbols=ADDED, **options
            )
        added = {3 + i: {"content": text, "special": text[0] == "<"} for i, text in enumerate(ADDED)}
        settings = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    elif kind == "gemma4":
        tokens = ["<unk>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ern\n"]
        merges = [("e", "r"), ("er", "▁"), ("\n", "\n")]
        tokens += ["".join(pair) for pair in merges]
        tokens += [f"<unused{i}>" for i in range(VOCABULARY - len(tokens))]
        ids = {token: i for i, token in enumerate(tokens)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
        core.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        special = {"unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>"}
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    else:
        byte_tokenizer().save_pretrained(folder)
        saved = json.loads((folder / "tokenizer.json").read_text())
        saved["model"]["vocab"]["er"] = saved["model"]["vocab"].pop("~")  # llama.cpp needs some merge
        saved["model"]["merges"] = [["e", "r"]]
        (folder / "tokenizer.json").write_text(json.dumps(saved))


def mtp_head(tensors):
    layer = "model.language_model.layers.1."
    head = {name.replace(layer, "mtp.layers.0."): t.clone() for name, t in tensors.items() if layer in name}
    norms = {
        f"mtp.{name}.weight": torch.ones(256)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    return head | norms | {"mtp.fc.weight": torch.randn(256, 512)}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    script, results, jobs = find_tool("convert_hf_to_gguf.py"), {}, {}
    for name, (kind, settings) in MODELS.items():
        model = build(json.loads(json.dumps(settings)))  # transformers edits the nested dicts
        tensors = published_tensors(model, settings)
        tensors |= mtp_head(tensors) if "mtp_num_hidden_layers" in settings else {}
        config = published_config(settings)
        if name == "gpt_oss":
            config["quantization_config"], tensors = {"quant_method": "mxfp4"}, with_mxfp4_experts(model)
        elif name in ("qwen3_moe", "lfm2_moe"):
            tensors = per_expert(tensors)
        elif name == "lfm2":  # the converter takes the text model's class from here
            config["text_config"]["architectures"] = ["Lfm2ForCausalLM"]
        folder = publish(tmp_path_factory.mktemp(name), config, all=tensors)
        save_tokenizer(kind, folder)
        results[name], jobs[str(folder)] = (model, folder / "m.gguf"), kind
    run(sys.executable, "-c", CONVERT, script, json.dumps(jobs))
    return results


def test_every_architecture_is_converted():
    tested = {registry.FAMILIES[settings["model_type"]].gguf.architecture for _, settings in MODELS.values()}
    assert tested | {"qwen2", "qwen3"} == {*registry.GGUF_FAMILIES}  # test_quantized.py has those two


@pytest.mark.parametrize("name", MODELS)
def test_a_float32_file_is_the_original_model(name, converted):
    model, file = converted[name]
    llm = fw.load(file, device="cpu")
    ids = llm.tokenizer(PROMPT)["input_ids"]
    assert ids == llama_ids(file, PROMPT)
    assert name == "phi3" or llm.tokenizer.decode(ids, skip_special_tokens=True) == PROMPT  # it eats spaces
    for part in (ids[:30], ids[:300]):  # either side of LongRoPE's original context
        torch.testing.assert_close(
            llm.logits(part, prefill=len(part)), their_logits(model, part), rtol=0, atol=2e-4
        )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[(name, "Q4_K_M") for name in MODELS if name != "gemma3-27b"],
        *[("qwen3_5", k) for k in ("Q5_K_M", "Q6_K", "Q8_0")],
    ],
)
def test_a_quantised_file_gives_llama_cpps_logits(name, kind, converted, monkeypatch):
    """llama.cpp would round the activations too, so it is given the same values in float32."""
    monkeypatch.setitem(gpt_oss.GGUF_YARN, "truncate", True)  # in this it departs from the original model
    file = llama_quantize(converted[name][1], kind)
    assert kind[:4] in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    llm = fw.load(file, device="cpu")
    ids = llm.tokenizer(PROMPT)["input_ids"]
    theirs = llama_logits(llama_quantize(file, "F32"), PROMPT)
    # llama.cpp's GELU is a float16 table, and we round the K-quants' scales in one of Qwen3.5's matrices.
    tolerance = 1e-2 if name.startswith("gemma") or (name.startswith("qwen3_5") and "K" in kind) else 2e-4
    torch.testing.assert_close(llm.logits(ids, prefill=len(ids) - 2)[-1], theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "path",
    [pytest.param("triton", marks=pytest.mark.kernels), pytest.param("webgpu", marks=pytest.mark.webgpu)],
)
@pytest.mark.parametrize(("name", "kind"), [("qwen3_5", "Q6_K"), ("gemma4-e2b", "Q4_K_M")])
def test_the_kernels_read_reordered_blocks_and_quantised_tables(name, kind, path, converted):
    file, ids = llama_quantize(converted[name][1], kind), [5, 70, 200]
    with fw.backend("reference"):
        expected = fw.load(file, device="cpu").logits(ids, prefill=3)
    with kernels("quantized_linear_kernel") if path == "triton" else fw.backend("auto"):
        llm = fw.load(file, device=DEVICE if path == "triton" else path, dtype="float32")
        assert llm.backend == path
        torch.testing.assert_close(llm.logits(ids, prefill=2), expected, rtol=0, atol=2e-4)


def test_an_mtp_head_with_experts_is_the_safetensors_one(converted):
    file = converted["qwen3_5_moe"][1]
    heads = []
    for checkpoint in (open_checkpoint(source, None) for source in (file, file.parent)):
        weights = HostWeights(checkpoint.spec, checkpoint.family, checkpoint.open_tensors())
        weights.add_mtp_head(checkpoint.open_mtp())
        heads.append({k: getattr(t, "parts", t) for k, t in weights.tensors.items() if k.startswith("mtp.")})
    assert "mtp.layers.0.mlp.experts.up_proj.weight" in heads[0]
    torch.testing.assert_close(*heads)


def edited(file, folder, changes, stacks=()):
    """A copy with other values for some keys, and with some float32 tensors stacked."""
    source = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(folder / "edited.gguf", source.fields["general.architecture"].contents())
    for key, field in list(source.fields.items())[4:]:
        if key not in changes:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: tensor.data for tensor in source.tensors}
    for block, whole, *parts in map(str.split, stacks):
        tensors[f"{block}.{whole}.weight"] = np.concatenate(
            [tensors.pop(f"{block}.{p}.weight") for p in parts]
        )
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return folder / "edited.gguf"


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-e2b", "granite"])
def test_projections_that_later_converters_stack(name, converted, tmp_path):
    (model, file), stacks = converted[name], ["blk.1 attn_qkv attn_q attn_k attn_v"]
    if name == "qwen3_5":
        stacks += ["blk.0 attn_qkv_gate attn_qkv attn_gate", "blk.0 ssm_beta_alpha ssm_beta ssm_alpha"]
    llm, ids = fw.load(edited(file, tmp_path, {}, stacks), device="cpu"), list(range(30))
    torch.testing.assert_close(llm.logits(ids, prefill=30), their_logits(model, ids), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen3_5", "qwen35.nextn_predict_layers", 3, None),
        ("qwen3_5", "qwen35.rope.dimension_count", 66, None),
        ("qwen3_5", "qwen35.ssm.conv_kernel", 3, r"ssm_conv1d.weight must have shape \[768, 3\]"),
        ("granite", "granite.expert_count", 8, None),
        ("qwen3_moe", "qwen3moe.expert_count", 5, r"ffn_(gate_inp|.*_exps).weight must have shape \[5, "),
        ("qwen3_moe", "qwen3moe.expert_used_count", 5, "num_experts_per_tok must"),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1, None),
        ("gemma4-31b", "gemma4.attention.head_count_kv", [2, 1, 1, 1], None),
        ("gemma4-31b", "gemma4.attention.sliding_window_pattern", [True, False], None),
        ("gemma4-31b", "gemma4.attention.sliding_window_pattern", [False, True] * 2, None),
        ("gemma4-31b", "gemma4.rope.dimension_count_swa", 16, None),
        ("gemma4-e2b", "gemma4.feed_forward_length", [256, 256, 768, 768], None),
        ("lfm2", "lfm2.attention.sliding_window", 8, None),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 0], None),
        ("phi3", "phi3.attention.head_count_kv", 4, r"attn_qkv.weight must have shape \[768, 256\]"),
        ("granite", "granite.rope.scaling.finetuned", False, None),
        ("olmo2", "olmo2.attention.sliding_window", 20, "olmo2.attention.sliding_window must be 0: OLMo 3"),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(name, key, value, message, converted, tmp_path):
    with pytest.raises(ValueError, match=message or key):
        fw.load(edited(converted[name][1], tmp_path, {key: value}), device="cpu")
