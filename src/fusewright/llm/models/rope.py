"""RoPE frequencies, with the scalings that extend a model's context."""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fusewright.llm.models.spec import RopeSpec
from fusewright.runtime.checks import Checks

# The other types change their frequencies as a sequence grows, which would invalidate the KV cache.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

_check = Checks("config")


def rope_spec(config: Any, head_dim: int) -> RopeSpec:
    """From a transformers config, which has moved the older spellings into `rope_parameters`."""
    parameters = config.rope_parameters
    rope_type = parameters.get("rope_type", "default")
    _check.choice("rope_type", rope_type, ROPE_TYPES)
    if (partial := parameters.get("partial_rotary_factor")) not in (None, 1):
        _check.fail("partial_rotary_factor", "be 1", partial)
    _check.number("rope_theta", parameters.get("rope_theta"), 1)

    # Models were trained with these float32 roundings, so higher precision would be less right.
    if rope_type == "default":
        inv_freq, factor = (
            1 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim),
            1,
        )
    else:
        inv_freq, factor = ROPE_INIT_FUNCTIONS[rope_type](config)
    return RopeSpec(tuple(inv_freq.tolist()), float(factor))


def max_positions(config: Any) -> int:
    """Qwen's recipe for YaRN leaves `max_position_embeddings` as it was, so the factor extends it."""
    parameters, positions = config.rope_parameters, config.max_position_embeddings
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        return max(positions, int(parameters["factor"] * parameters["original_max_position_embeddings"]))
    return positions


def with_freq_factors(rope: RopeSpec, factors: torch.Tensor) -> RopeSpec:
    """Divide each frequency by its factor, which is how a GGUF file gives Llama 3's scaling."""
    if factors.shape != (len(rope.inv_freq),) or not (factors > 0).all():
        _check.fail("rope_freqs.weight", f"be {len(rope.inv_freq)} positive numbers", list(factors.shape))
    return replace(rope, inv_freq=tuple((torch.tensor(rope.inv_freq) / factors).tolist()))
