"""The model, written once, as steps of the size that one kernel can fuse."""

from typing import Any, Protocol, TypeAlias

from fusewright.llm.weights import Layer, Linear, Model

Tensor: TypeAlias = Any  # PyTorch's, or the WebGPU engine's


class Steps(Protocol):
    """One way to run the steps. It knows its tokens, their positions and their caches.

    Activations are `[tokens, channels]`. A step may reuse the memory of an earlier result of its own.
    """

    def embed(self) -> Tensor: ...

    def norm_qkv(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        """Normalise q and k if the model does, rotate them, extend the cache, and attend over it."""

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor: ...

    def norm_gate_up(self, x: Tensor, layer: Layer) -> Tensor: ...

    def norm_logits(self, x: Tensor) -> Tensor: ...


def forward(model: Model, steps: Steps, *, caches_only: bool = False) -> Tensor:
    """The residual stream after the last layer. `steps.norm_logits` turns it into logits.

    With `caches_only` it stops once the last layer's keys and values are stored, and returns None.
    """
    x = steps.embed()
    for layer in model.layers:
        q, k, v = steps.norm_qkv(x, layer)
        attended = steps.attend(q, k, v, layer)
        if caches_only and layer is model.layers[-1]:
            return None
        x = steps.project_add(attended, layer.out, x)
        x = steps.project_add(steps.norm_gate_up(x, layer), layer.down, x)
    return x
