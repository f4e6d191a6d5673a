"""The forward pass in plain PyTorch and our row-wise ops. The CUDA back end's prefill builds on it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.backends.reference import recurrent
from fusewright.llm.backends.reference.projections import TorchProjections, apply_linear, apply_norm
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.forward import forward
from fusewright.llm.models.spec import RopeSpec
from fusewright.llm.models.weights import Attention, GatedDelta, PerLayerEmbedding, ShortConv, Weight
from fusewright.ops.linear_cross_entropy import linear_cross_entropy
from fusewright.ops.quantized_linear import QuantizedWeight, dequantize_rows
from fusewright.ops.rms_norm import rms_norm
from fusewright.runtime.layout import cdiv

LOGITS_CHUNK = 128  # rows of logits that exist on the device at once


class TorchSteps:
    """The steps for any number of work items, packed one after another."""

    def __init__(
        self, runner: TorchRunner, items: Sequence[WorkItem], projections: TorchProjections,
        tokens: Sequence[int] | None = None,
    ) -> None:  # fmt: skip
        """`tokens` take the place of the items' own."""
        self.runner, self.items, self.projections = runner, items, projections
        self.lengths = [item.count for item in items]
        ids = np.concatenate([item.tokens for item in items]) if tokens is None else tokens
        positions = np.concatenate([np.arange(item.start, item.end) for item in items])
        is_long = np.repeat([item.request.is_long for item in items], self.lengths)
        self.tokens, self.positions, variant = runner.upload(
            torch.from_numpy(np.stack((ids, positions, is_long), dtype=np.int64))
        )
        dtype = torch.promote_types(runner.dtype, torch.float32)
        self.cos_sin = {}
        for spec, inv_freq in runner.inv_freq.items():
            if spec.long_inv_freq is not None:
                inv_freq = inv_freq.view(2, -1)[variant]
            angles = (self.positions[None, :, None] * inv_freq).to(dtype)
            self.cos_sin[spec] = angles.cos() * spec.attention_factor, angles.sin() * spec.attention_factor

    def prefill(self) -> None:
        """Fill the caches, and record what any probes ask for."""
        model = self.runner.model
        if model.mtp is None and not any(item.request.probe for item in self.items):
            forward(model, self, cache_only=True)
            return
        final = forward(model, self)
        if model.mtp is not None:
            self.prefill_mtp(final)
        for item, hidden in zip(self.items, final.split(self.lengths), strict=True):
            if (probe := item.request.probe) is None:
                continue
            if probe.kind == "logprobs":
                targets = item.request.tokens[item.start + 1 : item.end + 1]
                probe.out[item.start : item.end] = self._logprobs(hidden, targets)
                continue
            for index, part in enumerate(hidden.split(LOGITS_CHUNK)):
                start = item.start + index * LOGITS_CHUNK
                probe.out[start : start + len(part)] = self.projections.norm_logits(part)

    def prefill_mtp(self, final: Tensor) -> None:
        """The head takes each position's next token. The last position of a probe may have none."""
        following = [[*r.tokens[start + 1 : start + count + 1], 0][:count] for r, start, count in self.items]
        self.tokens = self.runner.upload(torch.from_numpy(np.concatenate(following, dtype=np.int64)))
        self.run_mtp(apply_norm(final, self.runner.model.norm), cache_only=True)

    def run_mtp(self, hidden: Tensor, *, cache_only: bool = False) -> Tensor:
        """`forward` of the MTP head."""
        head = self.runner.model.mtp
        assert head is not None
        halves = apply_norm(self.embed(), head.embedding_norm), apply_norm(hidden, head.hidden_norm)
        return forward(head.model, self, apply_linear(torch.cat(halves, 1), head.fc), cache_only=cache_only)

    def embed(self) -> Tensor:
        model = self.runner.model
        return self._look_up(model.embedding, model.spec.embedding_scale)

    def embed_per_layer(self, x: Tensor, embedding: PerLayerEmbedding) -> Tensor:
        """`[tokens, layers, size]`."""
        size = self.runner.model.spec.per_layer_size
        projected = apply_linear(x, embedding.projection).view(len(x), -1, size) * x.shape[1] ** -0.5
        own = self._look_up(embedding.table, size**0.5).view_as(projected)
        return (apply_norm(projected, embedding.norm) + own) * 0.5**0.5

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        return recurrent.gated_delta(self.runner.allocator, self.items, qkv, z, b, a, layer)

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        return recurrent.short_conv(self.runner.allocator, self.items, bcx, layer)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        """It makes few calls to PyTorch, as their overhead is much of a small model's step on a CPU."""
        spec, norm = attention.spec, attention.head_norm
        q, k, v = (x.view(x.shape[0], -1, spec.head_dim) for x in (q, k, v))
        q, gate = (q[:, ::2], q[:, 1::2]) if spec.output_gate else (q, None)
        if spec.qk_norm:
            q = apply_norm(q, replace(norm, weight=attention.q_norm))
            k = apply_norm(k, replace(norm, weight=attention.k_norm))
        if spec.v_norm:
            v = rms_norm(v, None, norm.eps)
        heads, (cos, sin) = torch.cat((q, k, v), 1), self._rotations[spec.rope]
        rotary = heads[:, : -spec.num_kv_heads, : spec.rope.rotary_dim]
        torch.addcmul(rotary * cos, rotary.roll(spec.rope.rotary_dim // 2, 2), sin, out=rotary)
        if spec.query_growth:
            intervals = (self.positions[:, None, None] // spec.query_growth_interval).float()
            heads[:, : spec.num_heads] *= 1 + spec.query_growth * intervals.log1p()
        parts = zip(self.items, heads.split_with_sizes(self.lengths), strict=True)
        out = _cat([self._attend_item(item, part, attention) for item, part in parts], 0)
        return out if gate is None else out * gate.sigmoid().flatten(1)

    @functools.cached_property
    def _rotations(self) -> dict[RopeSpec, tuple[Tensor, Tensor]]:
        """cos and sin as `[tokens, 1, rotary_dim]`. The sine has the sign of `rotate_half`."""
        rotations = {}
        for spec, (cos, sin) in self.cos_sin.items():
            first, second = sin.transpose(0, 1).chunk(2, 2)
            rotations[spec] = cos.transpose(0, 1), torch.cat((-first, second), 2)
        return rotations

    def _attend_item(self, item: WorkItem, heads: Tensor, attention: Attention) -> Tensor:
        """`heads` is `[tokens, heads, head_dim]`: those of q, then of k, then of v."""
        spec, first = attention.spec, max(item.start + 1 - attention.spec.window, 0)
        q, new_kv = heads.transpose(0, 1).split_with_sizes((spec.num_heads, 2 * spec.num_kv_heads))
        k, v = self._append_and_gather(item, attention.cache_index, new_kv, first).chunk(2)
        if (
            item.count == 1 and attention.sinks is None
        ):  # as rows, the queries of a KV head read its cache once
            rows = q.view(1, spec.num_kv_heads, -1, spec.head_dim)
            return F.scaled_dot_product_attention(rows, k, v, scale=spec.scale).reshape(1, -1)
        key_positions = torch.arange(first, item.end, device=q.device)
        query_positions = key_positions[item.start - first :, None]
        mask = (key_positions <= query_positions) & (key_positions > query_positions - spec.window)
        if attention.sinks is not None:  # one more key and value, both 0, whose score comes from the mask
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
            scores = F.pad(mask.to(q.dtype).log(), (0, 1)).repeat(spec.num_heads, 1, 1)
            scores[..., -1] = attention.sinks[:, None]
            mask = scores
        out = F.scaled_dot_product_attention(q[None], k, v, mask, scale=spec.scale, enable_gqa=True)
        return out.transpose(1, 2).reshape(item.count, -1)

    def _look_up(self, table: Weight, scale: float) -> Tensor:
        if isinstance(table, QuantizedWeight):
            rows = dequantize_rows(table, self.tokens, self.runner.dtype)
        else:
            rows = F.embedding(self.tokens, table).to(self.runner.dtype)
        return rows if scale == 1 else rows.mul_(scale)

    def _append_and_gather(self, item: WorkItem, layer_index: int, new_kv: Tensor, first: int) -> Tensor:
        """Write the item's keys and values to its pages, and return all from position `first` to its end."""
        kv, parts = self.runner.allocator, []
        pages, size = item.request.pages.groups[kv.slots[layer_index].group], kv.page_size
        for index in range(first // size, cdiv(item.end, size)):
            page, base = pages[index], index * size
            assert page is not None
            view, end = kv.layer_view(page.data, layer_index), min(item.end, base + size)
            if (start := max(item.start, base)) < end:
                new = _positions(new_kv.unflatten(0, (2, -1)), start - item.start, end - item.start)
                _positions(view, start - base, end - base).copy_(new)
            parts.append(_positions(view, max(first - base, 0), end - base))
        return _cat(parts, 2)

    def _logprobs(self, hidden: Tensor, next_tokens: list[int]) -> Tensor:
        """NaN where the logits are not finite. The logits exist only a chunk at a time, if at all."""
        model, targets = self.runner.model, self.runner.upload(torch.tensor(next_tokens))
        is_plain = model.spec.logit_scale == 1 and model.spec.logit_softcap is None
        if is_plain and isinstance(model.lm_head.weight, Tensor):
            return -linear_cross_entropy(
                apply_norm(hidden, model.norm), model.lm_head.weight, targets, reduction="none"
            )
        chunks = zip(hidden.split(LOGITS_CHUNK), targets.split(LOGITS_CHUNK), strict=True)
        return -torch.cat(
            [F.cross_entropy(self.projections.norm_logits(x), y, reduction="none") for x, y in chunks]
        )


def _positions(kv: Tensor, start: int, end: int) -> Tensor:
    return kv if end - start == kv.shape[2] else kv.narrow(2, start, end - start)


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """From `[tokens, heads × head_dim]` to `[1, heads, tokens, head_dim]`."""
    return x.view(1, x.shape[0], -1, head_dim).transpose(1, 2)
