"""A file's hyperparameters as a `ModelSpec`. No key is passed over in silence, unless it is inert."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import MAX_LAYERS, ModelSpec
from fusewright.runtime.checks import Checks

# From transformers' names to the file's keys.
SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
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


class _HParams:
    """The keys under the architecture's name. Reading one takes it out of `unread`."""

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self._check, self.prefix = Checks(name), f"{metadata['general.architecture']}."
        self.unread = {
            key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)
        }

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 2**31) -> int:
        value = self.unread.pop(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # given per layer, and the same in all
            value = value[0]
        self._check.integer(self.prefix + key, value, low, high)
        return value

    def number(self, key: str, default: float) -> float:
        self._check.number(self.prefix + key, value := self.unread.pop(key, default), 0)
        return float(value)

    def choice(self, key: str, default: str, choices: tuple[str, ...]) -> str:
        self._check.choice(self.prefix + key, value := self.unread.pop(key, default), choices)
        return value

    def require(self, key: str, expected: Any, meaning: str) -> None:
        if (value := self.unread.pop(key, expected)) != expected:
            self._check.fail(self.prefix + key, f"be {meaning}", value)


def build_spec(
    name: str, family: Family, metadata: Mapping[str, Any], tensors: Mapping[str, Any]
) -> ModelSpec:
    hparams = _HParams(name, metadata)
    sizes = {
        field: hparams.integer(key, high=MAX_LAYERS if key == "block_count" else 2**31)
        for field, key in SIZE_KEYS.items()
    }
    if "token_embd.weight" not in tensors:
        raise ValueError(f"{name} is missing the tensor token_embd.weight")
    heads = sizes["num_attention_heads"]
    head_dim = hparams.integer("attention.key_length", 0, low=0) or sizes["hidden_size"] // heads
    for key in ("attention.value_length", "rope.dimension_count"):
        hparams.require(key, head_dim, f"the head size, {head_dim}")
    hparams.require("attention.causal", True, "true")
    settings = sizes | {
        "vocab_size": int(tensors["token_embd.weight"].shape[-1]),
        "num_key_value_heads": hparams.integer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": hparams.number("attention.layer_norm_rms_epsilon", 1e-5),
        "rope_parameters": _rope_parameters(hparams, sizes["max_position_embeddings"]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    try:
        config = transformers.CONFIG_MAPPING[family.model_type].from_dict(settings)
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"{name} does not describe a valid model: {error}") from error
    spec = family.build_spec(config)

    scale = hparams.number("rope.scaling.attn_factor", 1.0)  # with any scaling, and on top of YaRN's own
    _warn_of_unread(name, hparams)
    return spec.with_ropes(
        {rope: replace(rope, attention_factor=rope.attention_factor * scale) for rope in spec.ropes}
    )


def _rope_parameters(hparams: _HParams, context_length: int) -> dict[str, Any]:
    """A factor with no type is linear, and a factor of 0 is 1. `scale_linear` is the factor's older name."""
    rope_type = hparams.choice("rope.scaling.type", "linear", ("none", "linear", "yarn"))
    factor = hparams.number("rope.scaling.factor", hparams.number("rope.scale_linear", 1.0)) or 1.0
    original = hparams.integer("rope.scaling.original_context_length", 0, low=0) or context_length
    parameters = {"rope_theta": hparams.number("rope.freq_base", 10_000.0)}
    if rope_type == "none" or factor == 1:
        return {**parameters, "rope_type": "default"}
    yarn = {"original_max_position_embeddings": original} if rope_type == "yarn" else {}
    return {**parameters, "rope_type": rope_type, "factor": factor, **yarn}


def _warn_of_unread(name: str, hparams: _HParams) -> None:
    """llama.cpp reads these for other architectures or not at all, but whoever wrote them meant something."""
    if unread := [
        hparams.prefix + key
        for key, value in hparams.unread.items()
        if key not in _DESCRIPTIVE and value != _NEUTRAL.get(key)
    ]:
        warnings.warn(
            f"{name}: these keys have no effect on its architecture: {', '.join(unread)}", stacklevel=2
        )
