"""Ministral 3: Mistral with YaRN, whose queries grow past the original context."""

from typing import Any

from fusewright.llm.models import dense, mistral
from fusewright.llm.models.family import Family, GGUFLayout, unpermute_qk
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.spec import MAX_POSITIONS, ModelSpec


def build_spec(config: Any) -> ModelSpec:
    growth = config.rope_parameters.get("llama_4_scaling_beta")
    interval = config.rope_parameters.get("original_max_position_embeddings")
    dense.check.number("llama_4_scaling_beta", growth, 0)
    dense.check.integer("original_max_position_embeddings", interval, 1, MAX_POSITIONS)
    return dense.dense_spec(
        config, sliding_window=config.sliding_window, query_growth=growth, query_growth_interval=interval
    )


def read_spec(file: HParams) -> ModelSpec:
    """Mistral Small 3 has this architecture too, with neither YaRN nor growth."""
    rope = file.rope_parameters()
    yarn = {
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1),
        "mscale": 1.0,
        "mscale_all_dim": file.number("rope.scaling.yarn_log_multiplier", 0),
    }
    return dense.dense_spec(
        file.config(rope_parameters=rope | yarn if rope["rope_type"] == "yarn" else rope),
        query_growth=file.number("attention.temperature_scale", 0),
        query_growth_interval=min(file.original_context, MAX_POSITIONS),
    )


FAMILY = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    build_spec,
    dense.HF_NAMES,
    GGUFLayout("mistral3", dense.GGUF_NAMES, read_spec, unpermute_qk),
    title="Ministral 3",
    multimodal=mistral.MULTIMODAL,
)
