"""Phi-3 and Phi-4: fused projections, partial rotation and LongRoPE."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import ModelSpec

FUSED = {
    "model.layers.{}.self_attn.qkv_proj": ("q", "k", "v"),
    "model.layers.{}.mlp.gate_up_proj": ("gate", "up"),
}
GGUF_NAMES = dense.GGUF_NAMES | {"gate": dense.GGUF_NAMES["up"]}


def build_spec(config: Any) -> ModelSpec:
    spec = dense.dense_spec(config, sliding_window=config.sliding_window, partial_rope=True, long_rope=True)
    if spec.ropes[0].long_inv_freq is None:
        return spec
    short_context = config.rope_parameters["original_max_position_embeddings"]
    dense.check.integer("original_max_position_embeddings", short_context, 1)
    return replace(spec, short_context=short_context)


def read_spec(file: HParams) -> ModelSpec:
    """llama.cpp turns the sliding window off, but the models were trained with it, so it is applied."""
    rope = file.rope_parameters(partial=True)
    if "rope_factors_long.weight" in file.tensors:
        rope |= {
            f"{kind}_factor": file.take(f"rope_factors_{kind}.weight").tolist() for kind in ("short", "long")
        }
        # `rope.scaling.attn_factor` holds the whole attention factor.
        rope |= {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
        rope["original_max_position_embeddings"] = file.original_context
    config = file.config(
        rope_parameters=rope,
        original_max_position_embeddings=file.original_context,
        sliding_window=file.integer("attention.sliding_window", 0, low=0) or None,
    )
    return build_spec(config)


GGUF = GGUFLayout("phi3", GGUF_NAMES, read_spec)
FAMILY = Family(
    "phi3", "Phi3ForCausalLM", build_spec, dense.HF_NAMES, GGUF, title="Phi-3, Phi-3.5, Phi-4", fused=FUSED
)
