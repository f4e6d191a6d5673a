"""LFM2's mixtures of experts: a few dense layers, and then sigmoid routers with a bias on the choice."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, lfm2, moe
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MLPSpec, ModelSpec

HF_NAMES = lfm2.HF_NAMES | {
    "router": "model.layers.{}.feed_forward.gate",
    "selection_bias": "model.layers.{}.feed_forward.expert_bias",
    "experts_gate": "model.layers.{}.feed_forward.experts.w1",
    "experts_up": "model.layers.{}.feed_forward.experts.w3",
    "experts_down": "model.layers.{}.feed_forward.experts.w2",
}
GGUF_NAMES = lfm2.GGUF_NAMES | moe.GGUF_NAMES | {"selection_bias": "blk.{}.exp_probs_b.bias"}
_SIGMOID = 2  # as llama.cpp numbers its gating functions


def build_spec(config: Any) -> ModelSpec:
    spec = lfm2.model_spec(config, MLPSpec(dense.size(config, "intermediate_size")))
    dense.check.integer("num_dense_layers", first := config.num_dense_layers, 0)
    experts = moe.moe_spec(
        config,
        scoring="sigmoid",
        selection_bias=config.use_expert_bias,
        renormalize=config.norm_topk_prob,
        routed_scale=dense.positive(config, "routed_scaling_factor"),
    )
    sparse = (replace(layer, mlp=experts) for layer in spec.layers[first:])
    return replace(spec, layers=(*spec.layers[:first], *sparse))


def read_spec(file: HParams) -> ModelSpec:
    file.require("expert_gating_func", _SIGMOID, f"{_SIGMOID}, a sigmoid")
    config = lfm2.read_config(
        file,
        **moe.read_sizes(file),
        num_dense_layers=file.integer("leading_dense_block_count", 0, low=0),
        use_expert_bias=any(name.endswith(".exp_probs_b.bias") for name in file.tensors),
        routed_scaling_factor=file.number("expert_weights_scale", 1.0) or 1.0,
    )
    return build_spec(config)


FAMILY = Family(
    "lfm2_moe",
    "Lfm2MoeForCausalLM",
    build_spec,
    HF_NAMES,
    GGUFLayout("lfm2moe", GGUF_NAMES, read_spec, fused=moe.GGUF_FUSED),
    title="LFM2 MoE",
)
