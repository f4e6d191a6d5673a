"""The forward pass as shader dispatches, for prefill and for decode."""

from collections.abc import Sequence
from typing import Any

from fusewright.llm.backends.webgpu.kv_cache import KVCache, cache_of
from fusewright.llm.backends.webgpu.model import WebGPUModel
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import MLP, Attention, Linear, Mixer, RMSNorm
from fusewright.ops.attention.reference import Options
from fusewright.runtime.layout import cdiv, clamp
from fusewright.webgpu import Tensor
from fusewright.webgpu.ops.flash_attention import AttentionParams, HeadsView
from fusewright.webgpu.ops.gemm import Projection

SPLIT_SIZE = 512  # positions that one workgroup attends to. More splits cost a dispatch to merge them.


class WebGPUProjections:
    """For a few rows, each is one dispatch."""

    def __init__(self, model: WebGPUModel) -> None:
        self.model = model

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        return tuple(self._project(x, mixer.norm, *mixer.inputs))

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        return self._project(x, mlp.norm, mlp.gate, mlp.up, activation="swiglu")[0]

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        return self._project(x, None, linear, residual=residual)[0]

    def norm_logits(self, x: Tensor) -> Tensor:
        return self._project(x, self.model.weights.norm, self.model.weights.lm_head)[0]

    def _project(self, x: Tensor, norm: RMSNorm | None, *linears: Linear, **options: Any) -> list[Tensor]:
        projections = [Projection(linear.weight, linear.bias) for linear in linears]
        fused_norm = None if norm is None else (norm.weight, norm.eps)
        return self.model.engine.project(x, projections, norm=fused_norm, op="generate", **options)


class _Steps:
    def __init__(self, model: WebGPUModel, tokens: Tensor, max_positions: int) -> None:
        self.model, self.engine, self.tokens = model, model.engine, tokens
        self.projections = WebGPUProjections(model)
        self.cos_sin = {rope: model.cos_sin(rope, max_positions) for rope in model.spec.ropes}

    def embed(self) -> Tensor:
        x = self.engine.empty((self.tokens.size, self.model.spec.hidden_size))
        self.engine.look_up(self.tokens, self.model.weights.embedding, x)
        return x

    def _rope_arguments(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The tensors and scalars of `shaders/common/rotary.wgsl`."""
        spec, qk_norm = attention.spec, self.model.qk_norms[attention.cache_index]
        reads = {"q": q, "k": k, "v": v, "norm_weight": qk_norm, "cos_sin": self.cos_sin[spec.rope]}
        return reads, {
            "num_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "eps": attention.norm.eps,
        }


class PrefillSteps(_Steps):
    def __init__(self, model: WebGPUModel, items: Sequence[WorkItem]) -> None:
        tokens = model.engine.tensor([token for item in items for token in item.tokens], "int32")
        super().__init__(model, tokens, max(item.end for item in items))
        self.items = items

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, engine, offset = attention.spec, self.engine, 0
        queries, out = engine.empty(q.shape), engine.empty(q.shape)
        reads, scalars = self._rope_arguments(q, k, v, attention)
        pattern = AttentionParams(Options(True, spec.window, spec.scale, None, 0.0, ""))
        for item in self.items:
            cache = cache_of(item.request).layers[attention.cache_index]
            padded_dim = cache.shape[3]
            workgroups = cdiv(item.count * (spec.num_heads + spec.num_kv_heads) * padded_dim // 4, 256)
            span = {"first_token": offset, "start_position": item.start, "num_tokens": item.count}
            writes = {"q_out": queries, "cache": cache}
            engine.run("append_kv_cache", workgroups, reads, writes, scalars | span, HEAD_DIM=spec.head_dim)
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
        return out


class DecodeSteps(_Steps):
    """Tokens and positions are read on the device, so these steps can be recorded once."""

    def __init__(
        self, model: WebGPUModel, tokens: Tensor, positions: Tensor, kv_caches: Sequence[KVCache]
    ) -> None:
        super().__init__(model, tokens, max(cache.capacity for cache in kv_caches))
        self.positions, self.kv_caches = positions, kv_caches

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, engine, out = attention.spec, self.engine, self.engine.empty(q.shape)
        reads, common = self._rope_arguments(q, k, v, attention)
        reads["positions"] = self.positions
        for row, kv_cache in enumerate(self.kv_caches):
            cache = kv_cache.layers[attention.cache_index]
            num_splits = clamp(cdiv(min(kv_cache.capacity, spec.window), SPLIT_SIZE), 1, 64)
            scalars = common | {
                "row": row,
                "num_splits": num_splits,
                "window": spec.window,
                "scale": spec.scale,
            }
            partial = (
                out if num_splits == 1 else engine.empty((num_splits, spec.num_heads, cache.shape[3] + 4))
            )
            writes, constants = {"cache": cache, "out": partial}, {"HEAD_DIM": spec.head_dim}
            engine.run(
                "decode_attention",
                num_splits * spec.num_heads,
                reads,
                writes,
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
                    THREADS=64,
                    **constants,
                )
        return out
