"""Gemma 4: Gemma 3 with plain norms, wider global heads, shared KV and per-layer embeddings."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, gemma3
from fusewright.llm.models.dense import check
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import LayerSpec, ModelSpec

HF_NAMES = gemma3.HF_NAMES | {
    "per_layer_embedding": "model.embed_tokens_per_layer",
    "per_layer_projection": "model.per_layer_model_projection",
    "per_layer_norm": "model.per_layer_projection_norm",
    "per_layer_gate": "model.layers.{}.per_layer_input_gate",
    "per_layer_down": "model.layers.{}.per_layer_projection",
    "post_per_layer_norm": "model.layers.{}.post_per_layer_input_norm",
    "layer_scalar": "model.layers.{}.layer_scalar",
}


def build_spec(config: Any) -> ModelSpec:
    if config.enable_moe_block:
        check.fail("enable_moe_block", "be false, as mixtures of experts are not supported", True)
    if config.use_bidirectional_attention == "all":  # "vision" leaves text causal
        check.fail("use_bidirectional_attention", "be off or 'vision'", "'all'")
    per_layer_size = config.hidden_size_per_layer_input or 0
    check.integer("hidden_size_per_layer_input", per_layer_size, 0, 2**14)
    if per_layer_size and config.vocab_size_per_layer_input != config.vocab_size:
        expected = f"equal vocab_size, {config.vocab_size}"
        check.fail("vocab_size_per_layer_input", expected, config.vocab_size_per_layer_input)

    mixers = {
        name: gemma3.attention_spec(
            config.per_layer_config[name],
            name,
            scale=1.0,
            v_norm=True,
            v_from_k=config.attention_k_eq_v and name == "full_attention",
        )
        for name in gemma3.layer_types(config)
    }
    types = config.layer_types
    check.integer("num_kv_shared_layers", config.num_kv_shared_layers, 0, len(types))
    first_shared = len(types) - config.num_kv_shared_layers
    sources = {name: index for index, name in enumerate(types[:first_shared])}  # the last of each type
    if sources.keys() != mixers.keys():
        check.fail("num_kv_shared_layers", "leave a layer of each type", config.num_kv_shared_layers)

    mlp, eps = dense.mlp_spec(config, "hidden_activation"), dense.norm_eps(config)
    late_mlp = replace(mlp, intermediate_size=mlp.intermediate_size * (1 + config.use_double_wide_mlp))
    parts = [(mixers[name], mlp) for name in types[:first_shared]]
    parts += [(replace(mixers[name], kv_source=sources[name]), late_mlp) for name in types[first_shared:]]
    layers = [LayerSpec(*part, eps, post_norms=True, layer_scalar=True) for part in parts]
    return gemma3.model_spec(config, layers, per_layer_size=per_layer_size)


FAMILY = Family("gemma4_text", "Gemma4ForCausalLM", build_spec, HF_NAMES)
