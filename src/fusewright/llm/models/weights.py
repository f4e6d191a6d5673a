"""A model's weights, arranged as its spec says. The tensors are PyTorch's or the WebGPU engine's."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from torch import Tensor

from fusewright.llm.models.spec import (
    Activation,
    AttentionSpec,
    GatedDeltaSpec,
    ModelSpec,
    MoESpec,
    ShortConvSpec,
)
from fusewright.ops.quantized_linear import QuantizedWeight

Weight: TypeAlias = Any  # a tensor; a matrix may be quantised


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None
    # With act-order it multiplies `x[:, order]`. Linears that share an input have the same order.
    order: Tensor | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class RMSNorm:
    weight: Weight
    eps: float
    offset: float = 0.0  # added to the weight in float32; a 16-bit sum would lose most of its digits


@dataclass(frozen=True)
class OutputLinear(Linear):
    """Ends a branch: `residual = (residual + multiplier · post_norm(linear(x))) · layer_scalar`."""

    post_norm: RMSNorm | None = None
    multiplier: float = 1.0
    layer_scalar: Weight | None = None  # [1]

    @property
    def is_plain(self) -> bool:
        return self.post_norm is None and self.multiplier == 1 and self.layer_scalar is None


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    cache_index: int  # the layer whose KV cache it uses
    norm: RMSNorm | None
    inputs: tuple[Linear, ...]  # q, and then those of k and v that the layer has
    out: OutputLinear
    head_norm: RMSNorm  # has no weight, but the eps and offset of the norms of heads
    q_norm: Weight | None
    k_norm: Weight | None  # the source layer's, if it has one
    joint_norms: tuple[RMSNorm, RMSNorm] | None  # of all of q, and of all of k
    sinks: Weight | None  # [num_heads]


@dataclass(frozen=True)
class GatedDelta:
    spec: GatedDeltaSpec
    cache_index: int
    norm: RMSNorm | None
    inputs: tuple[Linear, ...]  # q, k and v in one; the output gate z; b for β; a for the decay
    out: OutputLinear
    conv: Weight  # [channels, 1, width], the latest position last
    a_log: Weight  # a head's state decays by exp(−exp(a_log) · softplus(a + dt_bias))
    dt_bias: Weight
    out_norm: RMSNorm  # of each value head


@dataclass(frozen=True)
class ShortConv:
    spec: ShortConvSpec
    cache_index: int
    norm: RMSNorm | None
    inputs: tuple[Linear, ...]  # b, c and x in one
    out: OutputLinear
    conv: Weight
    conv_bias: Weight | None


Mixer = Attention | GatedDelta | ShortConv


@dataclass(frozen=True)
class MLP:
    norm: RMSNorm | None
    gate: Linear
    up: Linear
    down: OutputLinear
    activation: Activation

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, kw_only=True)
class ExpertLinear(Linear):
    """One projection of all the experts, as one matrix. Expert e has `out_features` rows from `e · stride`.

    The stride is larger than `out_features` only in views of a matrix that holds both gate and up. The bias
    has no such gaps.
    """

    out_features: int
    stride: int

    def expert(self, index: int) -> Linear:
        """On a CPU the weight may instead have an entry for each expert."""
        weight, size = self.weight, self.out_features
        rows = slice(index * self.stride, index * self.stride + size)
        if isinstance(weight, QuantizedWeight):
            weight = replace(weight, data=weight.data[rows])
        else:
            weight = weight[rows if isinstance(weight, Tensor) else index]
        return Linear(weight, None if self.bias is None else self.bias.narrow(0, index * size, size))


@dataclass(frozen=True)
class MoE:
    """`residual = (residual + post_norm(routed + shared)) · layer_scalar`, where

    routed = routed_norm(Σ weight · expert(norm(residual)))
    shared = sigmoid(shared_gate(norm(residual))) · shared.down.post_norm(shared(shared.norm(residual)))

    What is None is left out. Without `spec.separate_norms`, `router_norm` and `shared.norm` are `norm`.
    """

    spec: MoESpec
    norm: RMSNorm
    router_norm: RMSNorm
    router: Linear  # never quantised, nor is `shared_gate`
    selection_bias: Weight | None  # [num_experts], at least float32
    expert_scales: Weight | None  # [num_experts]
    gate: ExpertLinear
    up: ExpertLinear
    down: ExpertLinear
    routed_norm: RMSNorm | None
    shared: MLP | None
    shared_gate: Linear | None  # [1, hidden_size]
    post_norm: RMSNorm | None
    layer_scalar: Weight | None  # [1]

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.up, self.down, *(self.shared.linears if self.shared else ())

    @property
    def expert_bytes(self) -> int:
        """Of all the routed experts. On a CPU a weight may be a list of matrices, which gate and up share."""
        return sum(
            sum(matrix.nbytes for matrix in linear.weight)
            if isinstance(linear.weight, list)
            else self.spec.num_experts * linear.out_features * linear.weight.data[0].nbytes
            for linear in {id(linear.weight): linear for linear in (self.gate, self.up, self.down)}.values()
        )


@dataclass(frozen=True)
class PerLayerMLP:
    """An MLP with no norm before it, whose `up` is the layer's own input from `PerLayerEmbedding`."""

    layer_index: int
    gate: Linear
    down: OutputLinear
    activation: Activation


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Each layer's input is `(norm(projection(x) / √hidden_size) + table[token] · √size) / √2`."""

    table: Weight  # [vocab_size, layers × size]
    projection: Linear  # of the scaled embedding x
    norm: RMSNorm  # over one layer's part


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: MLP | MoE
    per_layer: PerLayerMLP | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        third = () if self.per_layer is None else (self.per_layer.gate, self.per_layer.down)
        return *self.mixer.inputs, self.mixer.out, *self.mlp.linears, *third


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    embedding: Weight
    per_layer_embedding: PerLayerEmbedding | None
    layers: tuple[Layer, ...]
    norm: RMSNorm
    lm_head: Linear
    nbytes: int  # with any MTP head
    mtp: "MTPHead | None" = None

    def active_bytes(self, num_tokens: int) -> float:
        """What a step of so many tokens reads, if they choose their experts independently."""
        mixtures = (layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE))
        unread = sum(m.expert_bytes * (1 - m.spec.top_k / m.spec.num_experts) ** num_tokens for m in mixtures)
        return self.nbytes - unread - (0 if self.mtp is None else self.mtp.model.nbytes)


@dataclass(frozen=True)
class MTPHead:
    """Multi-token prediction: from the hidden state h at position p, and token p + 1, it guesses token p + 2.

    Its layer's input is `fc(cat(embedding_norm(embed(token)), hidden_norm(h)))`. h is taken after a final
    norm: the model's, or for a further guess the head's own.
    """

    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    fc: Linear
    model: Model  # its one layer and final norm, and perhaps an LM head; `nbytes` counts nothing shared
