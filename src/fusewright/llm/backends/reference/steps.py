"""The forward pass as PyTorch GEMMs and our row-wise ops. The CUDA back end's prefill builds on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.forward import forward
from fusewright.llm.models.weights import MLP, Attention, Linear, Model, RMSNorm
from fusewright.ops.linear_cross_entropy import linear_cross_entropy
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.quantized_linear import QuantizedWeight, dequantize_rows, quantized_linear
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.rope import rope
from fusewright.ops.swiglu import swiglu
from fusewright.runtime.layout import cdiv, upcast

LOGITS_CHUNK = 128  # rows of logits that exist on the device at once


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

    def __init__(self, runner: TorchRunner, items: Sequence[WorkItem], projections: TorchProjections) -> None:
        self.runner, self.items, self.projections = runner, items, projections
        self.lengths = [item.count for item in items]
        tokens = np.concatenate([item.tokens for item in items])
        positions = np.concatenate([np.arange(item.start, item.end) for item in items])
        self.tokens, on_device = runner.upload(
            torch.from_numpy(np.stack((tokens, positions), dtype=np.int64))
        )
        dtype = torch.promote_types(runner.dtype, torch.float32)
        self.cos_sin = {}
        for spec, inv_freq in runner.inv_freq.items():
            angles = (on_device[None, :, None] * inv_freq).to(dtype)
            self.cos_sin[spec] = angles.cos() * spec.attention_factor, angles.sin() * spec.attention_factor

    def prefill(self) -> None:
        """Fill the KV cache, and record what any probes ask for."""
        if not any(item.request.probe for item in self.items):
            forward(self.runner.model, self, kv_only=True)
            return
        for item, hidden in zip(
            self.items, forward(self.runner.model, self).split(self.lengths), strict=True
        ):
            if (probe := item.request.probe) is None:
                continue
            out = probe.out[item.start : item.end]
            if probe.kind == "logprobs":
                out.copy_(self._logprobs(hidden, item.request.tokens[item.start + 1 : item.end + 1]))
                continue
            for rows, part in zip(out.split(LOGITS_CHUNK), hidden.split(LOGITS_CHUNK), strict=True):
                rows.copy_(self.projections.norm_logits(part))

    def embed(self) -> Tensor:
        if isinstance(table := self.runner.model.embedding, QuantizedWeight):
            return dequantize_rows(table, self.tokens, self.runner.dtype)
        return F.embedding(self.tokens, table)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, outputs = attention.spec, []
        q, k, v = (split_heads(x, spec.head_dim) for x in (q, k, v))
        cos, sin = self.cos_sin[spec.rope]
        if attention.q_norm is None or attention.k_norm is None:
            q, k = rope(q, k, cos, sin)
        else:
            q, k = qk_norm_rope(q, k, attention.q_norm, attention.k_norm, cos, sin, attention.norm.eps)
        parts = zip(
            self.items, q.split(self.lengths, 2), torch.cat((k, v)).split(self.lengths, 2), strict=True
        )
        for item, queries, new_kv in parts:
            first = max(item.start + 1 - spec.window, 0)
            keys, values = self._append_and_gather(item, attention.layer_index, new_kv, first).split(1)
            mask = None
            if item.count > 1:
                key_positions = torch.arange(first, item.end, device=q.device)
                query_positions = key_positions[item.start - first :, None]
                mask = (key_positions <= query_positions) & (key_positions > query_positions - spec.window)
            outputs.append(
                F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
            )
        return torch.cat(outputs, 2)[0].transpose(0, 1).flatten(1)

    def _append_and_gather(self, item: WorkItem, layer_index: int, new_kv: Tensor, first: int) -> Tensor:
        """Write the item's keys and values to its pages, and return all from position `first` to its end."""
        kv, parts = self.runner.allocator, []
        pages, size = item.request.pages.groups[kv.slots[layer_index].group], kv.page_size
        for index in range(first // size, cdiv(item.end, size)):
            page, base = pages[index], index * size
            assert page is not None
            view, end = kv.layer_view(page.data, layer_index), min(item.end, base + size)
            if (start := max(item.start, base)) < end:
                view[:, :, start - base : end - base] = new_kv[:, :, start - item.start : end - item.start]
            parts.append(view[:, :, max(first - base, 0) : end - base])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def _logprobs(self, hidden: Tensor, next_tokens: list[int]) -> Tensor:
        """NaN where the logits are not finite. The logits exist only a chunk at a time, if at all."""
        model, targets = self.runner.model, self.runner.upload(torch.tensor(next_tokens))
        if isinstance(model.lm_head.weight, Tensor):
            return -linear_cross_entropy(
                _norm(hidden, model.norm), model.lm_head.weight, targets, reduction="none"
            )
        chunks = zip(hidden.split(LOGITS_CHUNK), targets.split(LOGITS_CHUNK), strict=True)
        return -torch.cat(
            [F.cross_entropy(self.projections.norm_logits(x), y, reduction="none") for x, y in chunks]
        )


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """From `[tokens, heads × head_dim]` to `[1, heads, tokens, head_dim]`."""
    return x.view(1, x.shape[0], -1, head_dim).transpose(1, 2)


def _norm(x: Tensor, norm: RMSNorm) -> Tensor:
    return rms_norm(x, norm.weight, norm.eps)


def _linear(x: Tensor, linear: Linear) -> Tensor:
    gemm: Any = quantized_linear if isinstance(linear.weight, QuantizedWeight) else F.linear
    return gemm(x, linear.weight, linear.bias)
