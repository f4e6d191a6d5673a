"""RoPE frequencies, with the scalings that extend a model's context."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fusewright.llm.models.spec import RopeSpec
from fusewright.runtime.checks import Checks

# The other types change their frequencies with every token, which would invalidate the KV cache.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")

_check = Checks("config")


def rope_spec(
    config: Any, head_dim: int, layer_type: str | None, *, allow_partial: bool, allow_long: bool
) -> RopeSpec:
    """From a transformers config, which has moved the older spellings into `rope_parameters`."""
    parameters = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
    rope_type = parameters.get("rope_type", "default")
    _check.choice("rope_type", rope_type, ROPE_TYPES + ("longrope",) * allow_long)
    _check.number("rope_theta", parameters.get("rope_theta"), 1)
    _check.integer("max_position_embeddings", config.max_position_embeddings, 1)
    share = 1 if parameters.get("partial_rotary_factor") is None else parameters["partial_rotary_factor"]
    _check.number("partial_rotary_factor", share, 0, 1)
    # The proportional type pairs all channels, and gives the later pairs a frequency of 0.
    rotary_dim = head_dim if rope_type == "proportional" else int(head_dim * share)
    if rotary_dim != head_dim and not (allow_partial and rotary_dim and rotary_dim % 2 == 0):
        expected = "leave an even number of channels to rotate" if allow_partial else "be 1"
        _check.fail("partial_rotary_factor", expected, share)

    # Models were trained with these float32 roundings, so higher precision would be less right.
    if rope_type == "default":
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        return RopeSpec(tuple((1 / parameters["rope_theta"] ** exponents).tolist()))
    compute = partial(ROPE_INIT_FUNCTIONS[rope_type], config, layer_type=layer_type)
    inv_freq, factor = compute()
    long_inv_freq = tuple(compute(seq_len=2**31)[0].tolist()) if rope_type == "longrope" else None
    return RopeSpec(tuple(inv_freq.tolist()), float(factor), long_inv_freq)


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
