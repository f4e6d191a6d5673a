"""A model whose weights and caches are engine tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright import webgpu
from fusewright.llm.config import ModelConfig
from fusewright.llm.placing import with_progress
from fusewright.llm.weights import Deferred, Model, assemble
from fusewright.ops.quantized_linear.format import Layout
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv, next_power_of_2


@dataclass(frozen=True)
class WebGPUModel(Model):
    """A cache layer is `[positions, 2, kv_heads, channels]`, so that it grows by a plain copy.

    Activations are float32. The cache is too if the weights are, and else float16.
    """

    engine: webgpu.ComputeEngine
    stored: torch.dtype
    qk_gains: tuple[webgpu.Tensor | None, ...]  # per layer, both norms in one: a shader has few bindings
    _waves: list[webgpu.Tensor] = field(default_factory=list)

    prompt_chunk: ClassVar[int] = 512  # whose activations fit the default binding limit

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")  # of whatever is left to PyTorch

    @property
    def dtype(self) -> torch.dtype:
        return self.stored

    @property
    def _position(self) -> tuple[int, ...]:
        """The shape that one position has in a cache layer."""
        return 2, self.config.kv_heads, cdiv(self.config.head_dim, 4) * 4

    @property
    def _most_cached(self) -> int:
        return self.engine.limits.binding_bytes // (math.prod(self._position) * self.stored.itemsize)

    def cache_layer(self, old: Any, capacity: int) -> Any:
        dtype = "float32" if self.stored == torch.float32 else "float16"
        new = self.engine.empty((min(capacity, self._most_cached), *self._position), dtype)
        if old is not None:
            self.engine.copy(old, new)
        return new

    @property
    def context(self) -> int:
        """As many positions as fit one binding, in a cache layer and in the table of waves."""
        c = self.config
        return min(c.context, self._most_cached, self.engine.limits.binding_bytes // (4 * c.head_dim))

    def on_host(self, x: Any) -> Tensor:
        return torch.from_numpy(x.numpy())

    def rows_of(self, x: Any, first: int, count: int) -> Any:
        rows, width = x.shape
        return self.engine.gather(x, (min(count, rows - first), width), (width, 1), first * width)

    def waves(self, positions: int) -> webgpu.Tensor:
        """The cosines and then the sines of each position. A shader's own drift by 0.01 at large angles."""
        if not self._waves or self._waves[0].shape[0] < min(positions, self.context):
            rotary, count = self.config.rotary, min(next_power_of_2(max(positions, 1024)), self.context)
            angles = torch.arange(count, device="cpu")[:, None] * self.frequencies.chunk(2)[0]
            self._waves[:] = [
                self.engine.tensor(torch.cat((angles.cos(), angles.sin()), 1) * rotary.amplitude)
            ]
        return self._waves[0]


def require_auto(user: str) -> None:
    """WebGPU has no other path, and a forced backend never falls back."""
    if (chosen := requested_backend()) != "auto":
        Checks(user).fail("the backend", "be auto for a model on webgpu", chosen)


def place(
    config: ModelConfig, tensors: Mapping[str, Any], dtype: torch.dtype, engine: webgpu.ComputeEngine
) -> WebGPUModel:
    def placed(t: Any) -> webgpu.Tensor:
        if not isinstance(t, Deferred):
            return engine.tensor(t.detach().to(dtype))
        raw = t.make(torch.device("cpu")).data.numpy().view("uint8").reshape(-1)
        return engine.upload(t.shape, Layout.of(t.format, t.shape[1]), raw)

    fields = assemble(config, {name: placed(tensor) for name, tensor in with_progress(tensors)})

    def joined(layer: Any) -> webgpu.Tensor:
        engine.copy(layer.q_norm, both := engine.empty((2, config.head_dim), layer.q_norm.dtype))
        engine.copy(layer.k_norm, both, config.head_dim)
        return both

    gains = tuple(joined(layer) if config.qk_norm else None for layer in fields["layers"])
    frequencies = torch.tensor(config.rotary.frequencies, dtype=torch.float32, device="cpu")
    return WebGPUModel(**fields, frequencies=frequencies, engine=engine, stored=dtype, qk_gains=gains)
