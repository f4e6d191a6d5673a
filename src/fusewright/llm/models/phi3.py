"""Phi-3 and Phi-4: fused projections, partial rotation and LongRoPE."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec

FUSED = {
    "model.layers.{}.self_attn.qkv_proj": ("q", "k", "v"),
    "model.layers.{}.mlp.gate_up_proj": ("gate", "up"),
}


def build_spec(config: Any) -> ModelSpec:
    spec = dense.dense_spec(config, sliding_window=config.sliding_window, partial_rope=True, long_rope=True)
    if spec.ropes[0].long_inv_freq is None:
        return spec
    short_context = config.rope_parameters["original_max_position_embeddings"]
    dense.check.integer("original_max_position_embeddings", short_context, 1)
    return replace(spec, short_context=short_context)


FAMILY = Family("phi3", "Phi3ForCausalLM", build_spec, dense.HF_NAMES, fused=FUSED)
