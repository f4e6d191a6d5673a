"""Activation buffers that layers share."""

import torch
from torch import Tensor

from fusewright.llm.models.spec import MixerSpec, ModelSpec
from fusewright.llm.models.weights import Mixer


class Buffers:
    """Tensors of `rows` rows, by name and shape. Each is allocated on first use, and never moves."""

    def __init__(self, rows: int, dtype: torch.dtype, device: torch.device, *, zeroed: bool) -> None:
        self.rows, self.dtype, self.device = rows, dtype, device
        self._allocate = torch.zeros if zeroed else torch.empty
        self._tensors: dict[tuple[object, ...], Tensor] = {}
        self._inputs: dict[MixerSpec, tuple[Tensor, ...]] = {}

    def get(self, name: object, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (tensor := self._tensors.get(key := (name, shape))) is None:
            tensor = self._tensors[key] = self._new(shape, dtype or self.dtype)
        return tensor

    def inputs(self, mixer: Mixer) -> tuple[Tensor, ...]:
        """Only mixers with equal specs share them, so keys and values last for the layers that reuse them."""
        sizes = (linear.weight.shape[0] for linear in mixer.inputs)
        if (tensors := self._inputs.get(mixer.spec)) is None:
            tensors = self._inputs[mixer.spec] = tuple(self._new((size,), self.dtype) for size in sizes)
        return tensors

    def logits(self, spec: ModelSpec) -> Tensor:
        return self.get("logits", spec.vocab_size, dtype=torch.float32)

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._allocate(self.rows, *shape, dtype=dtype, device=self.device)
