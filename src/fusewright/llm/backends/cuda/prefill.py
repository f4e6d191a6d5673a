"""Prefill: the reference's steps, with fused attention.

Long prompts that all begin in this batch take the `attention` op, whose TMA loads are faster than reads from
pages. It is always our kernel, because cuDNN would plan again for every new length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import prefill_attention, projections
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.heads import Heads
from fusewright.llm.backends.cuda.prefill_recurrent import RecurrentPrefill
from fusewright.llm.backends.reference.steps import TorchSteps, split_heads
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import Attention, GatedDelta, ShortConv
from fusewright.ops.attention import attention as flash_attention
from fusewright.ops.attention.checks import MAX_HEAD_DIM
from fusewright.runtime.launch import Launch
from fusewright.runtime.target import target_of

MIN_UNPAGED_TOKENS = 1024  # in the longest prompt

Table = tuple[Tensor, int]  # of tiles and pages, on the device; and its number of tiles


def is_unpaged(items: Sequence[WorkItem]) -> bool:
    return not any(item.start for item in items) and max(item.count for item in items) >= MIN_UNPAGED_TOKENS


class PrefillPlan:
    """What is the same for every prefill of a model."""

    def __init__(self, runner: TorchRunner) -> None:
        self.max_short = projections.max_short_prefill(runner.model)
        # Each layer's `LayerSlot` is a tensor, and not a scalar argument, so that layers can share launches.
        slots = runner.allocator.slots
        on_device = torch.tensor(list(slots.values()), dtype=torch.int64, device=runner.device)
        self.layer_slots = dict(zip(slots, on_device.unbind(), strict=True))


class _AttentionPlan(NamedTuple):
    table: Tensor
    rope_append: Launch
    paged_attention: Launch | None  # None if the `attention` op attends


class PrefillSteps(TorchSteps):
    def __init__(self, runner: TorchRunner, items: Sequence[WorkItem], plan: PrefillPlan) -> None:
        offsets = [0, *accumulate(item.count for item in items)]
        super().__init__(runner, items, projections.for_prefill(runner.model, offsets[-1], plan.max_short))
        buffers, unpaged = Buffers(offsets[-1], runner.dtype, runner.device, zeroed=False), is_unpaged(items)
        cu_seqlens = runner.upload(torch.tensor(offsets)) if unpaged and len(items) > 1 else None

        def table_for(block: int) -> Table:
            words, num_tiles = prefill_attention.build_table(items, runner.allocator, block)
            return runner.upload(torch.from_numpy(words)), num_tiles

        self._attention = PrefillAttention(runner, plan, buffers, table_for, unpaged, cu_seqlens)
        if runner.model.spec.recurrent_layers:
            self._recurrent = RecurrentPrefill(runner, items, buffers)

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        return self._recurrent.gated_delta(qkv, z, b, a, layer)

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        return self._recurrent.short_conv(bcx, layer)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        return self._attention.attend(q, k, v, self.cos_sin[attention.spec.rope], attention)


class PrefillAttention:
    """The attention layers of one batch. `table_for` gives its table for a tile size."""

    def __init__(
        self, runner: TorchRunner, plan: PrefillPlan, buffers: Buffers, table_for: Callable[[int], Table],
        unpaged: bool = False, cu_seqlens: Tensor | None = None,
    ) -> None:  # fmt: skip
        self._kv, self._target, self._layer_slots = (
            runner.allocator,
            target_of(runner.device),
            plan.layer_slots,
        )
        self._buffers, self._table_for = buffers, functools.cache(table_for)
        self._is_unpaged, self._cu_seqlens = unpaged, cu_seqlens
        self._plans: dict[tuple[object, ...], _AttentionPlan] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Sequence[Tensor], attention: Attention
    ) -> Tensor:
        spec, buffers = attention.spec, self._buffers
        q_out, k_out = buffers.get("q_rotated", spec.q_size), buffers.get("k_rotated", spec.kv_size)
        # Layers that are alike share their launches, which the host would else take as long to set up.
        if (plan := self._plans.get(key := (spec, attention.head_norm.eps))) is None:
            plan = self._plans[key] = self._plan(attention)
        slot = self._layer_slots[attention.cache_index]
        plan.rope_append(
            q, k, v, attention.q_norm, attention.k_norm, *cos_sin, plan.table, slot, q_out, k_out
        )
        if plan.paged_attention is not None:
            out, gates = buffers.get("attended", spec.q_size), q if spec.output_gate else None
            plan.paged_attention(q_out, attention.sinks, gates, plan.table, slot, out)
            return out
        heads = (split_heads(x, spec.head_dim) for x in (q_out, k_out, v))
        out = flash_attention(
            *heads, causal=True, window=spec.window, scale=spec.scale, cu_seqlens=self._cu_seqlens
        )
        out = out.transpose(1, 2).reshape(len(q), -1)
        if spec.output_gate:
            split_heads(out, spec.head_dim).mul_(split_heads(q, spec.head_dim)[:, 1::2].sigmoid())
        return out

    def _plan(self, attention: Attention) -> _AttentionPlan:
        spec, kv, device = attention.spec, self._kv, self._buffers.device
        block = prefill_attention.tile_size(spec, kv, self._target)
        (table, num_tiles), config = self._table_for(block), prefill_attention.config(spec, kv, block)
        grid, heads = (spec.num_heads + spec.num_kv_heads, num_tiles), Heads.of(attention)
        options = {"C": config, "HEADS": heads, "num_warps": 4 if config.block_d <= 128 else 16}
        rope_append = Launch(prefill_attention.rope_append_kernel, grid, device, **options)
        if self._is_unpaged and spec.head_dim <= MAX_HEAD_DIM and not (spec.v_norm or spec.sinks):
            return _AttentionPlan(table, rope_append, None)
        paged_attention = Launch(
            prefill_attention.paged_attention_kernel,
            (spec.num_heads, num_tiles),
            device,
            window=spec.window,
            scale=spec.scale * math.log2(math.e),
            C=config,
            **prefill_attention.launch_options(config, kv, self._target),
        )
        return _AttentionPlan(table, rope_append, paged_attention)
