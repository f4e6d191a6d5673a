"""Qwen3.5's and 3.6's mixtures of experts. Each layer also has a shared expert, with a gate of its own."""

from typing import Any

from fusewright.llm.models import dense, moe, qwen3_5
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MLPSpec, ModelSpec

_EXPERTS = moe.HF_NAMES | {
    "shared_gate": "model.layers.{}.mlp.shared_expert.gate_proj",
    "shared_up": "model.layers.{}.mlp.shared_expert.up_proj",
    "shared_down": "model.layers.{}.mlp.shared_expert.down_proj",
    "shared_router": "model.layers.{}.mlp.shared_expert_gate",
}
HF_NAMES = qwen3_5.HF_NAMES | _EXPERTS | qwen3_5.mtp_layer_names(_EXPERTS)
GGUF_NAMES = {
    **qwen3_5.GGUF_NAMES,
    **moe.GGUF_NAMES,
    "shared_gate": "blk.{}.ffn_gate_shexp",
    "shared_up": "blk.{}.ffn_up_shexp",
    "shared_down": "blk.{}.ffn_down_shexp",
    "shared_router": "blk.{}.ffn_gate_inp_shexp",
}


def build_spec(config: Any) -> ModelSpec:
    shared = MLPSpec(dense.size(config, "shared_expert_intermediate_size"))
    return qwen3_5.model_spec(config, moe.moe_spec(config, shared=shared, shared_gate=True))


def read_spec(file: HParams) -> ModelSpec:
    file.ignore("feed_forward_length")
    sizes = moe.read_sizes(file) | {
        "shared_expert_intermediate_size": file.integer("expert_shared_feed_forward_length")
    }
    return build_spec(qwen3_5.read_config(file, **sizes, intermediate_size=None))


FAMILY = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    build_spec,
    HF_NAMES,
    GGUFLayout("qwen35moe", GGUF_NAMES, read_spec, qwen3_5.restore, qwen3_5.GGUF_FUSED | moe.GGUF_FUSED),
    title="Qwen3.5 and 3.6 MoE",
    multimodal={"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    ignored=qwen3_5.FAMILY.ignored,
)
