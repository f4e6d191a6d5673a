"""Qwen3, which RMS-normalises each query and key head before RoPE."""

from typing import Any

from fusewright.llm.models.dense import GGUF_NAMES, HF_NAMES, dense_spec
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return dense_spec(
        config, sliding_window=config.sliding_window, qkv_bias=bias, out_bias=bias, qk_norm=True
    )


GGUF = GGUFLayout("qwen3", GGUF_NAMES)
FAMILY = Family("qwen3", "Qwen3ForCausalLM", build_spec, HF_NAMES, GGUF, title="Qwen3")
