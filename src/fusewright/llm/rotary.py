"""RoPE frequencies, with the scalings that stretch a model's context."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fusewright.runtime.checks import Checks

# The other kinds change their frequencies as a sequence grows, which would outdate the cache.
KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position, for each channel of a head
    amplitude: float  # what cos and sin are multiplied by
    context: int  # the positions that the model is meant for

    def slowed(self, divisors: torch.Tensor) -> "Rotary":
        """With a divisor for each pair of channels, which is how a GGUF file gives Llama 3's scaling."""
        if divisors.shape != (pairs := len(self.frequencies) // 2,) or not (divisors > 0).all():
            Checks("config").fail("rope_freqs.weight", f"be {pairs} positive numbers", list(divisors.shape))
        return replace(
            self, frequencies=tuple((torch.tensor(self.frequencies) / divisors.repeat(2)).tolist())
        )


def read_rotary(source: Any, head_dim: int) -> Rotary:
    """From a transformers config, which has moved the older spellings into `rope_parameters`."""
    check, parameters = Checks("config"), source.rope_parameters
    kind = parameters.get("rope_type", "default")
    check.choice("rope_type", kind, KINDS)
    if (partial := parameters.get("partial_rotary_factor")) not in (None, 1):
        check.fail("partial_rotary_factor", "be 1", partial)
    check.number("rope_theta", parameters.get("rope_theta"), 1)

    # Models were trained with these float32 roundings, so higher precision would be less right.
    if kind == "default":
        half, amplitude = 1 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1
    else:
        half, amplitude = ROPE_INIT_FUNCTIONS[kind](source)
    context = source.max_position_embeddings
    if kind == "yarn" and parameters.get("factor"):  # Qwen's recipe leaves max_position_embeddings as it was
        context = max(context, int(parameters["factor"] * parameters["original_max_position_embeddings"]))
    return Rotary(tuple(half.tolist()) * 2, float(amplitude), context)
