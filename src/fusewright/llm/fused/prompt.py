"""The prompt path: cuBLAS for the products, and our attention op.

Prompts that start in this chunk are attended to in one launch, as packed documents. Otherwise each span
reads its cache in place. It is always our kernel: cuDNN would plan again for every new length.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.cache import Span
from fusewright.llm.eager import EagerSteps
from fusewright.llm.weights import Layer, Model
from fusewright.ops.attention import attention
from fusewright.runtime.backend import call_with_backend
from fusewright.runtime.language import Pointer, Scalar, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, mma_size

_STORED_TOGETHER = 16


@triton.jit(do_not_specialize=["offset", "start", "length", "capacity"])
def extend_cache_kernel(
    k: Pointer, v: Pointer, cache: Pointer, offset: Scalar, start: Scalar, length: Scalar, capacity: Scalar,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy rows `offset` and on of k and v to positions `start` and on."""
    t, head, d = (
        block_indices(tl.program_id(0), TOKENS)[:, None],
        tl.program_id(1).to(tl.int64),
        tl.arange(0, PADDED)[None, :],
    )
    inside = (t < length) & (d < D)
    source = ((offset + t) * KV_HEADS + head) * D + d
    cache += (start + t) * D + d
    tl.store(cache + head * capacity * D, tl.load(k + source, mask=inside), mask=inside)
    tl.store(cache + (KV_HEADS + head) * capacity * D, tl.load(v + source, mask=inside), mask=inside)


class PromptSteps(EagerSteps):
    def __init__(self, model: Model, spans: Sequence[Span]) -> None:
        super().__init__(model, spans)
        c, self._lengths = model.config, [len(piece.tokens) for piece in spans]
        offsets = [0, *accumulate(self._lengths)]
        self._extensions = [
            Launch(
                extend_cache_kernel,
                (cdiv(length, _STORED_TOGETHER), c.kv_heads),
                model.device,
                offset=offset,
                start=piece.start,
                length=length,
                capacity=piece.cache.capacity,
                KV_HEADS=c.kv_heads,
                D=c.head_dim,
                PADDED=mma_size(c.head_dim),
                TOKENS=_STORED_TOGETHER,
            )
            for piece, offset, length in zip(spans, offsets, self._lengths, strict=False)
        ]
        self._all_fresh, self._borders = not any(piece.start for piece in spans), None
        if self._all_fresh and len(spans) > 1:
            self._borders = torch.tensor(offsets, device="cpu").to(model.device, non_blocking=True)
        causal = partial(attention, causal=True, cu_seqlens=self._borders)
        self._attenders = {
            w: partial(call_with_backend, "triton", partial(causal, window=w)) for w in set(c.windows)
        }

    def attend_rotated(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        caches = [piece.cache.layers[layer.index] for piece in self.spans]
        for extend, cache in zip(self._extensions, caches, strict=True):
            extend(k, v, cache)  # the RoPE kernel has stored k token by token, as v is
        attend = self._attenders[self.config.windows[layer.index]]
        if self._all_fresh:
            return attend(q, k, self._heads(v)).transpose(1, 2).reshape(q.shape[2], -1)
        parts = zip(self.spans, q.split(self._lengths, 2), caches, strict=True)
        outs = [attend(own, *cache[:, :, : piece.end].split(1)) for piece, own, cache in parts]
        return torch.cat([out[0].transpose(0, 1) for out in outs]).flatten(1)
