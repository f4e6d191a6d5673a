"""The supported families."""

from typing import Any

from fusewright.llm.models import (
    gemma3,
    gemma4,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from fusewright.llm.models.family import Family

_MODULES = (llama, mistral, qwen2, qwen3, qwen3_5, gemma3, gemma4, lfm2, phi3, smollm3, ministral3, granite)
FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
GGUF_FAMILIES = {family.gguf.architecture: family for family in FAMILIES.values() if family.gguf}


def family_of(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"unsupported architecture {model_type!r}; supported are {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
