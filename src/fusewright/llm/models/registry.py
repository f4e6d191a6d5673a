"""The supported families."""

from typing import Any

from fusewright.llm.models import (
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    granite,
    lfm2,
    lfm2_moe,
    llama,
    ministral3,
    mistral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from fusewright.llm.models.family import Family

_MODULES = (
    *(llama, mistral, qwen2, qwen3, qwen3_5, gemma3, gemma4, gemma4_unified),
    *(lfm2, phi3, smollm3, ministral3, granite, olmo2),
    *(qwen3_moe, qwen3_5_moe, lfm2_moe, gpt_oss),
)
FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
MULTIMODAL_TYPES = tuple(dict.fromkeys(kind for family in FAMILIES.values() for kind in family.multimodal))
# Of the families that share an architecture, the first stands for all.
GGUF_FAMILIES = {family.gguf.architecture: family for family in reversed(FAMILIES.values())}


def family_of(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join(sorted((*FAMILIES, *MULTIMODAL_TYPES)))
        raise ValueError(f"unsupported architecture {model_type!r}; supported are {supported}")
    return FAMILIES[model_type]
