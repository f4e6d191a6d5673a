"""`llm.config`: a flat summary of the model. The engine itself reads the `ModelSpec`."""

from dataclasses import dataclass, replace

import torch

from fusewright.llm.models.rope import with_freq_factors
from fusewright.llm.models.spec import (
    MAX_POSITIONS,
    AttentionSpec,
    GatedDeltaSpec,
    MixerSpec,
    MLPSpec,
    ModelSpec,
    RopeSpec,
)


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position, for each channel of a head that is rotated
    amplitude: float  # multiplies cos and sin
    context: int

    def slowed(self, divisors: torch.Tensor) -> "Rotary":
        """With each pair of channels' frequency divided by its own number."""
        rope = RopeSpec(self.frequencies[: len(self.frequencies) // 2])
        return replace(self, frequencies=with_freq_factors(rope, divisors).inv_freq * 2)


@dataclass(frozen=True)
class ModelConfig:
    """Where layers differ in anything but their type and window, this describes the first of its kind."""

    vocabulary: int
    width: int  # transformers' hidden_size
    hidden: int  # transformers' intermediate_size; if every layer has experts, that of one
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # per layer: how many of the latest positions it sees
    context: int
    eps: float
    rotary: Rotary
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    layer_types: tuple[str, ...] = ()  # full_attention, sliding_attention, linear_attention or conv
    experts: int = 0  # in a layer that is a mixture of experts
    experts_per_token: int = 0

    @property
    def layers(self) -> int:
        return len(self.windows)


def summarize(spec: ModelSpec) -> ModelConfig:
    attention, moe = next(iter(spec.attentions.values())), next(iter(spec.moe_layers.values()), None)
    mlp = next((layer.mlp for layer in spec.layers if isinstance(layer.mlp, MLPSpec)), spec.layers[0].mlp)
    return ModelConfig(
        vocabulary=spec.vocab_size,
        width=spec.hidden_size,
        hidden=mlp.intermediate_size,
        heads=attention.num_heads,
        kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        windows=tuple(getattr(layer.mixer, "window", MAX_POSITIONS) for layer in spec.layers),
        context=spec.max_positions,
        eps=spec.norm_eps,
        rotary=Rotary(attention.rope.inv_freq * 2, attention.rope.attention_factor, spec.max_positions),
        tied=spec.tie_word_embeddings,
        qkv_bias=attention.qkv_bias,
        out_bias=attention.out_bias,
        mlp_bias=mlp.bias,
        qk_norm=attention.qk_norm or attention.joint_qk_norm,
        layer_types=tuple(_layer_type(layer.mixer) for layer in spec.layers),
        experts=moe.num_experts if moe else 0,
        experts_per_token=moe.top_k if moe else 0,
    )


def _layer_type(mixer: MixerSpec) -> str:
    if isinstance(mixer, AttentionSpec):
        return "sliding_attention" if mixer.window < MAX_POSITIONS else "full_attention"
    return "linear_attention" if isinstance(mixer, GatedDeltaSpec) else "conv"
