"""Models with the shapes of real ones and seeded random weights."""

from typing import Any

import torch
import transformers

from fusewright.llm.models.registry import FAMILIES
from fusewright.runtime.spec import parse_sizes

DIMS = ("hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "vocab_size")

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_GEMMA4_E2B = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
_LFM2_1B = {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_auto_adjust_ff_dim": False}
_QWEN3_30B = {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
_QWEN3_6_35B = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}
_GPT_OSS_20B = {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}
_TINY_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
_TINY_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 101,
    "final_logit_softcapping": 3.0,
}


def shape(
    family: str,
    hidden_size: int,
    intermediate_size: int,
    num_layers: int,
    num_heads: int,
    num_kv_heads: int,
    vocab_size: int,
    **more: Any,
) -> dict[str, Any]:
    return {
        "model_type": family,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "vocab_size": vocab_size,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32_768,
        **more,
    }


SHAPES = {
    "qwen2.5-1.5b": shape("qwen2", 1536, 8960, 28, 12, 2, 151_936),
    "llama-3.2-1b": shape("llama", 2048, 8192, 16, 32, 8, 128_256, rope_parameters=_LLAMA3_ROPE),
    "qwen3-0.6b": shape("qwen3", 1024, 3072, 28, 16, 8, 151_936, head_dim=128),
    "llama-3.1-8b": shape("llama", 4096, 14_336, 32, 32, 8, 128_256, tie_word_embeddings=False),
    "smollm2-135m": shape("llama", 576, 1536, 30, 9, 3, 49_152),
    "qwen3.5-0.8b": shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 248_320, linear_num_value_heads=16),
    "qwen3.5-4b": shape("qwen3_5_text", 2560, 9216, 32, 16, 4, 248_320),
    "gemma-4-e2b": shape("gemma4_text", 1536, 6144, 35, 8, 1, 262_144, **_GEMMA4_E2B),
    "lfm2.5-1.2b": shape("lfm2", 2048, 8192, 16, 32, 8, 65_536, **_LFM2_1B),
}
MOE_SHAPES = {
    "qwen3-30b-a3b": shape("qwen3_moe", 2048, 6144, 48, 32, 4, 151_936, **_QWEN3_30B),
    "qwen3.6-35b-a3b": shape("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 248_320, **_QWEN3_6_35B),
    "gpt-oss-20b": shape("gpt_oss", 2880, 2880, 24, 64, 8, 201_088, **_GPT_OSS_20B),
}

# Small and awkward. Between them they turn on every optional part of the decode kernels.
TINY = {
    "tiny-qwen3": shape("qwen3", 40, 72, 1, 4, 2, 101, head_dim=24),
    "tiny-llama": shape("llama", 48, 72, 1, 6, 2, 101, attention_bias=True, mlp_bias=True),
    "tiny-qwen3.5": shape("qwen3_5_text", 40, 72, 2, 2, 1, 101, **_TINY_QWEN3_5),
    "tiny-gemma4": shape("gemma4_text", 40, 72, 2, 2, 1, 101, **_TINY_GEMMA4),
    "tiny-lfm2": shape("lfm2", 48, 72, 2, 2, 1, 101, **_LFM2_1B | {"full_attn_idxs": [1]}),
    "tiny-olmo2": shape("olmo2", 40, 72, 1, 2, 1, 101),
}
# Every token takes every expert, so that no near tie in a router can fail a check.
_TINY_GPT_OSS = {
    "head_dim": 16,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "experts_implementation": "eager",
}
TINY_MOE = {"tiny-gpt-oss": shape("gpt_oss", 40, 24, 1, 2, 1, 101, **_GPT_OSS_20B | _TINY_GPT_OSS)}


def initial_model(settings: dict[str, Any], dtype: torch.dtype, device: torch.device | str) -> Any:
    """As transformers initialises it."""
    family = settings["model_type"]
    config = transformers.CONFIG_MAPPING[family].from_dict(
        {"bos_token_id": None, "eos_token_id": None, **settings}
    )
    with torch.device(device):
        return getattr(transformers, FAMILIES[family].architecture)._from_config(config, dtype=dtype)


def random_model(
    settings: dict[str, Any], dtype: torch.dtype, device: torch.device | str, seed: int = 0
) -> Any:
    """A transformers model with no end token, whose every norm and bias matters to the result."""
    model, family = initial_model(settings, dtype, device), settings["model_type"]
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        std, mean = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2, 0.0
        if "norm" in name:  # where transformers has put it: at 1, or at 0 if it scales by 1 + w
            mean = parameter.data.flatten()[0].item()
        elif name.endswith("dt_bias"):  # so that some heads remember for hundreds of tokens
            std, mean = 2.0, -3.0
        elif name.endswith(("router.scale", "per_expert_scale")):
            mean = 1.0
        elif name.endswith(("gate_up_proj_bias", "down_proj_bias")):
            std = 0.2
        elif name.endswith("embed_tokens.weight") and _has_untied_experts(model.config):
            std = spreading_embedding_std(model.config)
        parameter.data.normal_(mean, std, generator=generator)
        if name.endswith("q_norm.weight") and family == "gemma4_text":  # whose scores have no other scale
            parameter.data *= len(parameter) ** -0.5
        elif name.endswith("router.proj.weight"):  # whose input Gemma 4 scales down
            parameter.data *= parameter.shape[1] ** 0.5
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.0, generator=generator)
        elif name.endswith("expert_bias"):
            buffer.normal_(0.0, 0.05, generator=generator)
    return model.eval()


def spreading_embedding_std(config: Any) -> float:
    """Beside a smaller embedding, random layers make all tokens alike, and a few experts get them all."""
    return max(config.hidden_size**-0.5, config.num_hidden_layers / 4)


def _has_untied_experts(config: Any) -> bool:
    return bool(getattr(config, "num_experts", 0)) and not config.tie_word_embeddings


def parse_shape(text: str) -> tuple[str, dict[str, Any]]:
    """A name from `SHAPES` or `MOE_SHAPES`, or the six sizes of a Llama."""
    if text.lower() in (named := SHAPES | MOE_SHAPES):
        return text.lower(), named[text.lower()]
    try:
        return text, shape("llama", *parse_sizes("decode", text, DIMS))
    except ValueError as error:
        raise ValueError(f"{error}, or one of {', '.join(named)}") from None
