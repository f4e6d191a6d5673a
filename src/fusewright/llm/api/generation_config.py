"""Checks, at load, of a checkpoint's generation config."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import transformers

from fusewright.llm.api.options import CHECKPOINT_SETTINGS, GenerateKwargs, resolve

# Settings that choose how transformers computes or returns an answer, and not which answer.
_NO_EFFECT_ON_TEXT = re.compile(
    r"_.*|transformers_version|(bos|pad|decoder_start)_token_id|output_.*|return_dict_in_generate|.*cache.*"
    r"|.*compile.*|.*assistant.*|.*_lookbehind|prompt_lookup_num_tokens|max_matching_ngram_size|use_mtp"
    r"|speculation_type|continuous_batching_config|prefill_chunk_size|low_memory|renormalize_logits"
)
# Any other setting is off when it is zero, false or empty, unless it is a token id.
_OFF_AT_ONE = frozenset(
    "num_beams num_beam_groups num_return_sequences typical_p guidance_scale length_penalty"
    " encoder_repetition_penalty".split()
)


def check_generation_config(config: Mapping[str, Any], source: str) -> None:
    """Refuse a bad value, and warn of each setting that is not applied. Both name `source`."""
    try:
        resolve({"seed": 0}, config, owner=source)  # with a seed, PyTorch's random stream is left alone
    except TypeError as error:
        raise ValueError(str(error)) from None
    known = {*transformers.GenerationConfig().to_dict(), *GenerateKwargs.__annotations__}
    if ignored := [
        name
        for name, value in config.items()
        if name in known - CHECKPOINT_SETTINGS
        and not _NO_EFFECT_ON_TEXT.fullmatch(name)
        and _is_on(name, value)
    ]:
        warnings.warn(
            f"{source}: these generation settings are not applied: {', '.join(ignored)}", stacklevel=3
        )


def _is_on(name: str, value: Any) -> bool:
    if value is None:
        return False
    return value != 1 if name in _OFF_AT_ONE else name.endswith("_token_id") or bool(value)
