"""Which tensors a spec calls for, by role, and how they make a `Model`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fusewright.llm.models.family import WeightNames
from fusewright.llm.models.spec import (
    AttentionSpec,
    GatedDeltaSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    ShortConvSpec,
)
from fusewright.llm.models.weights import (
    MLP,
    Attention,
    ExpertLinear,
    GatedDelta,
    Layer,
    Linear,
    Mixer,
    Model,
    MoE,
    MTPHead,
    OutputLinear,
    PerLayerEmbedding,
    PerLayerMLP,
    RMSNorm,
    ShortConv,
    Weight,
)

# From a tensor's name in the checkpoint, and the shape that it must have, to the tensor. The experts' first
# two axes are merged in a quantised matrix and in a bias.
WeightSource = Callable[[str, tuple[int, ...]], Weight]
Orders = Mapping[tuple[str, int], Tensor]  # `Linear.order`, by role and layer

EXPERT_ROLES = ("experts_gate", "experts_up", "experts_down")


class Slot(NamedTuple):
    """A tensor that the spec calls for."""

    role: str
    layer: int
    suffix: str
    shape: tuple[int, ...]

    def name(self, names: WeightNames) -> str:
        return names[self.role].format(self.layer) + self.suffix


def weight_slots(spec: ModelSpec, names: WeightNames) -> dict[str, Slot]:
    """By their names in a checkpoint."""
    builder = _Builder(spec, names, lambda name, shape: None, {})
    builder.model()
    return builder.slots


def shared_kv_modules(spec: ModelSpec, names: WeightNames) -> tuple[str, ...]:
    """Prefixes of the weights that checkpoints still hold for layers that read another's KV cache."""
    layers = spec.attentions.keys() - spec.kv_layers.keys()
    return tuple(f"{names[role].format(i)}." for i in layers for role in ("k", "v", "k_norm"))


def build_model(spec: ModelSpec, names: WeightNames, source: WeightSource, orders: Orders) -> Model:
    return _Builder(spec, names, source, orders).model()


def with_draft_lm_head(model: Model, weight: Weight) -> Model:
    """Give its MTP head an LM head of its own."""
    assert model.mtp is not None
    own = replace(model.mtp.model, lm_head=Linear(weight), nbytes=model.mtp.model.nbytes + weight.nbytes)
    return replace(model, mtp=replace(model.mtp, model=own), nbytes=model.nbytes + weight.nbytes)


