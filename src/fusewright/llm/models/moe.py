"""What the families with a mixture of experts have in common."""

from typing import Any

from fusewright.llm.models.dense import size
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MoESpec
from fusewright.ops.moe import MAX_EXPERTS, MAX_TOP_K

# No checkpoint has the experts under these names: `loader/experts.py` derives the real ones from them.
HF_NAMES = {
    "router": "model.layers.{}.mlp.gate",
    "experts_gate": "model.layers.{}.mlp.experts.gate_proj",
    "experts_up": "model.layers.{}.mlp.experts.up_proj",
    "experts_down": "model.layers.{}.mlp.experts.down_proj",
}
GGUF_NAMES = {
    "router": "blk.{}.ffn_gate_inp",
    "experts_gate": "blk.{}.ffn_gate_exps",
    "experts_up": "blk.{}.ffn_up_exps",
    "experts_down": "blk.{}.ffn_down_exps",
}
GGUF_FUSED = dict.fromkeys(("experts_gate", "experts_up"), "blk.{}.ffn_gate_up_exps")


def moe_spec(
    config: Any, top_k_key: str = "num_experts_per_tok", size_key: str = "moe_intermediate_size",
    **fields: Any,
) -> MoESpec:  # fmt: skip
    count = size(config, "num_experts", MAX_EXPERTS)
    return MoESpec(count, size(config, top_k_key, min(count, MAX_TOP_K)), size(config, size_key), **fields)


def read_sizes(file: HParams, top_k_key: str = "num_experts_per_tok") -> dict[str, int]:
    """By their names in transformers' config."""
    return {
        "num_experts": file.integer("expert_count"),
        top_k_key: file.integer("expert_used_count"),
        "moe_intermediate_size": file.integer("expert_feed_forward_length"),
    }
