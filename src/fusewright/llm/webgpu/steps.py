"""The model's steps as shaders: for the tokens of prompts, and for one new token a row."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.llm.cache import Cache, Span
from fusewright.llm.webgpu.model import WebGPUModel
from fusewright.llm.weights import Layer, Linear
from fusewright.ops.attention.reference import Options
from fusewright.runtime.layout import cdiv, clamp
from fusewright.webgpu import Tensor
from fusewright.webgpu.ops.flash_attention import AttentionParams, HeadsView
from fusewright.webgpu.ops.gemm import Projection

PER_SPLIT = 512  # positions of a cache that one workgroup takes. More splits cost a dispatch to merge them.


class _Steps:
    """All but attention. Each is one dispatch for a few rows."""

    def __init__(self, model: WebGPUModel, tokens: Tensor, positions: int) -> None:
        self.model, self.config, self.engine = model, model.config, model.engine
        self.tokens, self.waves = tokens, model.waves(positions)

    def embed(self) -> Tensor:
        self.engine.look_up(
            self.tokens, self.model.embedding, x := self.engine.empty((self.tokens.size, self.config.width))
        )
        return x

    def norm_qkv(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._project(x, layer.attention_norm, layer.q, layer.k, layer.v)
        return q, k, v

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
        return self._project(x, None, linear, residual=residual)[0]

    def norm_gate_up(self, x: Tensor, layer: Layer) -> Tensor:
        return self._project(x, layer.mlp_norm, layer.gate, layer.up, activation="swiglu")[0]

    def norm_logits(self, x: Tensor) -> Tensor:
        return self._project(x, self.model.norm, Linear(self.model.head))[0]

    def _project(self, x: Tensor, norm: Any, *linears: Any, **options: Any) -> list[Tensor]:
        projections = [Projection(linear.weight, linear.bias) for linear in linears]
        return self.engine.project(
            x, projections, norm=norm and (norm, self.config.eps), op="generate", **options
        )

    def _rotary(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Layer
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The tensors and numbers of `shaders/common/rotary.wgsl`."""
        reads = {
            "q": q,
            "k": k,
            "v": v,
            "norm_weight": self.model.qk_gains[layer.index],
            "cos_sin": self.waves,
        }
        return reads, {
            "num_heads": self.config.heads,
            "num_kv_heads": self.config.kv_heads,
            "eps": self.config.eps,
        }


class PromptSteps(_Steps):
    def __init__(self, model: WebGPUModel, spans: Sequence[Span]) -> None:
        tokens = model.engine.tensor([token for span in spans for token in span.tokens], "int32")
        super().__init__(model, tokens, max(span.end for span in spans))
        self.spans = spans

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        c, engine, offset = self.config, self.engine, 0
        queries, out = engine.empty(q.shape), engine.empty(q.shape)
        reads, numbers = self._rotary(q, k, v, layer)
        pattern = AttentionParams(Options(True, c.windows[layer.index], c.head_dim**-0.5, None, 0.0, ""))
        for span in self.spans:
            cache, length = span.cache.layers[layer.index], len(span.tokens)
            padded, width = cache.shape[3], c.heads * c.head_dim
            groups = cdiv(length * (c.heads + c.kv_heads) * padded // 4, 256)
            where = {"first_token": offset, "start_position": span.start, "num_tokens": length}
            engine.run(
                "append_kv_cache",
                groups,
                reads,
                {"q_out": queries, "cache": cache},
                numbers | where,
                HEAD_DIM=c.head_dim,
            )
            own = ((1, c.heads, length, c.head_dim), (0, c.head_dim, width), offset * width)
            cached = ((1, c.kv_heads, span.end, c.head_dim), (0, padded, 2 * c.kv_heads * padded))
            keys, values = HeadsView(cache, *cached), HeadsView(cache, *cached, c.kv_heads * padded)
            engine.attend(HeadsView(queries, *own), keys, values, HeadsView(out, *own), pattern=pattern)
            offset += length
        return out


class DecodeSteps(_Steps):
    """Tokens and positions are read on the device, so these steps can be recorded once. A row that has no
    cache is vacant, and computes garbage.
    """

    def __init__(
        self, model: WebGPUModel, tokens: Tensor, positions: Tensor, caches: Mapping[int, Cache]
    ) -> None:
        super().__init__(model, tokens, max(cache.capacity for cache in caches.values()))
        self.positions, self.caches = positions, caches

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        c, engine, out = self.config, self.engine, self.engine.empty(q.shape)
        reads, common = self._rotary(q, k, v, layer)
        for row, owner in self.caches.items():
            cache, window = owner.layers[layer.index], c.windows[layer.index]
            splits = clamp(cdiv(min(owner.capacity, window), PER_SPLIT), 1, 64)
            numbers = common | {"row": row, "num_splits": splits, "window": window, "scale": c.head_dim**-0.5}
            parts = out if splits == 1 else engine.empty((splits, c.heads, cache.shape[3] + 4))
            inputs, writes = reads | {"positions": self.positions}, {"cache": cache, "out": parts}
            engine.run(
                "decode_attention",
                splits * c.heads,
                inputs,
                writes,
                numbers,
                HEAD_DIM=c.head_dim,
                SPLIT=splits > 1,
            )
            if splits > 1:
                engine.run(
                    "merge_splits",
                    c.heads,
                    {"partials": parts},
                    {"out": out},
                    numbers,
                    THREADS=64,
                    HEAD_DIM=c.head_dim,
                )
        return out
