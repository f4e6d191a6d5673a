"""Gemma 4 12B: a model type of its own, whose text model is Gemma 4's without per-layer embeddings."""

from fusewright.llm.models import gemma4
from fusewright.llm.models.family import Family

FAMILY = Family(
    "gemma4_unified_text",
    "Gemma4UnifiedForCausalLM",
    gemma4.model_spec,
    gemma4.HF_NAMES,
    gemma4.GGUF,
    title="Gemma 4 12B",
    multimodal={"gemma4_unified": "Gemma4UnifiedForConditionalGeneration"},
    per_layer_settings=gemma4.FAMILY.per_layer_settings,
)
