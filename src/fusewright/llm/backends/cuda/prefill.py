"""Prefill: the reference's steps, with our attention kernel and a fused KV cache write.

Prompts that all start in this batch take one varlen launch. Otherwise each item attends to its cache in
place. It is always our kernel, because cuDNN would plan again for every new length.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import projections
from fusewright.llm.backends.reference.steps import TorchSteps
from fusewright.llm.backends.torch_backend import TorchBackend
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.spec import AttentionSpec
from fusewright.llm.models.weights import Attention
from fusewright.ops.attention import attention as flash_attention
from fusewright.runtime.language import Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, mma_size

BLOCK_TOKENS = tl.constexpr(16)


@triton.jit(do_not_specialize=["offset", "start", "count", "capacity"])
def append_kv_kernel(
    k: Pointer, v: Pointer, cache: Pointer, offset: Scalar, start: Scalar, count: Scalar, capacity: Scalar,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Copy `count` tokens of k and v, from row `offset` on, to the positions from `start` on."""
    t, d = block_indices(tl.program_id(0), BLOCK_TOKENS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    head, mask = tl.program_id(1).to(tl.int64), (t < count) & (d < HEAD_DIM)
    source = ((offset + t) * NUM_KV_HEADS + head) * HEAD_DIM + d
    cache += (start + t) * HEAD_DIM + d
    tl.store(cache + head * capacity * HEAD_DIM, tl.load(k + source, mask=mask), mask=mask)
    tl.store(cache + (NUM_KV_HEADS + head) * capacity * HEAD_DIM, tl.load(v + source, mask=mask), mask=mask)


class PrefillSteps(TorchSteps):
    def __init__(self, backend: TorchBackend, items: Sequence[WorkItem]) -> None:
        self._offsets = [0, *accumulate(item.count for item in items)]
        super().__init__(backend, items, projections.for_prefill(backend.model, self._offsets[-1]))
        self._appends: dict[tuple[int, int], list[Launch]] = {}
        self._no_prefix, self._cu_seqlens = not any(item.start for item in items), None
        if self._no_prefix and len(items) > 1:
            self._cu_seqlens = torch.tensor(self._offsets, device="cpu").to(backend.device, non_blocking=True)

    def attend_rotated(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec = attention.spec
        caches = [item.request.kv_cache.layers[attention.layer_index] for item in self.items]
        for append, cache in zip(self._append_launches(spec), caches, strict=True):
            append(k, v, cache)  # the RoPE kernel has stored k token by token, as v is
        attend = partial(
            flash_attention, causal=True, window=spec.window, scale=spec.scale, cu_seqlens=self._cu_seqlens
        )
        if self._no_prefix:
            return attend(q, k, v).transpose(1, 2).reshape(q.shape[2], -1)
        parts = zip(self.items, q.split(self.lengths, 2), caches, strict=True)
        outs = [attend(queries, *cache[:, :, : item.end].split(1)) for item, queries, cache in parts]
        return torch.cat([out[0].transpose(0, 1) for out in outs]).flatten(1)

    def _append_launches(self, spec: AttentionSpec) -> list[Launch]:
        if (shape := (spec.num_kv_heads, spec.head_dim)) not in self._appends:
            self._appends[shape] = [
                Launch(
                    append_kv_kernel,
                    (cdiv(item.count, BLOCK_TOKENS.value), spec.num_kv_heads),
                    self.backend.device,
                    offset=offset,
                    start=item.start,
                    count=item.count,
                    capacity=item.request.kv_cache.capacity,
                    NUM_KV_HEADS=spec.num_kv_heads,
                    HEAD_DIM=spec.head_dim,
                    BLOCK_D=mma_size(spec.head_dim),
                )
                for item, offset in zip(self.items, self._offsets, strict=False)
            ]
        return self._appends[shape]
