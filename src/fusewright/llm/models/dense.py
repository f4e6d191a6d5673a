"""Llama's layout, which the other families vary: grouped-query attention and a gated MLP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fusewright.llm.models import rope
from fusewright.llm.models.spec import (
    MAX_HEAD_DIM,
    MAX_LAYERS,
    MAX_POSITIONS,
    Activation,
    AttentionSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
)
from fusewright.runtime.checks import Checks

HF_NAMES = {
    "embedding": "model.embed_tokens",
    "attention_norm": "model.layers.{}.input_layernorm",
    "q": "model.layers.{}.self_attn.q_proj",
    "k": "model.layers.{}.self_attn.k_proj",
    "v": "model.layers.{}.self_attn.v_proj",
    "q_norm": "model.layers.{}.self_attn.q_norm",
    "k_norm": "model.layers.{}.self_attn.k_norm",
    "out": "model.layers.{}.self_attn.o_proj",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "lm_head": "lm_head",
}
GGUF_NAMES = {
    "embedding": "token_embd",
    "attention_norm": "blk.{}.attn_norm",
    "q": "blk.{}.attn_q",
    "k": "blk.{}.attn_k",
    "v": "blk.{}.attn_v",
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "out": "blk.{}.attn_output",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "final_norm": "output_norm",
    "lm_head": "output",
}
# Here `post_attention_layernorm` is what its name says. In Llama it is the norm before the MLP.
HF_POST_NORMS = {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "post_mlp_norm": "model.layers.{}.post_feedforward_layernorm",
}
GGUF_POST_NORMS = {
    "post_attention_norm": "blk.{}.post_attention_norm",
    "post_mlp_norm": "blk.{}.post_ffw_norm",
}

T = TypeVar("T")

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
check = Checks("config")


def dense_spec(
    config: Any, *, sliding_window: Any = None, mlp_bias: bool = False, **attention: Any
) -> ModelSpec:
    """`config` is a transformers config, which has already filled in its family's defaults."""
    mixer, mlp, eps = attention_spec(config, **attention), mlp_spec(config, bias=mlp_bias), norm_eps(config)
    windows = _windows(config, sliding_window)
    return model_spec(config, [LayerSpec(replace(mixer, window=window), mlp, eps) for window in windows])


def model_spec(config: Any, layers: Sequence[LayerSpec], **fields: Any) -> ModelSpec:
    if getattr(config, "quantization_config", None):
        raise ValueError("config: a quantised model (quantization_config) loads only from its files")
    if not getattr(config, "is_causal", True):
        raise ValueError("config: bidirectional attention (is_causal=false) is not supported")
    if not any(isinstance(layer.mixer, AttentionSpec) for layer in layers):
        check.fail("layer_types", "include an attention layer", config.layer_types)
    return ModelSpec(
        size(config, "vocab_size"),
        size(config, "hidden_size"),
        layers=tuple(layers),
        norm_eps=layers[-1].norm_eps,
        tie_word_embeddings=bool(config.tie_word_embeddings),
        max_positions=min(rope.max_positions(config), MAX_POSITIONS),
        **fields,
    )


def attention_spec(
    config: Any, *, layer_type: str | None = None, partial_rope: bool = False, long_rope: bool = False,
    **fields: Any,
) -> AttentionSpec:  # fmt: skip
    """`layer_type` picks the RoPE parameters, in a config that has several."""
    num_heads, num_kv_heads = size(config, "num_attention_heads"), size(config, "num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or size(config, "hidden_size") // num_heads
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        check.fail("head_dim", f"be even and at most {MAX_HEAD_DIM}", head_dim)
    if num_heads % num_kv_heads:
        check.fail("num_attention_heads", f"be a multiple of num_key_value_heads, {num_kv_heads}", num_heads)
    own_rope = rope.rope_spec(config, head_dim, layer_type, allow_partial=partial_rope, allow_long=long_rope)
    return replace(AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5, own_rope), **fields)


def mlp_spec(config: Any, activation_key: str = "hidden_act", *, bias: bool = False) -> MLPSpec:
    return MLPSpec(size(config, "intermediate_size"), bool(bias), activation(config, activation_key))


def activation(config: Any, name: str = "hidden_act") -> Activation:
    check.choice(name, value := getattr(config, name), tuple(_ACTIVATIONS))
    return _ACTIVATIONS[value]


def by_layer_type(config: Any, choices: Mapping[str, T]) -> list[T]:
    types = config.layer_types
    if len(types) != size(config, "num_hidden_layers", MAX_LAYERS) or not set(types) <= set(choices):
        check.fail("layer_types", f"give one of {', '.join(choices)} for each layer", types)
    return [choices[layer_type] for layer_type in types]


def size(config: Any, name: str, maximum: int = 2**24) -> int:
    check.integer(name, value := getattr(config, name), 1, maximum)
    return value


def positive(config: Any, name: str) -> float:
    check.number(name, value := getattr(config, name), 1e-30)
    return float(value)


def norm_eps(config: Any, name: str = "rms_norm_eps") -> float:
    check.number(name, value := getattr(config, name), 0)
    return float(value)


def window_size(sliding_window: Any) -> int:
    check.integer("sliding_window", sliding_window, 1)
    return min(sliding_window, MAX_POSITIONS)


def _windows(config: Any, sliding_window: Any) -> Sequence[int]:
    """The window applies to the layers that `layer_types` says, or without that list to all."""
    window = MAX_POSITIONS if sliding_window is None else window_size(sliding_window)
    if sliding_window is None or not getattr(config, "layer_types", None):
        return [window] * size(config, "num_hidden_layers", MAX_LAYERS)
    return by_layer_type(config, {"sliding_attention": window, "full_attention": MAX_POSITIONS})
