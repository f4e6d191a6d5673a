"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from fusewright.llm.models.dense import GGUF_NAMES, HF_NAMES, dense_spec
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return dense_spec(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


FAMILY = Family(
    "llama", "LlamaForCausalLM", build_spec, HF_NAMES, GGUFLayout("llama", GGUF_NAMES, permutes_qk=True)
)
