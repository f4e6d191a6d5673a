"""The prompt path: cuBLAS for the products, and causal attention that reads straight from the cache.

Scores never reach memory, tiles outside the causal window are skipped, and grouped heads share their
keys without copies. No length is compiled in, so a new one costs nothing.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.cache import Span
from fusewright.llm.eager import EagerSteps
from fusewright.llm.fused.softmax import NOTHING, absorb, load_tile, padded, score_scale
from fusewright.llm.weights import Layer, Model
from fusewright.runtime.language import Pointer, Scalar, span
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import Target, target_of

_PER_SPAN = ["offset", "start", "length", "capacity"]
_STORED_TOGETHER = 16


@triton.jit(do_not_specialize=_PER_SPAN)
def extend_cache_kernel(
    k: Pointer, v: Pointer, cache: Pointer, offset: Scalar, start: Scalar, length: Scalar, capacity: Scalar,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy rows `offset` and on of k and v to positions `start` and on."""
    t, head, d = (
        span(tl.program_id(0), TOKENS)[:, None],
        tl.program_id(1).to(tl.int64),
        tl.arange(0, PADDED)[None, :],
    )
    inside = (t < length) & (d < D)
    source = ((offset + t) * KV_HEADS + head) * D + d
    cache += (start + t) * D + d
    tl.store(cache + head * capacity * D, tl.load(k + source, mask=inside), mask=inside)
    tl.store(cache + (KV_HEADS + head) * capacity * D, tl.load(v + source, mask=inside), mask=inside)


@triton.jit(do_not_specialize=[*_PER_SPAN, "window"])
def prompt_attention_kernel(
    q: Pointer, cache: Pointer, out: Pointer, offset: Scalar, start: Scalar, length: Scalar, capacity: Scalar,
    window: Scalar, scale: Scalar, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # the longest blocks start first
    t, d = first + tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    place = ((offset + t[:, None]).to(tl.int64) * HEADS + head) * D + d
    inside = (t < length)[:, None] & (d < D)
    queries = tl.load(q + place, mask=inside, other=0.0)
    keys = cache + (head // (HEADS // KV_HEADS)).to(tl.int64) * capacity * D
    values = keys + capacity.to(tl.int64) * (KV_HEADS * D)

    state = (
        tl.full((QUERIES,), NOTHING, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES, PADDED), tl.float32),
    )
    end = start + tl.minimum(first + QUERIES, length)
    for tile in range(tl.maximum(start + first + 1 - window, 0), end, KEYS):
        positions = tile + tl.arange(0, KEYS)
        k, v = load_tile(keys, values, positions, end, D, PADDED)
        distance = (start + t)[:, None] - positions[None, :]
        state = absorb(state, queries, k, v, (distance >= 0) & (distance < window), scale)
    _, weight, total = state
    tl.store(out + place, total / tl.maximum(weight, 1.0)[:, None], mask=inside)


def config(head_dim: int, itemsize: int, target: Target) -> dict[str, int]:
    if itemsize == 4:  # no tensor cores: small tiles keep registers and compile time down
        return {"QUERIES": 16, "KEYS": 16, "num_warps": 4, "num_stages": 1}
    roomy = target.shared_memory >= 160 * 1024
    keys = 64 if head_dim <= 64 or (roomy and head_dim <= 128) else 32
    return {"QUERIES": 64, "KEYS": keys, "num_warps": 4, "num_stages": 2}


class PromptSteps(EagerSteps):
    def __init__(self, model: Model, spans: Sequence[Span]) -> None:
        super().__init__(model, spans)
        c, device = model.config, model.device
        tiles = config(c.head_dim, model.dtype.itemsize, target_of(device))
        self._launches: list[tuple[Launch, dict[int, Launch]]] = []
        offset = 0
        for piece in spans:
            length = len(piece.tokens)
            common = {
                "offset": offset,
                "start": piece.start,
                "length": length,
                "capacity": piece.cache.capacity,
            }
            common |= {"KV_HEADS": c.kv_heads, "D": c.head_dim, "PADDED": padded(c.head_dim)}
            grid = (cdiv(length, _STORED_TOGETHER), c.kv_heads)
            extend = Launch(extend_cache_kernel, grid, device, **common, TOKENS=_STORED_TOGETHER)
            grid, scale = (c.heads, cdiv(length, tiles["QUERIES"])), score_scale(c.head_dim)
            attend = {
                window: Launch(
                    prompt_attention_kernel,
                    grid,
                    device,
                    **common,
                    **tiles,
                    window=window,
                    scale=scale,
                    HEADS=c.heads,
                )
                for window in set(c.windows)
            }
            self._launches.append((extend, attend))
            offset += length

    def attend_rotated(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        # The RoPE kernel has stored q and k token by token, as v is.
        out = v.new_empty(v.shape[0], self.config.heads * self.config.head_dim)
        for piece, (extend, attend) in zip(self.spans, self._launches, strict=True):
            cache = piece.cache.layers[layer.index]
            extend(k, v, cache)
            attend[self.config.windows[layer.index]](q, cache, out)
        return out
