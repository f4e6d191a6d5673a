"""The architecture of a model, layer by layer. Back ends read this, and never a family's name or config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from fusewright.ops.moe.reference import Routing

MAX_LAYERS = 4096
MAX_HEAD_DIM = 512
MAX_DELTA_HEAD_DIM = 128  # one program holds a head's whole state
MAX_CONV_WIDTH = 8
MAX_POSITIONS = 2**24  # float32 holds every position up to here

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, eq=False)
class RopeSpec:
    """It rotates a head's first `rotary_dim` channels. Layers that share an instance share cos and sin."""

    inv_freq: tuple[float, ...] = field(repr=False)  # radians per position, for each pair of channels
    attention_factor: float = 1.0  # multiplies cos and sin
    # LongRoPE: a sequence of more than `ModelSpec.short_context` tokens takes these, at all its positions.
    long_inv_freq: tuple[float, ...] | None = field(default=None, repr=False)

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.inv_freq)


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int = MAX_POSITIONS  # how many of the latest positions a query sees, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # an RMS norm of each query and key head
    joint_qk_norm: bool = False  # instead, one of all of q and one of all of k; with no gate and no shared KV
    v_norm: bool = False  # an RMS norm of each value head, with no weight
    v_from_k: bool = False  # the values come from the key projection, before its norm and RoPE
    output_gate: bool = False  # each query head is followed by a gate, whose sigmoid scales its output
    sinks: bool = False  # each head has a learned score, which joins its softmax and has no value
    kv_source: int | None = None  # the earlier layer whose keys and values this one reads
    # Queries are multiplied by 1 + growth · ln(1 + position // interval).
    query_growth: float = 0.0
    query_growth_interval: int = MAX_POSITIONS

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim


@dataclass(frozen=True)
class GatedDeltaSpec:
    """Gated DeltaNet: a causal convolution of q, k and v, the gated delta rule, and a gated RMS norm.

    Value head h reads key head h // (num_v_heads / num_k_heads).
    """

    num_k_heads: int
    num_v_heads: int
    k_head_dim: int
    v_head_dim: int
    conv_width: int

    @property
    def k_size(self) -> int:
        return self.num_k_heads * self.k_head_dim

    @property
    def v_size(self) -> int:
        return self.num_v_heads * self.v_head_dim

    @property
    def conv_channels(self) -> int:
        return 2 * self.k_size + self.v_size

    @property
    def matrix_elements(self) -> int:
        """Of the state, which is `[num_v_heads, k_head_dim, v_head_dim]`."""
        return self.k_head_dim * self.v_size


@dataclass(frozen=True)
class ShortConvSpec:
    """`c · conv(b · x)`, with a causal depthwise convolution, and b, c and x from one projection."""

    conv_channels: int
    conv_width: int
    bias: bool = False
    matrix_elements = 0


RecurrentSpec = GatedDeltaSpec | ShortConvSpec
MixerSpec = AttentionSpec | RecurrentSpec


@dataclass(frozen=True)
class MLPSpec:
    """A gated MLP: SwiGLU or GeGLU."""

    intermediate_size: int
    bias: bool = False
    activation: Activation = "silu"


@dataclass(frozen=True)
class MoESpec:
    """A mixture of experts. A router picks `top_k` gated MLPs for each token, and weights their results.

    The scores are the softmax or the sigmoid of its logits. The chosen ones, divided by their sum if
    `renormalize`, and times `routed_scale`, are the weights.
    """

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    bias: bool = False  # of the router and the experts
    activation: Activation = "silu"
    # gpt-oss's activation is g · sigmoid(alpha · g) · (u + 1), with g at most the limit and u within ± it.
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False  # added to the scores to choose the experts, but not to weight them
    renormalize: bool = True
    routed_scale: float = 1.0
    router_scale: float = 1.0  # multiplies the router's logits
    expert_scales: bool = False  # a learned number for each expert multiplies its weight
    shared: MLPSpec | None = None  # an expert that every token takes
    shared_gate: bool = False  # the sigmoid of one more projection weights it
    # The router, the experts and the shared expert each have a norm before them, and the last two one after.
    separate_norms: bool = False

    @property
    def routing(self) -> Routing:
        return Routing(self.top_k, self.scoring, self.renormalize, self.routed_scale, self.router_scale)


@dataclass(frozen=True)
class LayerSpec:
    """A residual block: the mixer, and then the MLP."""

    mixer: MixerSpec
    mlp: MLPSpec | MoESpec
    norm_eps: float
    pre_norms: bool = True  # each branch's input is normalised, as that of experts always is
    post_norms: bool = False  # each branch is normalised before it joins the residual
    residual_multiplier: float = 1.0  # of each branch
    layer_scalar: bool = False  # a learned number multiplies the layer's output


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float  # of the final norm
    tie_word_embeddings: bool
    max_positions: int
    norm_offset: float = 0.0  # RMS norms scale by this plus their weight, except in gated delta layers
    embedding_scale: float = 1.0
    per_layer_size: int = 0  # of each layer's own embedding of the token, which feeds a third branch
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    short_context: int = MAX_POSITIONS  # see `RopeSpec`
    has_mtp: bool = False  # whether an MTP head is loaded

    @cached_property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        """The MTP head's follows the model's own, and is like the last of those that attends."""
        if not self.has_mtp:
            return self.layers
        return *self.layers, [layer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)][-1]

    @cached_property
    def attentions(self) -> dict[int, AttentionSpec]:
        """By their index in `all_layers`, as are the next two."""
        mixers = (layer.mixer for layer in self.all_layers)
        return {i: mixer for i, mixer in enumerate(mixers) if isinstance(mixer, AttentionSpec)}

    @cached_property
    def kv_layers(self) -> dict[int, AttentionSpec]:
        """Those that have a KV cache of their own."""
        return {i: mixer for i, mixer in self.attentions.items() if mixer.kv_source is None}

    @cached_property
    def recurrent_layers(self) -> dict[int, RecurrentSpec]:
        mixers = (layer.mixer for layer in self.layers)
        return {i: mixer for i, mixer in enumerate(mixers) if not isinstance(mixer, AttentionSpec)}

    @cached_property
    def moe_layers(self) -> dict[int, MoESpec]:
        return {i: layer.mlp for i, layer in enumerate(self.all_layers) if isinstance(layer.mlp, MoESpec)}

    @property
    def ropes(self) -> tuple[RopeSpec, ...]:
        return tuple(dict.fromkeys(mixer.rope for mixer in self.attentions.values()))

    def with_attentions(self, change: Callable[[int, AttentionSpec], AttentionSpec]) -> "ModelSpec":
        layers = list(self.layers)
        for index, mixer in self.attentions.items():
            layers[index] = replace(layers[index], mixer=change(index, mixer))
        return replace(self, layers=tuple(layers))

    def with_ropes(self, new: Mapping[RopeSpec, RopeSpec]) -> "ModelSpec":
        return self.with_attentions(lambda _, mixer: replace(mixer, rope=new[mixer.rope]))
