"""Tiny seeded models of every family, and a tokenizer for them."""

import functools

import tokenizers
import torch
import transformers
from support import DEVICE

import fusewright as fw
from fusewright.bench.shapes import random_model, shape
from fusewright.llm.engine.loop import EngineLoop

VOCABULARY = 260  # every byte, and four special tokens
END = 257


def _tiny(family, **more):
    return {**shape(family, 48, 72, 2, 6, 2, VOCABULARY, max_position_embeddings=1024), **more}


def _scaled(kind, **more):
    rope = {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **more}
    return _tiny("llama", head_dim=16, rope_parameters=rope)


_GEMMA = {"head_dim": 16, "sliding_window": 20, "final_logit_softcapping": 3.0, "attention_bias": True}

FAMILIES = {
    "llama": _tiny("llama", tie_word_embeddings=False),
    "llama-biased": _tiny("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=6),
    "llama-linear": _scaled("linear"),
    "llama-llama3": _scaled(
        "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "llama-yarn": _scaled("yarn", original_max_position_embeddings=256),
    "smollm2": shape("llama", 72, 100, 2, 9, 3, VOCABULARY, rope_theta=100_000, rms_norm_eps=1e-5),
    "mistral": _tiny("mistral", sliding_window=20),
    "qwen2": _tiny("qwen2", sliding_window=8),  # which is off, for want of use_sliding_window
    "qwen2-windowed": _tiny("qwen2", sliding_window=8, use_sliding_window=True, max_window_layers=1),
    "qwen3": _tiny("qwen3", head_dim=24),
    "qwen3_5": _tiny(
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        head_dim=24,
        attention_bias=True,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=24,
        tie_word_embeddings=False,
    ),
    "gemma3": _tiny(
        "gemma3_text",
        **_GEMMA,
        layer_types=["sliding_attention", "full_attention"],
        query_pre_attn_scalar=20,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4": _tiny(
        "gemma4_text",
        **_GEMMA,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        global_head_dim=32,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=12,
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "lfm2": _tiny("lfm2", layer_types=["conv", "full_attention"], conv_bias=True, block_multiple_of=20),
    "phi3": _tiny(
        "phi3",
        num_attention_heads=3,
        num_key_value_heads=1,
        pad_token_id=None,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=32,
        rope_scaling={
            "rope_type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    ),
    "smollm3": _tiny(
        "smollm3", pad_token_id=None, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=20
    ),
    "ministral3": _tiny(
        "ministral3",
        head_dim=16,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 5000.0,
            "factor": 64.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    ),
    "granite": _tiny(
        "granite",
        attention_bias=True,
        mlp_bias=True,
        embedding_multiplier=3.0,
        attention_multiplier=0.2,
        residual_multiplier=0.4,
        logits_scaling=1.7,
    ),
    "olmo2": _tiny("olmo2", head_dim=12, attention_bias=True, rms_norm_eps=0.01, pad_token_id=None),
}
_UNIFIED = {key: value for key, value in FAMILIES["gemma4"].items() if "per_layer" not in key}
# One for each `model_type` without experts.
ONE_OF_EACH = {
    name: settings
    for name, settings in FAMILIES.items()
    if name == settings["model_type"].removesuffix("_text")
} | {"gemma4_unified": _UNIFIED | {"model_type": "gemma4_unified_text"}}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
MOE_FAMILIES = {
    "qwen3_moe": _tiny("qwen3_moe", **_EXPERTS, head_dim=24, norm_topk_prob=True),
    "qwen3_5_moe": FAMILIES["qwen3_5"]
    | {"model_type": "qwen3_5_moe_text", **_EXPERTS, "shared_expert_intermediate_size": 56},
    "gemma4_moe": _tiny(
        "gemma4_text",
        **_GEMMA,
        layer_types=["sliding_attention", "full_attention"],
        global_head_dim=32,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=3,
        moe_intermediate_size=40,
    ),
    "lfm2_moe": _tiny(
        "lfm2_moe",
        **_EXPERTS,
        layer_types=["conv", "full_attention"],
        num_dense_layers=1,
        routed_scaling_factor=1.5,
    ),
    "gpt_oss": _tiny(
        "gpt_oss",
        head_dim=16,
        sliding_window=20,
        num_local_experts=6,
        num_experts_per_tok=4,
        tie_word_embeddings=False,
        max_position_embeddings=131_072,
    ),
}
OLMO_2_1B = shape("olmo2", 2048, 8192, 16, 16, 16, 100_352, tie_word_embeddings=False)
# One layer and one KV head: for tests of everything but the arithmetic, since the interpreter is slow.
SMALLEST = shape(
    "llama", 32, 48, 1, 2, 1, VOCABULARY, max_position_embeddings=1024, tie_word_embeddings=False
)


def shallow(settings, vocab_size=5000):
    """With the same widths, but a small vocabulary and only one or two layers of each kind."""
    layer_types = {
        "qwen3_5_text": ["linear_attention", "full_attention"],
        "qwen3_5_moe_text": ["linear_attention", "full_attention"],
        "gemma3_text": ["sliding_attention", "full_attention"],
        "gemma4_text": ["sliding_attention", "full_attention"] * 2,
        "lfm2": ["conv", "full_attention"],
        "gpt_oss": ["sliding_attention", "full_attention"],
    }.get(settings["model_type"])
    changes = {"num_hidden_layers": 2, "vocab_size": vocab_size}
    if layer_types is not None:
        changes |= {"num_hidden_layers": len(layer_types), "layer_types": layer_types}
    if "num_kv_shared_layers" in settings:
        changes |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": vocab_size}
    return settings | changes


def build(settings=SMALLEST, dtype=torch.float32):
    return random_model(settings, dtype, "cpu").to(DEVICE)


def load(settings=SMALLEST, **options):
    model = build(settings)
    return model, fw.load(model, device=DEVICE, tokenizer=byte_tokenizer(), **options)


def small_chunks(monkeypatch, tokens):
    """For the models that are loaded afterwards."""
    build_loop = EngineLoop.__init__

    def patched(self, runner, *args):
        runner.max_prefill_tokens = tokens
        build_loop(self, runner, *args)

    monkeypatch.setattr(EngineLoop, "__init__", patched)


def live_pages(llm):
    """Once the engine has seen every earlier command."""
    engine = llm._frontend.engine()
    engine.execute(lambda: None)
    return len(engine.loop.pool)


def token_ids(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def their_logits(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].cpu()


def their_tokens(model, ids, count, **options):
    prompt = torch.tensor([ids], device=model.device)
    out = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, pad_token_id=0, **options
    )
    return out[0, len(ids) :].tolist()


@functools.cache
def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<user>", "<assistant>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    template = (
        "<s>{{ greeting }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