class _Builder:
    def __init__(self, spec: ModelSpec, names: WeightNames, source: WeightSource, orders: Orders) -> None:
        self.spec, self.names, self.source, self.hidden_size = spec, names, source, spec.hidden_size
        self.orders = orders
        self.slots: dict[str, Slot] = {}
        self.loaded: dict[str, Weight] = {}

    def model(self) -> Model:
        spec = self.spec
        embedding = self.tensor("embedding", 0, spec.vocab_size, self.hidden_size)
        norm = RMSNorm(self.tensor("final_norm", 0, self.hidden_size), spec.norm_eps, spec.norm_offset)
        head_role = "embedding" if spec.tie_word_embeddings else "lm_head"
        lm_head = self.linear(head_role, 0, spec.vocab_size, self.hidden_size)
        per_layer = None
        if size := len(spec.layers) * spec.per_layer_size:
            per_layer = PerLayerEmbedding(
                self.tensor("per_layer_embedding", 0, spec.vocab_size, size),
                self.linear("per_layer_projection", 0, size, self.hidden_size),
                replace(norm, weight=self.tensor("per_layer_norm", 0, spec.per_layer_size)),
            )
        layers = tuple(map(self.layer, range(len(spec.layers))))
        model = Model(spec, embedding, per_layer, layers, norm, lm_head, self.nbytes())
        return replace(model, mtp=self.mtp_head(model), nbytes=self.nbytes()) if spec.has_mtp else model

    def mtp_head(self, model: Model) -> MTPHead:
        i = len(model.layers)
        norms = self.norm("embedding_norm", i), self.norm("hidden_norm", i)
        fc = self.linear("fc", i, self.hidden_size, 2 * self.hidden_size)
        own = replace(model, layers=(self.layer(i),), norm=self.norm("head_norm", i))
        return MTPHead(*norms, fc, replace(own, nbytes=self.nbytes() - model.nbytes))

    def nbytes(self) -> int:
        """Of what has been loaded so far."""
        return sum(getattr(w, "nbytes", 0) for w in {id(w): w for w in self.loaded.values()}.values())

    def layer(self, i: int) -> Layer:
        spec, size = self.spec.all_layers[i].mlp, self.spec.per_layer_size
        mixer = self.mixer(i)
        mlp = (
            self.moe(i, spec, is_last=not size)
            if isinstance(spec, MoESpec)
            else self.mlp(i, spec, is_last=not size)
        )
        if not size:
            return Layer(mixer, mlp)
        gate = self.linear("per_layer_gate", i, size, self.hidden_size)
        down = self.output("per_layer_down", "post_per_layer_norm", i, size, is_last=True)
        return Layer(mixer, mlp, PerLayerMLP(i, gate, down, spec.activation))

    def mlp(self, i: int, spec: MLPSpec, prefix: str = "", *, is_last: bool = False) -> MLP:
        size = spec.intermediate_size
        return MLP(
            self.pre_norm("mlp_norm", i),
            self.linear(f"{prefix}gate", i, size, self.hidden_size, spec.bias),
            self.linear(f"{prefix}up", i, size, self.hidden_size, spec.bias),
            self.output(f"{prefix}down", f"post_{prefix}mlp_norm", i, size, spec.bias, is_last),
            spec.activation,
        )

    def moe(self, i: int, spec: MoESpec, *, is_last: bool) -> MoE:
        count, size, hidden = spec.num_experts, spec.intermediate_size, self.hidden_size
        norm = router_norm = self.norm("experts_norm" if spec.separate_norms else "mlp_norm", i)
        if spec.separate_norms:
            router_norm = replace(norm, weight=self.tensor("router_norm", i, hidden, suffix=""))
        return MoE(
            spec,
            norm,
            router_norm,
            self.linear("router", i, count, hidden, spec.bias),
            self.tensor("selection_bias", i, count, suffix="") if spec.selection_bias else None,
            self.tensor("expert_scales", i, count, suffix="") if spec.expert_scales else None,
            self.experts("experts_gate", i, spec, size, hidden),
            self.experts("experts_up", i, spec, size, hidden),
            self.experts("experts_down", i, spec, hidden, size),
            routed_norm=self.norm("post_experts_norm", i) if spec.separate_norms else None,
            shared=self.mlp(i, spec.shared, "shared_") if spec.shared else None,
            shared_gate=self.linear("shared_router", i, 1, hidden) if spec.shared_gate else None,
            post_norm=self.post_norm("post_mlp_norm", i),
            layer_scalar=self.layer_scalar(i) if is_last else None,
        )

    def experts(self, role: str, i: int, spec: MoESpec, out_features: int, in_features: int) -> ExpertLinear:
        count, stride = spec.num_experts, out_features
        weight = self.tensor(role, i, count, out_features, in_features)
        if isinstance(weight, Tensor):
            stride = weight.stride(0) // in_features
            weight = weight.as_strided(((count - 1) * stride + out_features, in_features), (in_features, 1))
        bias = self.tensor(role, i, count, out_features, suffix=".bias") if spec.bias else None
        return ExpertLinear(weight, bias, out_features=out_features, stride=stride)

    def mixer(self, i: int) -> Mixer:
        match spec := self.spec.all_layers[i].mixer:
            case AttentionSpec():
                return self.attention(i, spec)
            case GatedDeltaSpec():
                return self.gated_delta(i, spec)
            case ShortConvSpec():
                return self.short_conv(i, spec)

    def attention(self, i: int, spec: AttentionSpec) -> Attention:
        sizes = {"q": spec.q_size * (1 + spec.output_gate)}
        if spec.kv_source is None:
            sizes |= dict.fromkeys("k" if spec.v_from_k else "kv", spec.kv_size)
        cache_index = i if spec.kv_source is None else spec.kv_source
        joint_norms = None
        if spec.joint_qk_norm:
            joint_norms = self.norm("q_norm", i, spec.q_size), self.norm("k_norm", i, spec.kv_size)
        return Attention(
            spec,
            cache_index,
            self.pre_norm("attention_norm", i),
            self.inputs(i, sizes, spec.qkv_bias),
            self.output("out", "post_attention_norm", i, spec.q_size, spec.out_bias),
            head_norm=RMSNorm(None, self.spec.all_layers[i].norm_eps, self.spec.norm_offset),
            q_norm=self.tensor("q_norm", i, spec.head_dim) if spec.qk_norm else None,
            k_norm=self.tensor("k_norm", cache_index, spec.head_dim) if spec.qk_norm else None,
            joint_norms=joint_norms,
            sinks=self.tensor("sinks", i, spec.num_heads, suffix="") if spec.sinks else None,
        )

    def gated_delta(self, i: int, spec: GatedDeltaSpec) -> GatedDelta:
        heads, eps = spec.num_v_heads, self.spec.all_layers[i].norm_eps
        sizes = {"delta_qkv": spec.conv_channels, "delta_z": spec.v_size, "delta_b": heads, "delta_a": heads}
        return GatedDelta(
            spec,
            i,
            self.pre_norm("attention_norm", i),
            self.inputs(i, sizes),
            self.output("delta_out", "post_attention_norm", i, spec.v_size),
            conv=self.tensor("conv", i, spec.conv_channels, 1, spec.conv_width),
            a_log=self.tensor("a_log", i, heads, suffix=""),
            dt_bias=self.tensor("dt_bias", i, heads, suffix=""),
            out_norm=RMSNorm(self.tensor("delta_norm", i, spec.v_head_dim), eps),
        )

    def short_conv(self, i: int, spec: ShortConvSpec) -> ShortConv:
        channels = spec.conv_channels
        return ShortConv(
            spec,
            i,
            self.pre_norm("attention_norm", i),
            self.inputs(i, {"conv_in": 3 * channels}, spec.bias),
            self.output("conv_out", "post_attention_norm", i, channels, spec.bias),
            conv=self.tensor("conv", i, channels, 1, spec.conv_width),
            conv_bias=self.tensor("conv", i, channels, suffix=".bias") if spec.bias else None,
        )

    def inputs(self, i: int, sizes: dict[str, int], bias: bool = False) -> tuple[Linear, ...]:
        return tuple(self.linear(role, i, size, self.hidden_size, bias) for role, size in sizes.items())

    def output(
        self, role: str, norm_role: str, i: int, in_features: int, bias: bool = False, is_last: bool = False
    ) -> OutputLinear:
        layer, linear = self.spec.all_layers[i], self.linear(role, i, self.hidden_size, in_features, bias)
        return OutputLinear(
            linear.weight,
            linear.bias,
            self.post_norm(norm_role, i),
            layer.residual_multiplier,
            self.layer_scalar(i) if is_last else None,
            order=linear.order,
        )

    def pre_norm(self, role: str, i: int) -> RMSNorm | None:
        return self.norm(role, i) if self.spec.all_layers[i].pre_norms else None

    def post_norm(self, role: str, i: int) -> RMSNorm | None:
        return self.norm(role, i) if self.spec.all_layers[i].post_norms else None

    def layer_scalar(self, i: int) -> Weight | None:
        return self.tensor("layer_scalar", i, 1, suffix="") if self.spec.all_layers[i].layer_scalar else None

    def norm(self, role: str, i: int, size: int | None = None) -> RMSNorm:
        weight = self.tensor(role, i, size or self.hidden_size)
        return RMSNorm(weight, self.spec.all_layers[i].norm_eps, self.spec.norm_offset)

    def linear(self, role: str, i: int, out_features: int, in_features: int, bias: bool = False) -> Linear:
        weight = self.tensor(role, i, out_features, in_features)
        order = self.orders[role, i].to(weight.device) if (role, i) in self.orders else None
        return Linear(
            weight, self.tensor(role, i, out_features, suffix=".bias") if bias else None, order=order
        )

    def tensor(self, role: str, i: int, *shape: int, suffix: str = ".weight") -> Weight:
        slot = Slot(role, i, suffix, shape)
        own = slot._replace(role=f"mtp_{role}") if i == len(self.spec.layers) else slot
        if (name := own.name(self.names)) not in self.loaded:
            self.slots[name], self.loaded[name] = slot, self.source(name, shape)
        return self.loaded[name]
