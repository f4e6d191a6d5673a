"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from fusewright.llm.models.dense import GGUF_NAMES, HF_NAMES, dense_spec
from fusewright.llm.models.family import Family, GGUFLayout, unpermute_qk
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return dense_spec(config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


GGUF = GGUFLayout("llama", GGUF_NAMES, restore=unpermute_qk)
FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    build_spec,
    HF_NAMES,
    GGUF,
    title="Llama 2 and 3, SmolLM2",
    run_on="SmolLM2-135M-Instruct",
)
