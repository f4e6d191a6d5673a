"""Qwen3.5, 3.6 and 3.8: three gated delta layers to each layer of gated attention."""

from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.dense import check, size
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import (
    MAX_CONV_WIDTH,
    MAX_DELTA_HEAD_DIM,
    GatedDeltaSpec,
    LayerSpec,
    MixerSpec,
    ModelSpec,
)

HF_NAMES = dense.HF_NAMES | {
    "delta_qkv": "model.layers.{}.linear_attn.in_proj_qkv",
    "delta_z": "model.layers.{}.linear_attn.in_proj_z",
    "delta_b": "model.layers.{}.linear_attn.in_proj_b",
    "delta_a": "model.layers.{}.linear_attn.in_proj_a",
    "conv": "model.layers.{}.linear_attn.conv1d",
    "a_log": "model.layers.{}.linear_attn.A_log",
    "dt_bias": "model.layers.{}.linear_attn.dt_bias",
    "delta_norm": "model.layers.{}.linear_attn.norm",
    "delta_out": "model.layers.{}.linear_attn.out_proj",
}


def build_spec(config: Any) -> ModelSpec:
    check.choice("hidden_act", config.hidden_act, ("silu", "swish"))  # which the convolution uses too
    delta = GatedDeltaSpec(
        size(config, "linear_num_key_heads"),
        size(config, "linear_num_value_heads"),
        size(config, "linear_key_head_dim", MAX_DELTA_HEAD_DIM),
        size(config, "linear_value_head_dim", MAX_DELTA_HEAD_DIM),
        size(config, "linear_conv_kernel_dim", MAX_CONV_WIDTH),
    )
    if delta.num_v_heads % delta.num_k_heads:
        expected = f"be a multiple of linear_num_key_heads, {delta.num_k_heads}"
        check.fail("linear_num_value_heads", expected, delta.num_v_heads)
    # For text the three axes of its multimodal RoPE hold one position, so `mrope_section` changes nothing.
    bias = config.attention_bias
    attention = dense.attention_spec(
        config, partial_rope=True, qkv_bias=bias, out_bias=bias, qk_norm=True, output_gate=True
    )
    mixers: dict[str, MixerSpec] = {"linear_attention": delta, "full_attention": attention}
    mlp, eps = dense.mlp_spec(config), dense.norm_eps(config)
    layers = [LayerSpec(mixer, mlp, eps) for mixer in dense.by_layer_type(config, mixers)]
    return dense.model_spec(config, layers, norm_offset=1.0)


FAMILY = Family("qwen3_5_text", "Qwen3_5ForCausalLM", build_spec, HF_NAMES)
