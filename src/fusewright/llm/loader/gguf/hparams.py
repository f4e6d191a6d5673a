"""A file's hyperparameters as a `ModelSpec`. No key is passed over in silence, unless it is inert."""

import warnings
from dataclasses import replace

from fusewright.llm.models.family import Family
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.rope import with_freq_factors
from fusewright.llm.models.spec import ModelSpec

# Keys that play no part in generation, and keys that play none at these values.
_DESCRIPTIVE = ("vocab_size", "pooling_type", "rope.scaling.finetuned", "tensor_data_layout")
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.sliding_window": 0,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


def build_spec(name: str, family: Family, file: HParams) -> ModelSpec:
    spec = family.gguf.read_spec(file) if family.gguf.read_spec else family.build_spec(file.config())
    if file.unread.get("expert_count"):
        file.fail("expert_count", "be 0: this architecture's mixtures of experts are not supported")
    if "rope_freqs.weight" in file.tensors:
        divisors = file.take("rope_freqs.weight")
        spec = spec.with_ropes({rope: with_freq_factors(rope, divisors) for rope in spec.ropes})
    scale = file.number("rope.scaling.attn_factor", 1.0)  # with any scaling, and on top of YaRN's own
    scaled = {
        rope: replace(rope, attention_factor=rope.attention_factor * scale) if any(rope.inv_freq) else rope
        for rope in spec.ropes
    }
    _warn_of_unread(name, file)
    return spec.with_ropes(scaled)


def _warn_of_unread(name: str, file: HParams) -> None:
    """llama.cpp reads these for other architectures or not at all, but whoever wrote them meant something."""
    if unread := [
        file.prefix + key
        for key, value in file.unread.items()
        if key not in _DESCRIPTIVE and value != _NEUTRAL.get(key)
    ]:
        warnings.warn(
            f"{name}: these keys have no effect on its architecture: {', '.join(unread)}", stacklevel=2
        )
