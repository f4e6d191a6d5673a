"""Gemma 3: GeGLU, four 1 + w norms a layer, and local and global layers with a RoPE each."""

from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.dense import check
from fusewright.llm.models.family import Family, GGUFLayout, unshift_norm
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MAX_POSITIONS, AttentionSpec, LayerSpec, ModelSpec

HF_NAMES = dense.HF_NAMES | dense.HF_POST_NORMS | {"mlp_norm": "model.layers.{}.pre_feedforward_layernorm"}
GGUF_NAMES = dense.GGUF_NAMES | dense.GGUF_POST_NORMS
LAYER_TYPES = ("sliding_attention", "full_attention")
_LAYERS_OF_27B = 62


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


def read_spec(file: HParams) -> ModelSpec:
    window = file.integer("attention.sliding_window", 0, low=0)
    period = file.integer("attention.sliding_window_pattern", 6) if window else 1
    # No key holds the attention scale. llama.cpp knows the one model that differs by its depth.
    width_per_head = file.size("hidden_size") // file.size("num_attention_heads")
    config = file.config(
        sliding_window=window or None,
        layer_types=[LAYER_TYPES[(i + 1) % period == 0] for i in range(file.num_layers)],
        rope_parameters=read_ropes(file),
        query_pre_attn_scalar=width_per_head if file.num_layers == _LAYERS_OF_27B else file.head_dim,
        final_logit_softcapping=file.number("final_logit_softcapping", 0) or None,
    )
    return build_spec(config)


def read_ropes(file: HParams) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 10_000.0)}
    return {"sliding_attention": local, "full_attention": file.rope_parameters()}


FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    build_spec,
    HF_NAMES,
    GGUFLayout("gemma3", GGUF_NAMES, read_spec, unshift_norm),
    title="Gemma 3",
    multimodal={"gemma3": "Gemma3ForConditionalGeneration"},
    overflows_float16=True,
)
