"""The tensors that a model keeps on a `ComputeEngine`: weights, RoPE tables and KV caches."""

import math
from typing import Any

import torch

from fusewright.llm.backends.webgpu.kv_cache import ContiguousKV
from fusewright.llm.loader.checkpoint import LazyQuantized
from fusewright.llm.loader.lora import LazyMerged
from fusewright.llm.loader.weights import HostWeights
from fusewright.llm.models.spec import AttentionSpec, RopeSpec
from fusewright.llm.models.weights import Attention, GatedDelta, Mixer, ShortConv
from fusewright.ops.quantized_linear.format import Layout
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.webgpu import ComputeEngine, Tensor


class WebGPUModel:
    """Activations are float32. The KV cache is too if the weights are, and else float16."""

    def __init__(self, weights: HostWeights, engine: ComputeEngine, dtype: torch.dtype) -> None:
        self.engine, self.dtype = engine, dtype
        self.weights = weights.to_model(self._upload)
        self.spec = self.weights.spec
        self.params = {layer.mixer: self._join_params(layer.mixer) for layer in self.weights.layers}
        # A layer's KV cache and a RoPE table must each fit one binding.
        table_rows = [engine.limits.binding_bytes // (4 * rope.rotary_dim) for rope in self.spec.ropes]
        cache_rows = map(self._max_cached, self.spec.kv_layers.values())
        self.max_context = min((self.spec.max_positions, *table_rows, *cache_rows))
        self._cos_sin: dict[tuple[RopeSpec, bool], Tensor] = {}

    def new_allocator(self) -> ContiguousKV:
        return ContiguousKV(self.engine, self.spec, self._resize)

    def cos_sin(self, rope: RopeSpec, is_long: bool, positions: int) -> Tensor:
        """A table of at least that many positions. A shader's own sine drifts by 0.01 at large angles."""
        key = (rope, is_long)
        if key not in self._cos_sin or self._cos_sin[key].shape[0] < min(positions, self.max_context):
            count = min(next_power_of_2(max(positions, 1024)), self.max_context)
            frequencies = (is_long and rope.long_inv_freq) or rope.inv_freq
            inv_freq = torch.tensor(frequencies, dtype=torch.float32, device="cpu")
            angles = torch.arange(count, device="cpu")[:, None] * inv_freq
            self._cos_sin[key] = self.engine.tensor(
                torch.cat((angles.cos(), angles.sin()), 1) * rope.attention_factor
            )
        return self._cos_sin[key]

    def _upload(self, weight: Any) -> Tensor:
        if isinstance(weight, LazyMerged):
            weight = weight.merge(weight.base.device, self.dtype)
        if not isinstance(weight, LazyQuantized):
            return self.engine.tensor(weight.detach().to(self.dtype))
        raw = weight.pack(torch.device("cpu")).data.numpy().view("uint8").reshape(-1)
        return self.engine.upload(weight.shape, Layout.of(weight.format, weight.shape[1]), raw)

    def _join_params(self, mixer: Mixer) -> Tensor | None:
        """The mixer's small weights in one tensor, since a shader has few bindings."""
        match mixer:
            case Attention():
                parts = [mixer.q_norm, mixer.k_norm]
            case GatedDelta():
                parts = [mixer.conv, mixer.a_log, mixer.dt_bias, mixer.out_norm.weight]
            case ShortConv():
                parts = [mixer.conv, mixer.conv_bias]
        if not (present := [part for part in parts if part is not None]):
            return None
        joined, offset = self.engine.empty((sum(part.size for part in present),), present[0].dtype), 0
        for part in present:
            self.engine.copy(part, joined, offset)
            offset += part.size
        return joined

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
