"""The tensors that a model keeps on a `ComputeEngine`: weights, RoPE tables and KV caches."""

import math
from typing import Any

import torch

from fusewright.llm.backends.webgpu.kv_cache import ContiguousKV
from fusewright.llm.loader.checkpoint import LazyQuantized
from fusewright.llm.loader.weights import HostWeights
from fusewright.llm.models.spec import AttentionSpec, RopeSpec
from fusewright.llm.models.weights import Attention
from fusewright.ops.quantized_linear.format import Layout
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.webgpu import ComputeEngine, Tensor


class WebGPUModel:
    """Activations are float32. The KV cache is too if the weights are, and else float16."""

    def __init__(self, weights: HostWeights, engine: ComputeEngine, dtype: torch.dtype) -> None:
        self.engine, self.dtype = engine, dtype
        self.weights = weights.to_model(self._upload)
        self.spec = self.weights.spec
        # Per layer, both QK norm weights in one tensor, since a shader has few bindings.
        self.qk_norms = [self._join_qk_norms(layer.mixer) for layer in self.weights.layers]
        # A layer's KV cache and a RoPE table must each fit one binding.
        mixers = [layer.mixer for layer in self.spec.layers]
        table_rows = engine.limits.binding_bytes // (4 * max(mixer.head_dim for mixer in mixers))
        self.max_context = min(self.spec.max_positions, table_rows, *map(self._max_cached, mixers))
        self._cos_sin: dict[RopeSpec, Tensor] = {}

    def new_allocator(self) -> ContiguousKV:
        return ContiguousKV(self.spec, self._resize)

    def cos_sin(self, rope: RopeSpec, positions: int) -> Tensor:
        """A table of at least that many positions. A shader's own sine drifts by 0.01 at large angles."""
        if rope not in self._cos_sin or self._cos_sin[rope].shape[0] < min(positions, self.max_context):
            count = min(next_power_of_2(max(positions, 1024)), self.max_context)
            inv_freq = torch.tensor(rope.inv_freq, dtype=torch.float32, device="cpu")
            angles = torch.arange(count, device="cpu")[:, None] * inv_freq
            self._cos_sin[rope] = self.engine.tensor(
                torch.cat((angles.cos(), angles.sin()), 1) * rope.attention_factor
            )
        return self._cos_sin[rope]

    def _upload(self, weight: Any) -> Tensor:
        if not isinstance(weight, LazyQuantized):
            return self.engine.tensor(weight.detach().to(self.dtype))
        raw = weight.pack(torch.device("cpu")).data.numpy().view("uint8").reshape(-1)
        return self.engine.upload(weight.shape, Layout.of(weight.format, weight.shape[1]), raw)

    def _join_qk_norms(self, attention: Attention) -> Tensor | None:
        if attention.q_norm is None or attention.k_norm is None:
            return None
        both = self.engine.empty((2, attention.spec.head_dim), attention.q_norm.dtype)
        self.engine.copy(attention.q_norm, both)
        self.engine.copy(attention.k_norm, both, attention.spec.head_dim)
        return both

    def _max_cached(self, spec: AttentionSpec) -> int:
        return self.engine.limits.binding_bytes // (math.prod(_position_shape(spec)) * self.dtype.itemsize)

    def _resize(self, spec: AttentionSpec, old: Tensor | None, capacity: int) -> Tensor:
        """Positions come first, so that it grows by a plain copy."""
        shape = (min(capacity, self._max_cached(spec)), *_position_shape(spec))
        if old is not None and old.shape[0] >= shape[0]:
            return old
        new = self.engine.empty(shape, "float32" if self.dtype == torch.float32 else "float16")
        if old is not None:
            self.engine.copy(old, new)
        return new


def _position_shape(spec: AttentionSpec) -> tuple[int, int, int]:
    """Keys and values of one position, with each head padded to whole vec4s."""
    return 2, spec.num_kv_heads, cdiv(spec.head_dim, 4) * 4
