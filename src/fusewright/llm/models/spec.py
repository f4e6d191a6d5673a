"""The architecture of a model, layer by layer. Back ends read this, and never a family's name or config."""

from dataclasses import dataclass, field, replace

MAX_LAYERS = 4096
MAX_HEAD_DIM = 256
MAX_POSITIONS = 2**24  # float32 holds every position up to here


@dataclass(frozen=True, eq=False)
class RopeSpec:
    """Layers that share one instance share its cos and sin."""

    inv_freq: tuple[float, ...] = field(repr=False)  # radians per position, for each pair of channels
    attention_factor: float = 1.0  # multiplies cos and sin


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
    qk_norm: bool = False

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim


@dataclass(frozen=True)
class MLPSpec:
    """A SwiGLU block."""

    intermediate_size: int
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm residual block: the mixer, and then the MLP."""

    mixer: AttentionSpec
    mlp: MLPSpec
    norm_eps: float


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float  # of the final norm
    tie_word_embeddings: bool
    max_positions: int

    @property
    def ropes(self) -> tuple[RopeSpec, ...]:
        return tuple(dict.fromkeys(layer.mixer.rope for layer in self.layers))

    def with_ropes(self, new: dict[RopeSpec, RopeSpec]) -> "ModelSpec":
        layers = [
            replace(layer, mixer=replace(layer.mixer, rope=new[layer.mixer.rope])) for layer in self.layers
        ]
        return replace(self, layers=tuple(layers))
