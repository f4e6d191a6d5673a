"""The steps as PyTorch products and our row-wise ops: the reference, and the prompt path's base."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.cache import Span
from fusewright.llm.weights import Layer, Linear, Model
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.quantized_linear import QuantizedWeight, dequantize_rows, quantized_linear
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.rope import rope
from fusewright.ops.swiglu import swiglu
from fusewright.runtime.layout import upcast


class EagerSteps:
    """The steps for any number of spans, packed one after another."""

    def __init__(self, model: Model, spans: Sequence[Span]) -> None:
        self.model, self.config, self.spans = model, model.config, spans
        tokens = [token for span in spans for token in span.tokens]
        positions = [position for span in spans for position in range(span.start, span.end)]
        self.tokens, places = torch.tensor([tokens, positions], device="cpu").to(
            model.device, non_blocking=True
        )
        angles = places[None, :, None] * model.frequencies
        dtype = torch.promote_types(model.dtype, torch.float32)
        self.cos, self.sin = (
            wave(angles.to(dtype)) * self.config.rotary.amplitude for wave in (torch.cos, torch.sin)
        )

    def embed(self) -> Tensor:
        if isinstance(table := self.model.embedding, QuantizedWeight):
            return dequantize_rows(table, self.tokens, self.model.dtype)
        return F.embedding(self.tokens, table)

    def norm_qkv(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
        x = rms_norm(x, layer.attention_norm, self.config.eps)
        return _apply(layer.q, x), _apply(layer.k, x), _apply(layer.v, x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        q, k = self._heads(q), self._heads(k)
        if layer.q_norm is None or layer.k_norm is None:
            q, k = rope(q, k, self.cos, self.sin)
        else:
            q, k = qk_norm_rope(q, k, layer.q_norm, layer.k_norm, self.cos, self.sin, self.config.eps)
        return self.attend_rotated(q, k, v, layer)

    def attend_rotated(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        """For q and k `[1, heads, tokens, head_dim]`."""
        window, lengths = self.config.windows[layer.index], [len(span.tokens) for span in self.spans]
        parts = zip(
            self.spans, q.split(lengths, 2), torch.cat((k, self._heads(v))).split(lengths, 2), strict=True
        )
        outputs = []
        for span, queries, fresh in parts:
            cache = span.cache.layers[layer.index]
            cache[:, :, span.start : span.end] = fresh
            first = max(span.start + 1 - window, 0)
            keys, values = cache[:, :, first : span.end].split(1)
            mask = None
            if len(span.tokens) > 1:
                seen = torch.arange(first, span.end, device=q.device)
                own = seen[span.start - first :, None]
                mask = (seen <= own) & (seen > own - window)
            outputs.append(F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True))
        return torch.cat(outputs, 2)[0].transpose(0, 1).flatten(1)

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
        if isinstance(linear.weight, QuantizedWeight):
            return residual.add_(_apply(linear, x))
        if linear.bias is not None:
            residual += linear.bias
        return residual.addmm_(x, linear.weight.T)

    def norm_gate_up(self, x: Tensor, layer: Layer) -> Tensor:
        x = rms_norm(x, layer.mlp_norm, self.config.eps)
        return swiglu(_apply(layer.gate, x), _apply(layer.up, x))

    def norm_logits(self, x: Tensor) -> Tensor:
        return upcast(_apply(Linear(self.model.head), rms_norm(x, self.model.norm, self.config.eps)))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(1, x.shape[0], -1, self.config.head_dim).transpose(1, 2)


def _apply(linear: Linear, x: Tensor) -> Tensor:
    product: Any = quantized_linear if isinstance(linear.weight, QuantizedWeight) else F.linear
    return product(x, linear.weight, linear.bias)
