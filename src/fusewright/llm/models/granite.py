"""Granite: Llama with a multiplier on its embeddings, attention scores, branches and logits."""

from dataclasses import replace
from typing import Any

from fusewright.llm.models import dense, llama
from fusewright.llm.models.dense import positive
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    scale, multiplier = positive(config, "attention_multiplier"), positive(config, "residual_multiplier")
    spec = llama.build_spec(config).with_attentions(lambda _, mixer: replace(mixer, scale=scale))
    return replace(
        spec,
        layers=tuple(replace(layer, residual_multiplier=multiplier) for layer in spec.layers),
        embedding_scale=positive(config, "embedding_multiplier"),
        logit_scale=1 / positive(config, "logits_scaling"),
    )


FAMILY = Family("granite", "GraniteForCausalLM", build_spec, dense.HF_NAMES)
