"""Prefill: the reference's steps, with fused attention.

Long prompts that all begin in this batch take the `attention` op, whose TMA loads are faster than reads from
pages. It is always our kernel, because cuDNN would plan again for every new length.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import prefill_attention, projections
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.reference.steps import TorchSteps, split_heads
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import Attention
from fusewright.ops.attention import attention as flash_attention
from fusewright.runtime.launch import Launch
from fusewright.runtime.target import target_of

MIN_UNPAGED_TOKENS = 1024  # in the longest prompt


def is_unpaged(items: Sequence[WorkItem]) -> bool:
    return not any(item.start for item in items) and max(item.count for item in items) >= MIN_UNPAGED_TOKENS


class PrefillPlan:
    """What is the same for every prefill of a model."""

    def __init__(self, runner: TorchRunner) -> None:
        self.max_short = projections.max_short_prefill(runner.model)
        self.block = prefill_attention.tile_size(runner.allocator, target_of(runner.device))
        # Each layer's `LayerSlot` is a tensor, and not a scalar argument, so that layers can share launches.
        slots = [runner.allocator.slots[index] for index in range(len(runner.model.layers))]
        self.layer_slots = torch.tensor(slots, dtype=torch.int64, device=runner.device).unbind()


class PrefillSteps(TorchSteps):
    def __init__(self, runner: TorchRunner, items: Sequence[WorkItem], plan: PrefillPlan) -> None:
        self._layer_slots = plan.layer_slots
        offsets = [0, *accumulate(item.count for item in items)]
        super().__init__(runner, items, projections.for_prefill(runner.model, offsets[-1], plan.max_short))
        self._target, self._is_unpaged = target_of(runner.device), is_unpaged(items)
        self._buffers = Buffers(offsets[-1], runner.dtype, runner.device, zeroed=False)
        self._block = plan.block
        table, self._num_tiles = prefill_attention.build_table(items, runner.allocator, self._block)
        self._table = runner.upload(torch.from_numpy(table))
        self._cu_seqlens = (
            runner.upload(torch.tensor(offsets)) if self._is_unpaged and len(items) > 1 else None
        )
        self._launches: dict[tuple[object, ...], tuple[Launch, Launch]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, buffers = attention.spec, self._buffers
        q_out, k_out = buffers.get("q_rotated", spec.q_size), buffers.get("k_rotated", spec.kv_size)
        rope_append, paged_attention = self._plan(attention)
        slot = self._layer_slots[attention.cache_index]
        cos, sin = self.cos_sin[spec.rope]
        rope_append(q, k, v, attention.q_norm, attention.k_norm, cos, sin, self._table, slot, q_out, k_out)
        if not self._is_unpaged:
            paged_attention(q_out, self._table, slot, out := buffers.get("attended", spec.q_size))
            return out
        heads = (split_heads(x, spec.head_dim) for x in (q_out, k_out, v))
        out = flash_attention(
            *heads, causal=True, window=spec.window, scale=spec.scale, cu_seqlens=self._cu_seqlens
        )
        return out.transpose(1, 2).reshape(len(q), -1)

    def _plan(self, attention: Attention) -> tuple[Launch, Launch]:
        """Layers that are alike share their launches, which the host would else take as long to set up."""
        spec, device = attention.spec, self.runner.device
        if (key := (spec, attention.norm.eps)) not in self._launches:
            config = prefill_attention.config(spec, self.runner.allocator, self._block)
            grid = (spec.num_heads + spec.num_kv_heads, self._num_tiles)
            self._launches[key] = (
                Launch(prefill_attention.rope_append_kernel, grid, device, eps=attention.norm.eps, C=config),
                Launch(
                    prefill_attention.paged_attention_kernel,
                    (spec.num_heads, self._num_tiles),
                    device,
                    window=spec.window,
                    scale=spec.scale * math.log2(math.e),
                    C=config,
                    num_stages=3 if self._target.has_large_smem else 2,
                ),
            )
        return self._launches[key]
