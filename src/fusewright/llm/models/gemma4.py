"""Gemma 4: Gemma 3 with plain norms, wider global heads, shared KV, per-layer embeddings and experts."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, gemma3, moe
from fusewright.llm.models.dense import check
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.rope import with_freq_factors
from fusewright.llm.models.spec import LayerSpec, MLPSpec, ModelSpec, MoESpec

HF_NAMES = gemma3.HF_NAMES | {
    "per_layer_embedding": "model.embed_tokens_per_layer",
    "per_layer_projection": "model.per_layer_model_projection",
    "per_layer_norm": "model.per_layer_projection_norm",
    "per_layer_gate": "model.layers.{}.per_layer_input_gate",
    "per_layer_down": "model.layers.{}.per_layer_projection",
    "post_per_layer_norm": "model.layers.{}.post_per_layer_input_norm",
    "layer_scalar": "model.layers.{}.layer_scalar",
    **{role: name.replace(".mlp.", ".") for role, name in moe.HF_NAMES.items()},
    **{f"shared_{role}": dense.HF_NAMES[role] for role in ("gate", "up", "down")},
    "router": "model.layers.{}.router.proj",
    "router_norm": "model.layers.{}.router.scale",
    "expert_scales": "model.layers.{}.router.per_expert_scale",
    "experts_norm": "model.layers.{}.pre_feedforward_layernorm_2",
    "post_shared_mlp_norm": "model.layers.{}.post_feedforward_layernorm_1",
    "post_experts_norm": "model.layers.{}.post_feedforward_layernorm_2",
}
GGUF_NAMES = gemma3.GGUF_NAMES | {
    "per_layer_embedding": "per_layer_token_embd",
    "per_layer_projection": "per_layer_model_proj",
    "per_layer_norm": "per_layer_proj_norm",
    "per_layer_gate": "blk.{}.inp_gate",
    "per_layer_down": "blk.{}.proj",
    "post_per_layer_norm": "blk.{}.post_norm",
    "layer_scalar": "blk.{}.layer_output_scale.weight",
    **moe.GGUF_NAMES,
    **{f"shared_{role}": dense.GGUF_NAMES[role] for role in ("gate", "up", "down")},
    "router_norm": "blk.{}.ffn_gate_inp.scale",
    "expert_scales": "blk.{}.ffn_down_exps.scale",
    "experts_norm": "blk.{}.pre_ffw_norm_2",
    "post_shared_mlp_norm": "blk.{}.post_ffw_norm_1",
    "post_experts_norm": "blk.{}.post_ffw_norm_2",
}
_KV_HEADS = "attention.head_count_kv"


def build_spec(config: Any) -> ModelSpec:
    per_layer_size = config.hidden_size_per_layer_input or 0
    check.integer("hidden_size_per_layer_input", per_layer_size, 0, 2**14)
    if per_layer_size and config.vocab_size_per_layer_input != config.vocab_size:
        expected = f"equal vocab_size, {config.vocab_size}"
        check.fail("vocab_size_per_layer_input", expected, config.vocab_size_per_layer_input)
    spec = model_spec(config, per_layer_size)
    if not config.enable_moe_block:
        return spec
    layers = (replace(layer, mlp=_with_experts(config, layer.mlp)) for layer in spec.layers)
    return replace(spec, layers=tuple(layers))


def _with_experts(config: Any, mlp: MLPSpec | MoESpec) -> MoESpec:
    """The layer keeps its MLP, as a shared expert."""
    return moe.moe_spec(
        config,
        "top_k_experts",
        activation=mlp.activation,
        router_scale=config.hidden_size**-0.5,
        expert_scales=True,
        shared=mlp,
        separate_norms=True,
    )


def model_spec(config: Any, per_layer_size: int = 0) -> ModelSpec:
    if config.use_bidirectional_attention == "all":  # "vision" leaves text causal
        check.fail("use_bidirectional_attention", "be off or 'vision'", "'all'")
    mixers = {
        name: gemma3.attention_spec(
            _layer_config(config, name),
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


def _layer_config(config: Any, layer_type: str) -> Any:
    try:
        return config.per_layer_config[layer_type]
    except ValueError:
        check.fail("per_layer_config", f"be the same in all {layer_type} layers", "several")


def read_spec(file: HParams) -> ModelSpec:
    is_local = file.per_layer("attention.sliding_window_pattern")
    if is_local[-1] or not any(is_local):
        file.fail("attention.sliding_window_pattern", "have a local layer, and end with a global one")
    local, full = ([i for i, flag in enumerate(is_local) if bool(flag) == kind] for kind in (True, False))
    local_dim = file.integer("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        file.require(key, local_dim, f"the local head size, {local_dim}")
    num_shared = file.integer("attention.shared_kv_layers", 0, low=0, high=file.num_layers - 1)
    first_shared = file.num_layers - num_shared
    width = file.shared_by("feed_forward_length", range(first_shared))
    late_width = file.shared_by("feed_forward_length", range(first_shared, file.num_layers) or [0])
    if late_width not in (width, 2 * width):
        file.fail("feed_forward_length", "stay the same or double in the layers that share KV")
    full_heads = {"head_dim": file.head_dim, "num_key_value_heads": file.shared_by(_KV_HEADS, full)}
    file.ignore("expert_feed_forward_length")
    experts = moe.read_sizes(file, "top_k_experts") if file.get("expert_count") else {}
    config = file.config(
        layer_types=[gemma3.LAYER_TYPES[not flag] for flag in is_local],
        sliding_window=file.integer("attention.sliding_window"),
        head_dim=local_dim,
        num_key_value_heads=file.shared_by(_KV_HEADS, local),
        per_layer_config=dict.fromkeys(full, full_heads),
        attention_k_eq_v=not any(
            f"blk.{full[0]}.attn_{part}.weight" in file.tensors for part in ("v", "qkv")
        ),
        num_kv_shared_layers=num_shared,
        intermediate_size=width,
        use_double_wide_mlp=late_width > width,
        hidden_size_per_layer_input=file.integer("embedding_length_per_layer_input", 0, low=0),
        vocab_size_per_layer_input=file.vocab_size,
        rope_parameters=gemma3.read_ropes(file),
        final_logit_softcapping=file.number("final_logit_softcapping", 30) or None,
        enable_moe_block=bool(experts),
        **experts,
    )
    spec = build_spec(config)
    # The proportional RoPE of the global layers is stored as huge divisors of the later frequencies.
    rope = with_freq_factors(spec.attentions[full[0]].rope, file.take("rope_freqs.weight"))
    return spec.with_attentions(lambda i, mixer: mixer if is_local[i] else replace(mixer, rope=rope))


GGUF = GGUFLayout("gemma4", GGUF_NAMES, read_spec, fused=moe.GGUF_FUSED)
FAMILY = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    build_spec,
    HF_NAMES,
    GGUF,
    title="Gemma 4 E2B, E4B, 26B-A4B and 31B",
    multimodal={"gemma4": "Gemma4ForConditionalGeneration"},
    per_layer_settings=("head_dim", "num_key_value_heads"),
)
