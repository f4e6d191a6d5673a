"""Qwen3.5, 3.6 and 3.8: three gated delta layers to each layer of gated attention."""

from typing import Any

import torch
from torch import Tensor

from fusewright.llm.models import dense
from fusewright.llm.models.dense import check, size
from fusewright.llm.models.family import Family, GGUFLayout, Restore, WeightNames, unshift_norm
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import (
    MAX_CONV_WIDTH,
    MAX_DELTA_HEAD_DIM,
    GatedDeltaSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
)


def mtp_layer_names(names: WeightNames) -> dict[str, str]:
    own = {role: name for role, name in names.items() if "{}" in name}
    return {f"mtp_{role}": name.replace("model.layers.{}", "mtp.layers.0") for role, name in own.items()}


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
    "mtp_embedding_norm": "mtp.pre_fc_norm_embedding",
    "mtp_hidden_norm": "mtp.pre_fc_norm_hidden",
    "mtp_fc": "mtp.fc",
    "mtp_head_norm": "mtp.norm",
    **mtp_layer_names(dense.HF_NAMES),
}
GGUF_NAMES = dense.GGUF_NAMES | {
    "mlp_norm": "blk.{}.post_attention_norm",
    "delta_qkv": "blk.{}.attn_qkv",
    "delta_z": "blk.{}.attn_gate",
    "delta_b": "blk.{}.ssm_beta",
    "delta_a": "blk.{}.ssm_alpha",
    "conv": "blk.{}.ssm_conv1d",
    "a_log": "blk.{}.ssm_a",
    "dt_bias": "blk.{}.ssm_dt.bias",
    "delta_norm": "blk.{}.ssm_norm",
    "delta_out": "blk.{}.ssm_out",
    "embedding_norm": "blk.{}.nextn.enorm",
    "hidden_norm": "blk.{}.nextn.hnorm",
    "fc": "blk.{}.nextn.eh_proj",
    "head_norm": "blk.{}.nextn.shared_head_norm",
}
GGUF_FUSED = {
    **dict.fromkeys(("delta_qkv", "delta_z"), "blk.{}.attn_qkv_gate"),
    **dict.fromkeys(("delta_b", "delta_a"), "blk.{}.ssm_beta_alpha"),
}


def build_spec(config: Any) -> ModelSpec:
    return model_spec(config, dense.mlp_spec(config))


def model_spec(config: Any, mlp: MLPSpec | MoESpec) -> ModelSpec:
    check.choice("hidden_act", config.hidden_act, ("silu", "swish"))  # which the convolution uses too
    # transformers ignores these two, and other engines apply them.
    check.choice("output_gate_type", getattr(config, "output_gate_type", None) or "silu", ("silu", "swish"))
    if not getattr(config, "attn_output_gate", True):
        check.fail("attn_output_gate", "be true", False)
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
    eps = dense.norm_eps(config)
    layers = [LayerSpec(mixer, mlp, eps) for mixer in dense.by_layer_type(config, mixers)]
    return dense.model_spec(config, layers, norm_offset=1.0)


def read_spec(file: HParams) -> ModelSpec:
    return build_spec(read_config(file))


def read_config(file: HParams, **more: Any) -> Any:
    """The file counts its MTP layers as further blocks. Its tensors tell which layers are recurrent."""
    num_layers = file.num_layers - file.integer("nextn_predict_layers", 0, low=0, high=file.num_layers - 1)
    file.ignore("full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections")
    is_recurrent = (GGUF_NAMES["a_log"].format(i) in file.tensors for i in range(num_layers))
    num_v_heads = file.integer("ssm.time_step_rank")
    return file.config(
        num_hidden_layers=num_layers,
        layer_types=["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent],
        rope_parameters=file.rope_parameters(partial=True),
        linear_num_key_heads=file.integer("ssm.group_count"),
        linear_num_value_heads=num_v_heads,
        linear_key_head_dim=file.integer("ssm.state_size"),
        linear_value_head_dim=file.integer("ssm.inner_size") // num_v_heads,
        linear_conv_kernel_dim=file.integer("ssm.conv_kernel"),
        **more,
    )


def restore(role: str, mixer: MixerSpec) -> Restore:
    if isinstance(mixer, GatedDeltaSpec):
        match role:
            case "delta_qkv" | "conv":
                qk = torch.arange(2 * mixer.k_size)
                return Restore(torch.cat((qk, len(qk) + _value_order(mixer, mixer.v_head_dim))))
            case "delta_z":
                return Restore(_value_order(mixer, mixer.v_head_dim))
            case "delta_a" | "delta_b" | "dt_bias":
                return Restore(_value_order(mixer, 1))
            case "a_log":
                return Restore(_value_order(mixer, 1), values=lambda rate: rate.float().neg().log())
            case "delta_out" if mixer.num_v_heads > mixer.num_k_heads:
                return Restore(columns=_value_order(mixer, mixer.v_head_dim))
            case "delta_norm":
                return Restore()
    return unshift_norm(role, mixer)


def _value_order(mixer: GatedDeltaSpec, head_dim: int) -> Tensor:
    """In the file, value head h reads key head h % num_k_heads."""
    channels = torch.arange(mixer.num_v_heads * head_dim)
    return channels.view(-1, mixer.num_k_heads, head_dim).transpose(0, 1).flatten()


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    build_spec,
    HF_NAMES,
    GGUFLayout("qwen35", GGUF_NAMES, read_spec, restore, GGUF_FUSED),
    title="Qwen3.5, 3.6 and 3.8",
    multimodal={"qwen3_5": "Qwen3_5ForConditionalGeneration"},
    ignored=("mtp.", "model.mtp."),
)
