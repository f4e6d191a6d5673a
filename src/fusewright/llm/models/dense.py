"""What Llama and its descendants share: grouped-query attention and a SwiGLU MLP in every layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusewright.llm.models import rope
from fusewright.llm.models.spec import (
    MAX_HEAD_DIM,
    MAX_LAYERS,
    MAX_POSITIONS,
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

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_check = Checks("config")


def dense_spec(
    config: Any,
    *,
    sliding_window: Any = None,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> ModelSpec:
    """`config` is a transformers config, which has already filled in its family's defaults."""
    for name in _SIZES:
        _check.integer(name, getattr(config, name), 1, 2**24)
    _check.integer("num_hidden_layers", config.num_hidden_layers, 1, MAX_LAYERS)
    _check.integer("max_position_embeddings", config.max_position_embeddings, 1)
    _check.number("rms_norm_eps", config.rms_norm_eps, 0)
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        _check.fail("head_dim", f"be even and at most {MAX_HEAD_DIM}", head_dim)
    if num_heads % num_kv_heads:
        _check.fail("num_attention_heads", f"be a multiple of num_key_value_heads, {num_kv_heads}", num_heads)
    if config.hidden_act not in ("silu", "swish"):
        _check.fail("hidden_act", "be silu", repr(config.hidden_act))
    if getattr(config, "quantization_config", None):
        raise ValueError("config: quantised checkpoints (quantization_config) are not supported; GGUF is")
    if not getattr(config, "is_causal", True):
        raise ValueError("config: bidirectional attention (is_causal=false) is not supported")

    attention = AttentionSpec(
        num_heads,
        num_kv_heads,
        head_dim,
        scale=head_dim**-0.5,
        rope=rope.rope_spec(config, head_dim),
        qkv_bias=bool(qkv_bias),
        out_bias=bool(out_bias),
        qk_norm=qk_norm,
    )
    mlp, eps = MLPSpec(config.intermediate_size, bool(mlp_bias)), float(config.rms_norm_eps)
    windows = _windows(config, sliding_window)
    return ModelSpec(
        config.vocab_size,
        config.hidden_size,
        layers=tuple(LayerSpec(replace(attention, window=window), mlp, eps) for window in windows),
        norm_eps=eps,
        tie_word_embeddings=bool(config.tie_word_embeddings),
        max_positions=min(rope.max_positions(config), MAX_POSITIONS),
    )


def _windows(config: Any, sliding_window: Any) -> Sequence[int]:
    """The window applies to the layers that `layer_types` says, or without that list to all."""
    if sliding_window is None:
        return [MAX_POSITIONS] * config.num_hidden_layers
    _check.integer("sliding_window", sliding_window, 1)
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = {"sliding_attention": min(sliding_window, MAX_POSITIONS), "full_attention": MAX_POSITIONS}
    if len(types) != config.num_hidden_layers or not set(types) <= set(windows):
        _check.fail("layer_types", f"give one of {', '.join(windows)} for each layer", types)
    return [windows[layer_type] for layer_type in types]
