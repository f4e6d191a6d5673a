"""Mistral: Llama with a sliding window. Its GGUF files have the architecture `llama`."""

from typing import Any

from fusewright.llm.models import llama
from fusewright.llm.models.dense import HF_NAMES, dense_spec
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    return dense_spec(config, sliding_window=config.sliding_window)


MULTIMODAL = {"mistral3": "Mistral3ForConditionalGeneration"}
FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    build_spec,
    HF_NAMES,
    llama.GGUF,
    title="Mistral, Mistral Small 3",
    multimodal=MULTIMODAL,
)
