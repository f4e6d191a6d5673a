"""A model's weights, arranged as its spec says. The tensors are PyTorch's or the WebGPU engine's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusewright.llm.models.family import WeightNames
from fusewright.llm.models.spec import AttentionSpec, LayerSpec, ModelSpec

Weight: TypeAlias = Any  # a tensor; a matrix may be quantised
# From a tensor's name in the checkpoint, and the shape that it must have, to the tensor.
WeightSource = Callable[[str, tuple[int, ...]], Weight]


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class RMSNorm:
    weight: Weight
    eps: float


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    layer_index: int
    norm: RMSNorm
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: Weight | None
    k_norm: Weight | None


@dataclass(frozen=True)
class MLP:
    norm: RMSNorm
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    mlp: MLP

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (
            self.mixer.q,
            self.mixer.k,
            self.mixer.v,
            self.mixer.out,
            self.mlp.gate,
            self.mlp.up,
            self.mlp.down,
        )


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    embedding: Weight
    layers: tuple[Layer, ...]
    norm: RMSNorm
    lm_head: Linear
    nbytes: int


def weight_shapes(spec: ModelSpec, names: WeightNames) -> dict[str, tuple[int, ...]]:
    """Every tensor that the spec calls for, by its name in a checkpoint."""
    shapes: dict[str, tuple[int, ...]] = {}
    build_model(spec, names, shapes.setdefault)
    return shapes


def build_model(spec: ModelSpec, names: WeightNames, source: WeightSource) -> Model:
    hidden_size, loaded = spec.hidden_size, []

    def tensor(role: str, index: int, *shape: int, kind: str = "weight") -> Weight:
        loaded.append(source(f"{names[role].format(index)}.{kind}", shape))
        return loaded[-1]

    def linear(role: str, index: int, out_features: int, in_features: int, bias: bool) -> Linear:
        weight = tensor(role, index, out_features, in_features)
        return Linear(weight, tensor(role, index, out_features, kind="bias") if bias else None)

    def layer(i: int, own: LayerSpec) -> Layer:
        a, intermediate_size = own.mixer, own.mlp.intermediate_size
        attention = Attention(
            a,
            i,
            norm=RMSNorm(tensor("attention_norm", i, hidden_size), own.norm_eps),
            q=linear("q", i, a.q_size, hidden_size, a.qkv_bias),
            k=linear("k", i, a.kv_size, hidden_size, a.qkv_bias),
            v=linear("v", i, a.kv_size, hidden_size, a.qkv_bias),
            out=linear("out", i, hidden_size, a.q_size, a.out_bias),
            q_norm=tensor("q_norm", i, a.head_dim) if a.qk_norm else None,
            k_norm=tensor("k_norm", i, a.head_dim) if a.qk_norm else None,
        )
        mlp = MLP(
            norm=RMSNorm(tensor("mlp_norm", i, hidden_size), own.norm_eps),
            gate=linear("gate", i, intermediate_size, hidden_size, own.mlp.bias),
            up=linear("up", i, intermediate_size, hidden_size, own.mlp.bias),
            down=linear("down", i, hidden_size, intermediate_size, own.mlp.bias),
        )
        return Layer(attention, mlp)

    embedding = tensor("embedding", 0, spec.vocab_size, hidden_size)
    norm = RMSNorm(tensor("final_norm", 0, hidden_size), spec.norm_eps)
    lm_head = embedding if spec.tie_word_embeddings else tensor("lm_head", 0, spec.vocab_size, hidden_size)
    layers = tuple(layer(*numbered) for numbered in enumerate(spec.layers))
    nbytes = sum(getattr(weight, "nbytes", 0) for weight in {id(w): w for w in loaded}.values())
    return Model(spec, embedding, layers, norm, Linear(lm_head), nbytes)
