"""A file's `general.sampling` keys and end tokens, as a transformers generation config."""

import warnings
from collections.abc import Mapping
from typing import Any

from fusewright.llm.loader.gguf.vocab import Vocab

_PREFIX = "general.sampling."
_SETTINGS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Parameters that do nothing while the key that turns their sampler on is 0.
_SWITCHES = {
    **dict.fromkeys(("xtc_probability", "xtc_threshold"), "xtc_probability"),
    **dict.fromkeys(("mirostat", "mirostat_tau", "mirostat_eta"), "mirostat"),
}


def generation_config(name: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    config = {setting: keys.pop(key) for key, setting in _SETTINGS.items() if key in keys}
    if keys.get("penalty_last_n") == 0:
        config.pop("repetition_penalty", None)
    if keys.get("penalty_last_n") == -1 or config.get("repetition_penalty", 1) == 1:
        keys.pop("penalty_last_n", None)  # -1 is the whole context, as ours is
    if ignored := [_PREFIX + key for key in keys if key not in _SWITCHES or keys.get(_SWITCHES[key])]:
        warnings.warn(f"{name}: these sampling settings are not applied: {', '.join(ignored)}", stacklevel=2)

    vocab = Vocab(metadata)
    if suppressed := vocab.fields.get("suppress_tokens"):
        config["suppress_tokens"] = suppressed
    return {"eos_token_id": vocab.eog_ids, "do_sample": "temperature" in config, **config}
