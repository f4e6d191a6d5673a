"""The forward pass, written once, in steps of the size that one kernel can fuse.

Activations are `[tokens, features]`. A step may overwrite the result of its own previous call.
"""

from typing import Any, Protocol, TypeAlias

from fusewright.llm.models.weights import MLP, Attention, Linear, Model

Tensor: TypeAlias = Any  # PyTorch's, or the WebGPU engine's


class Projections(Protocol):
    """The GEMMs, each with the RMS norm before it or the residual after it."""

    def norm_qkv(self, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]: ...

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        """With SwiGLU applied."""

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor: ...

    def norm_logits(self, x: Tensor) -> Tensor: ...


class Steps(Protocol):
    """One back end's way to run one batch. It knows the tokens, their positions and their KV caches."""

    @property
    def projections(self) -> Projections: ...

    def embed(self) -> Tensor: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        """Apply any QK norm and RoPE, append to the KV cache, and attend over it."""


def forward(model: Model, steps: Steps, *, kv_only: bool = False) -> Tensor:
    """The hidden states before the final norm. `norm_logits` turns them into logits.

    With `kv_only` it returns None as soon as the last layer's keys and values are cached.
    """
    project, x = steps.projections, steps.embed()
    for layer in model.layers:
        q, k, v = project.norm_qkv(x, layer.mixer)
        attended = steps.attend(q, k, v, layer.mixer)
        if kv_only and layer is model.layers[-1]:
            return None
        x = project.add_linear(x, attended, layer.mixer.out)
        x = project.add_linear(x, project.norm_gate_up(x, layer.mlp), layer.mlp.down)
    return x
