"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, moe
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MAX_POSITIONS, LayerSpec, ModelSpec

HF_NAMES = {
    **dense.HF_NAMES,
    **moe.HF_NAMES,
    "sinks": "model.layers.{}.self_attn.sinks",
    "router": "model.layers.{}.mlp.router",
}
GGUF_NAMES = {
    **dense.GGUF_NAMES,
    **moe.GGUF_NAMES,
    "sinks": "blk.{}.attn_sinks.weight",
    "mlp_norm": "blk.{}.post_attention_norm",
}
GGUF_YARN = {"truncate": False}  # no key says so, and llama.cpp rounds the ramp to whole channels
_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # older configs lack them


def build_spec(config: Any) -> ModelSpec:
    """A softmax over the chosen logits equals one over all of them, renormalised."""
    swiglu = {key: dense.positive(config, key) if hasattr(config, key) else _SWIGLU[key] for key in _SWIGLU}
    experts = moe.moe_spec(config, "num_experts_per_tok", "intermediate_size", bias=True, **swiglu)
    bias, eps = config.attention_bias, dense.norm_eps(config)
    attention = dense.attention_spec(config, qkv_bias=bias, out_bias=bias, sinks=True)
    windows = {"sliding_attention": dense.window_size(config.sliding_window), "full_attention": MAX_POSITIONS}
    mixers = {name: replace(attention, window=window) for name, window in windows.items()}
    layers = [LayerSpec(mixer, experts, eps) for mixer in dense.by_layer_type(config, mixers)]
    return dense.model_spec(config, layers)


def read_spec(file: HParams) -> ModelSpec:
    sizes, rope = moe.read_sizes(file), file.rope_parameters()
    file.ignore("feed_forward_length")
    config = file.config(
        num_local_experts=sizes.pop("num_experts"),
        intermediate_size=sizes.pop("moe_intermediate_size"),
        **sizes,
        sliding_window=file.integer("attention.sliding_window"),
        rope_parameters=rope | GGUF_YARN if rope["rope_type"] == "yarn" else rope,
    )
    return build_spec(config)


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    build_spec,
    HF_NAMES,
    GGUFLayout("gpt-oss", GGUF_NAMES, read_spec),
    title="gpt-oss",
    overflows_float16=True,
    interleaves_experts=True,
)
