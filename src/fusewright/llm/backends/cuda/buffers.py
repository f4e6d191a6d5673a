"""Activation buffers that layers share."""

import torch
from torch import Tensor

from fusewright.llm.models.spec import AttentionSpec, ModelSpec


class Buffers:
    """Tensors of `rows` rows, by name and shape. Each is allocated on first use, and never moves."""

    def __init__(self, rows: int, dtype: torch.dtype, device: torch.device, *, zeroed: bool) -> None:
        self.rows, self.dtype, self.device = rows, dtype, device
        self._allocate = torch.zeros if zeroed else torch.empty
        self._tensors: dict[tuple[object, ...], Tensor] = {}

    def get(self, name: object, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (tensor := self._tensors.get(key := (name, shape))) is None:
            tensor = self._allocate(self.rows, *shape, dtype=dtype or self.dtype, device=self.device)
            self._tensors[key] = tensor
        return tensor

    def qkv(self, spec: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
        return self.get("q", spec.q_size), self.get("k", spec.kv_size), self.get("v", spec.kv_size)

    def logits(self, spec: ModelSpec) -> Tensor:
        return self.get("logits", spec.vocab_size, dtype=torch.float32)
