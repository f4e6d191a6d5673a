"""The supported families."""

from typing import Any

from fusewright.llm.models import llama, mistral, qwen2, qwen3
from fusewright.llm.models.family import Family

FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in (llama, mistral, qwen2, qwen3)}
GGUF_FAMILIES = {family.gguf.architecture: family for family in FAMILIES.values() if family.gguf}


def family_of(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"unsupported architecture {model_type!r}; supported are {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
