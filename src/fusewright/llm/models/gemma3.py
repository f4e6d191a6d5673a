"""Gemma 3: GeGLU, four 1 + w norms a layer, and local and global layers with a RoPE each."""

from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.dense import check
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import MAX_POSITIONS, AttentionSpec, LayerSpec, ModelSpec

HF_NAMES = dense.HF_NAMES | {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
    "post_mlp_norm": "model.layers.{}.post_feedforward_layernorm",
}
LAYER_TYPES = ("sliding_attention", "full_attention")


def build_spec(config: Any) -> ModelSpec:
    # transformers ignores a cap on attention here and other engines apply it, so neither answer is safe.
    for name in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, name):
            check.fail(name, "be off", getattr(config, name))
    scale = dense.positive(config, "query_pre_attn_scalar") ** -0.5
    mixers = {name: attention_spec(config, name, scale=scale) for name in layer_types(config)}
    mlp, eps = dense.mlp_spec(config, "hidden_activation"), dense.norm_eps(config)
    layers = [LayerSpec(mixers[name], mlp, eps, post_norms=True) for name in config.layer_types]
    return model_spec(config, layers, norm_offset=1.0)


def layer_types(config: Any) -> set[str]:
    return set(dense.by_layer_type(config, {name: name for name in LAYER_TYPES}))


def attention_spec(config: Any, layer_type: str, **fields: Any) -> AttentionSpec:
    window = dense.window_size(config.sliding_window) if layer_type == "sliding_attention" else MAX_POSITIONS
    bias = config.attention_bias
    return dense.attention_spec(
        config, layer_type=layer_type, window=window, qkv_bias=bias, out_bias=bias, qk_norm=True, **fields
    )


def model_spec(config: Any, layers: list[LayerSpec], **fields: Any) -> ModelSpec:
    is_capped = config.final_logit_softcapping is not None
    return dense.model_spec(
        config,
        layers,
        embedding_scale=dense.size(config, "hidden_size") ** 0.5,
        logit_softcap=dense.positive(config, "final_logit_softcapping") if is_capped else None,
        **fields,
    )


FAMILY = Family("gemma3_text", "Gemma3ForCausalLM", build_spec, HF_NAMES)
