"""The forward pass as PyTorch GEMMs and our row-wise ops. The CUDA back end's prefill builds on it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.backends.torch_backend import LOGITS_CHUNK, TorchBackend
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.forward import Projections, forward
from fusewright.llm.models.weights import MLP, Attention, Linear, Model, RMSNorm
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.quantized_linear import QuantizedWeight, dequantize_rows, quantized_linear
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.rope import rope
from fusewright.ops.swiglu import swiglu
from fusewright.runtime.layout import upcast


class TorchProjections:
    """On a GPU the GEMMs are cuBLAS's."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def norm_qkv(self, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        x = _norm(x, attention.norm)
        return _linear(x, attention.q), _linear(x, attention.k), _linear(x, attention.v)

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        x = _norm(x, mlp.norm)
        return swiglu(_linear(x, mlp.gate), _linear(x, mlp.up))

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        if isinstance(linear.weight, QuantizedWeight):
            return residual.add_(_linear(x, linear))
        if linear.bias is not None:
            residual += linear.bias
        return residual.addmm_(x, linear.weight.T)

    def norm_logits(self, x: Tensor) -> Tensor:
        return upcast(_linear(_norm(x, self.model.norm), self.model.lm_head))


class TorchSteps:
    """The steps for any number of work items, packed one after another."""

    def __init__(self, backend: TorchBackend, items: Sequence[WorkItem], projections: Projections) -> None:
        self.backend, self.items, self.projections = backend, items, projections
        self.lengths = [item.count for item in items]
        tokens = [token for item in items for token in item.tokens]
        positions = [position for item in items for position in range(item.start, item.end)]
        self.tokens, on_device = torch.tensor([tokens, positions], device="cpu").to(
            backend.device, non_blocking=True
        )
        dtype = torch.promote_types(backend.dtype, torch.float32)
        self.cos_sin = {}
        for spec, inv_freq in backend.inv_freq.items():
            angles = (on_device[None, :, None] * inv_freq).to(dtype)
            self.cos_sin[spec] = angles.cos() * spec.attention_factor, angles.sin() * spec.attention_factor

    def embed(self) -> Tensor:
        if isinstance(table := self.backend.model.embedding, QuantizedWeight):
            return dequantize_rows(table, self.tokens, self.backend.dtype)
        return F.embedding(self.tokens, table)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        q, k, v = (self.split_heads(x, attention.spec.head_dim) for x in (q, k, v))
        cos, sin = self.cos_sin[attention.spec.rope]
        if attention.q_norm is None or attention.k_norm is None:
            q, k = rope(q, k, cos, sin)
        else:
            q, k = qk_norm_rope(q, k, attention.q_norm, attention.k_norm, cos, sin, attention.norm.eps)
        return self.attend_rotated(q, k, v, attention)

    def attend_rotated(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        """From `[1, heads, tokens, head_dim]` each to `[tokens, q_size]`."""
        spec, outputs = attention.spec, []
        parts = zip(
            self.items, q.split(self.lengths, 2), torch.cat((k, v)).split(self.lengths, 2), strict=True
        )
        for item, queries, new_kv in parts:
            cache = item.request.kv_cache.layers[attention.layer_index]
            cache[:, :, item.start : item.end] = new_kv
            first = max(item.start + 1 - spec.window, 0)
            keys, values = cache[:, :, first : item.end].split(1)
            mask = None
            if item.count > 1:
                key_positions = torch.arange(first, item.end, device=q.device)
                query_positions = key_positions[item.start - first :, None]
                mask = (key_positions <= query_positions) & (key_positions > query_positions - spec.window)
            outputs.append(
                F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
            )
        return torch.cat(outputs, 2)[0].transpose(0, 1).flatten(1)

    def split_heads(self, x: Tensor, head_dim: int) -> Tensor:
        return x.view(1, x.shape[0], -1, head_dim).transpose(1, 2)

    def logits_on_host(self) -> Iterator[Tensor]:
        """Run the whole model, and yield every token's logits, some rows at a time."""
        for hidden in forward(self.backend.model, self).split(LOGITS_CHUNK):
            yield self.projections.norm_logits(hidden).cpu()


def _norm(x: Tensor, norm: RMSNorm) -> Tensor:
    return rms_norm(x, norm.weight, norm.eps)


def _linear(x: Tensor, linear: Linear) -> Tensor:
    gemm: Any = quantized_linear if isinstance(linear.weight, QuantizedWeight) else F.linear
    return gemm(x, linear.weight, linear.bias)
