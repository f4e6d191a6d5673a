"""The forward pass as shader dispatches, for prefill and for decode."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from fusewright.llm.backends.webgpu.kv_cache import cache_of
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.backends.webgpu.projections import WebGPUProjections
from fusewright.llm.backends.webgpu.recurrent import RecurrentLayer, Segment, prefill_segments, scan
from fusewright.llm.engine.request import Request
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import Attention, GatedDelta, PerLayerEmbedding, ShortConv
from fusewright.ops.attention.reference import Options
from fusewright.runtime.layout import cdiv, clamp
from fusewright.webgpu import Tensor
from fusewright.webgpu.ops.flash_attention import AttentionParams, HeadsView

SPLIT_SIZE = 512  # positions that one workgroup attends to. More splits cost a dispatch to merge them.


class _Steps(ABC):
    def __init__(
        self, model: WebGPUModel, tokens: Tensor, requests: Sequence[Request], max_positions: int
    ) -> None:
        self.model, self.engine, self.tokens, self.requests = model, model.engine, tokens, requests
        self.projections = WebGPUProjections(model)
        self.cos_sin = {
            (rope, is_long): model.cos_sin(rope, is_long, max_positions)
            for rope in model.spec.ropes
            for is_long in {request.is_long for request in requests}
        }

    def embed(self) -> Tensor:
        return self._look_up(self.model.weights.embedding, self.model.spec.embedding_scale)

    def embed_per_layer(self, x: Tensor, embedding: PerLayerEmbedding) -> Tensor:
        """`[tokens, layers, size]`."""
        (tokens, width), size = x.shape, self.model.spec.per_layer_size
        projected = self.projections.linear(x, embedding.projection, width**-0.5).reshape(tokens, -1, size)
        own = self._look_up(embedding.table, size**0.5).reshape(projected.shape)
        return self.projections.add_branch(own, projected, embedding.norm, scale=0.5**0.5)

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        """All four are one tensor: see `WebGPUProjections.norm_inputs`."""
        return self._scan(qkv, layer, layer.spec.v_size)

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        return self._scan(bcx, layer, layer.spec.conv_channels)

    @abstractmethod
    def _segments(self, layer_index: int) -> Iterable[Segment]: ...

    def _scan(self, inputs: Tensor, layer: RecurrentLayer, width: int) -> Tensor:
        out, params = self.engine.empty((self.tokens.size, width)), self.model.params[layer]
        assert params is not None
        for segment in self._segments(layer.cache_index):
            scan(self.engine, layer, params, inputs, out, segment)
        return out

    def _look_up(self, table: Tensor, scale: float) -> Tensor:
        rows = self.engine.empty((self.tokens.size, table.shape[1]))
        self.engine.look_up(self.tokens, table, rows, scale=scale)
        return rows

    def _rope_arguments(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, request: Request
    ) -> tuple[dict[str, Any], dict[str, float], dict[str, Any]]:
        """The tensors, scalars and constants of `shaders/common/rotary.wgsl`."""
        spec = attention.spec
        cos_sin = self.cos_sin[spec.rope, request.is_long]
        reads = {"q": q, "k": k, "v": v, "norm_weight": self.model.params[attention], "cos_sin": cos_sin}
        scalars = {
            "num_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "eps": float(attention.head_norm.eps),
            "weight_offset": float(attention.head_norm.offset),
            "growth": float(spec.query_growth),
            "growth_interval": spec.query_growth_interval,
        }
        constants = {
            "HEAD_DIM": spec.head_dim,
            "ROTARY_DIM": spec.rope.rotary_dim,
            "OUTPUT_GATE": spec.output_gate,
            "V_NORM": spec.v_norm,
            "QUERY_GROWTH": spec.query_growth != 0,
        }
        return reads, scalars, constants


class PrefillSteps(_Steps):
    def __init__(self, model: WebGPUModel, items: Sequence[WorkItem]) -> None:
        tokens = model.engine.tensor([token for item in items for token in item.tokens], "int32")
        super().__init__(model, tokens, [item.request for item in items], max(item.end for item in items))
        self.items = items

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, engine, offset = attention.spec, self.engine, 0
        queries, out = (engine.empty((self.tokens.size, spec.q_size)) for _ in range(2))
        gates = engine.empty(out.shape) if spec.output_gate else None
        pattern = AttentionParams(Options(True, spec.window, spec.scale, None, 0.0, ""))
        for item in self.items:
            reads, scalars, constants = self._rope_arguments(q, k, v, attention, item.request)
            cache = cache_of(item.request).layers[attention.cache_index]
            padded_dim = cache.shape[3]
            workgroups = cdiv(item.count * (spec.num_heads + spec.num_kv_heads) * padded_dim // 4, 256)
            scalars |= {"first_token": offset, "start_position": item.start, "num_tokens": item.count}
            writes = {"q_out": queries, "gates": gates, "cache": cache}
            engine.run("append_kv_cache", workgroups, reads, writes, scalars, **constants)
            q_view = (
                (1, spec.num_heads, item.count, spec.head_dim),
                (0, spec.head_dim, spec.q_size),
                offset * spec.q_size,
            )
            kv_view = (
                (1, spec.num_kv_heads, item.end, spec.head_dim),
                (0, padded_dim, 2 * spec.num_kv_heads * padded_dim),
            )
            keys, values = (
                HeadsView(cache, *kv_view),
                HeadsView(cache, *kv_view, spec.num_kv_heads * padded_dim),
            )
            engine.attend(HeadsView(queries, *q_view), keys, values, HeadsView(out, *q_view), pattern=pattern)
            offset += item.count
        return out if gates is None else engine.mul(out, gates, out=out)

    def _segments(self, layer_index: int) -> Iterable[Segment]:
        return prefill_segments(self.engine, self.items, layer_index)


class DecodeSteps(_Steps):
    """Tokens and positions are read on the device, so these steps can be recorded once."""

    def __init__(
        self, model: WebGPUModel, tokens: Tensor, positions: Tensor, requests: Sequence[Request]
    ) -> None:
        super().__init__(model, tokens, requests, max(cache_of(request).capacity for request in requests))
        self.positions = positions

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, engine = attention.spec, self.engine
        out = engine.empty((self.tokens.size, spec.q_size))
        for row, request in enumerate(self.requests):
            reads, scalars, constants = self._rope_arguments(q, k, v, attention, request)
            cache = cache_of(request).layers[attention.cache_index]
            num_splits = clamp(cdiv(min(cache_of(request).capacity, spec.window), SPLIT_SIZE), 1, 64)
            scalars |= {"row": row, "num_splits": num_splits, "window": spec.window}
            scalars["scale"] = float(spec.scale)
            padded_dim = cache.shape[3]
            partial = out if num_splits == 1 else engine.empty((num_splits, spec.num_heads, padded_dim + 4))
            engine.run(
                "decode_attention",
                num_splits * spec.num_heads,
                reads | {"positions": self.positions},
                {"cache": cache, "out": partial},
                scalars,
                SPLIT=num_splits > 1,
                **constants,
            )
            if num_splits > 1:
                engine.run(
                    "merge_splits",
                    spec.num_heads,
                    {"partials": partial},
                    {"out": out},
                    scalars,
                    THREADS=max(padded_dim // 4, 64),
                    HEAD_DIM=spec.head_dim,
                )
        return out

    def _segments(self, layer_index: int) -> Iterable[Segment]:
        for row, request in enumerate(self.requests):
            yield Segment(row, 1, self.positions, [page.data for page in request.pages.states])
