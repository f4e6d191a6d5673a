"""Qwen2 and Qwen2.5, whose QKV biases have no flag in the config."""

from typing import Any

from fusewright.llm.models.dense import GGUF_NAMES, HF_NAMES, dense_spec
from fusewright.llm.models.family import Family, GGUFLayout
from fusewright.llm.models.spec import ModelSpec


def build_spec(config: Any) -> ModelSpec:
    # transformers has already set `sliding_window` to None unless `use_sliding_window` is on.
    return dense_spec(config, sliding_window=config.sliding_window, qkv_bias=True)


GGUF = GGUFLayout("qwen2", GGUF_NAMES)
FAMILY = Family("qwen2", "Qwen2ForCausalLM", build_spec, HF_NAMES, GGUF, title="Qwen2, Qwen2.5")
