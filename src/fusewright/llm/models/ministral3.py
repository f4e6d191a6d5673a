"""Ministral 3: Mistral with YaRN, whose queries grow past the original context."""

from typing import Any

from fusewright.llm.models import dense
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    growth = config.rope_parameters.get("llama_4_scaling_beta")
    interval = config.rope_parameters.get("original_max_position_embeddings")
    dense.check.number("llama_4_scaling_beta", growth, 0)
    dense.check.integer("original_max_position_embeddings", interval, 1, 2**24)
    return dense.dense_spec(
        config, sliding_window=config.sliding_window, query_growth=growth, query_growth_interval=interval
    )


FAMILY = Family("ministral3", "Ministral3ForCausalLM", build_spec, dense.HF_NAMES)
