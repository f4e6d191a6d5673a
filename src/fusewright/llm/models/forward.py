"""The forward pass, written once, in steps of the size that one kernel can fuse.

Activations are `[tokens, features]`. A step may overwrite the result of its own previous call, except that
`norm_inputs` overwrites only those of a mixer with an equal spec.
"""

from typing import Any, Protocol, TypeAlias, cast

from fusewright.llm.models.weights import (
    MLP,
    Attention,
    GatedDelta,
    Mixer,
    Model,
    MoE,
    OutputLinear,
    PerLayerEmbedding,
    PerLayerMLP,
    RMSNorm,
    ShortConv,
)

Tensor: TypeAlias = Any  # PyTorch's, or the WebGPU engine's


class Projections(Protocol):
    """The GEMMs, each with any RMS norm before it or the residual after it."""

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        """One result for each of `mixer.inputs`."""

    def norm_qk(self, q: Tensor, k: Tensor, q_norm: RMSNorm, k_norm: RMSNorm) -> tuple[Tensor, Tensor]:
        """Each over all its heads together."""

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        """`activation(gate) * up`."""

    def gate_per_layer(self, x: Tensor, inputs: Tensor, mlp: PerLayerMLP) -> Tensor:
        """`activation(gate)` times this layer's part of `inputs`."""

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor: ...

    def norm_logits(self, x: Tensor) -> Tensor:
        """With the spec's scale and soft cap applied."""


class MoEProjections(Projections, Protocol):
    """A back end without these refuses a mixture of experts at load."""

    def add_moe(self, residual: Tensor, moe: MoE) -> Tensor:
        """The whole branch: its norms, the router, the chosen experts and any shared one."""


class Steps(Protocol):
    """One back end's way to run one batch. It knows the tokens, their positions and their caches."""

    @property
    def projections(self) -> Projections: ...

    def embed(self) -> Tensor:
        """With the spec's scale applied."""

    def embed_per_layer(self, x: Tensor, embedding: PerLayerEmbedding) -> Tensor: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        """Apply any head norms and RoPE, append to the KV cache, attend, and apply any output gate.

        A layer that shares its KV is given its source's k and v, so to append them again changes nothing.
        """

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        """Everything between the layer's projections. It advances the recurrent state, as does the next."""

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor: ...


def forward(model: Model, steps: Steps, inputs: Tensor = None, *, cache_only: bool = False) -> Tensor:
    """The hidden states before the final norm. `norm_logits` turns them into logits.

    `inputs` take the place of the embeddings. With `cache_only` it returns None as soon as the last layer
    that has a cache has written it.
    """
    spec, project, x = model.spec, steps.projections, steps.embed() if inputs is None else inputs
    last_cached = max(layer.mixer.cache_index for layer in model.layers)
    shared_kv: dict[int | None, Any] = dict.fromkeys(mixer.kv_source for mixer in spec.attentions.values())
    per_layer_inputs = model.per_layer_embedding and steps.embed_per_layer(x, model.per_layer_embedding)
    for layer in model.layers:
        mixer = layer.mixer
        first, *rest = project.norm_inputs(x, mixer)
        match mixer:
            case Attention():
                k, v = (rest[0], rest[-1]) if rest else shared_kv[mixer.cache_index]
                if mixer.cache_index in shared_kv:
                    shared_kv[mixer.cache_index] = k, v
                if mixer.joint_norms is not None:
                    first, k = project.norm_qk(first, k, *mixer.joint_norms)
                mixed = steps.attend(first, k, v, mixer)
            case GatedDelta():
                z, b, a = rest
                mixed = steps.gated_delta(first, z, b, a, mixer)
            case ShortConv():
                mixed = steps.short_conv(first, mixer)
        if cache_only and mixer.cache_index == last_cached:
            return None
        x = project.add_linear(x, mixed, mixer.out)
        if isinstance(mlp := layer.mlp, MoE):
            x = cast(MoEProjections, project).add_moe(x, mlp)
        else:
            x = project.add_linear(x, project.norm_gate_up(x, mlp), mlp.down)
        if (third := layer.per_layer) is not None:
            x = project.add_linear(x, project.gate_per_layer(x, per_layer_inputs, third), third.down)
    return x
