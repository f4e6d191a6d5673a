"""The decode step, as fused launches over buffers that never move."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import (
    decode_attention,
    decode_recurrent,
    embedding,
    mtp,
    projections,
    row_table,
    sampler,
)
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.heads import Heads
from fusewright.llm.backends.cuda.row_table import Rows
from fusewright.llm.models.forward import forward
from fusewright.llm.models.spec import AttentionSpec, RopeSpec
from fusewright.llm.models.weights import Attention, GatedDelta, Model, PerLayerEmbedding, ShortConv, Weight
from fusewright.ops.quantized_linear import QuantizedWeight, dequant
from fusewright.ops.quantized_linear.format import DENSE, Layout
from fusewright.runtime.launch import DeferredLaunch, Launch, deferred_launches
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.target import target_of


class AttentionKernel(NamedTuple):
    kernel: Any
    num_tiles: int  # of queries: programs for each KV head and split
    positions: Tensor  # the table, from the field that decides a row's splits
    options: dict[str, int]


class DecodeSteps:
    """One token for each row of `buffers`."""

    def __init__(self, rows: Rows, buffers: Buffers, has_long_row: bool, model: Model | None = None) -> None:
        """`model` takes the place of the runner's."""
        self.model = model or rows.runner.model
        self.rows, self.runner, self.buffers, self.has_long_row = rows, rows.runner, buffers, has_long_row
        self.target = target_of(self.runner.device)
        self.use_pdl = self.target.supports_pdl
        self.projections = projections.for_decode(
            self.model, buffers, self.target, rows.table[:, row_table.POSITION.value]
        )

    def plan(self, ring: Tensor) -> tuple[list[DeferredLaunch], list[DeferredLaunch]]:
        """The launches up to the logits, and the rest. None of them has run."""
        with deferred_launches() as forward_pass:
            logits = self.projections.norm_logits(hidden := forward(self.model, self))
        with deferred_launches() as sampling:
            self.sample(logits, ring)
            if self.model.mtp is not None:
                head = mtp.HeadSteps(self.rows, self.buffers, self.projections)
                head.record(self._look_up(self.model.embedding), hidden, self._cos_sin)
        return forward_pass, sampling

    def sample(self, logits: Tensor, ring: Tensor) -> None:
        sampler.sample(logits, self.rows, ring, self.buffers, self.use_pdl)

    def embed(self) -> Tensor:
        spec, rows = self.model.spec, self.rows
        x = self.buffers.get("hidden", spec.hidden_size)
        table = self.model.embedding
        layout = Layout.of(table.format, table.width) if isinstance(table, QuantizedWeight) else DENSE
        weight: Tensor | None = table.data
        for rope, inv_freq in self.runner.inv_freq.items():
            launch = Launch(
                embedding.embed_kernel,
                (cdiv(max(spec.hidden_size, rope.rotary_dim), embedding.BLOCK.value), len(x)),
                x.device,
                row_stride=rows.stride,
                scale=spec.embedding_scale,
                attention_factor=rope.attention_factor,
                HIDDEN_SIZE=spec.hidden_size,
                ROTARY_DIM=rope.rotary_dim,
                LONG_ROPE=rope.long_inv_freq is not None,
                LAYOUT=layout,
                USE_PDL=self.use_pdl,
            )
            launch(rows.tokens, rows.table, weight, inv_freq, x, self._cos_sin(rope))
            weight = None
        return x

    def embed_per_layer(self, x: Tensor, per_layer: PerLayerEmbedding) -> Tensor:
        spec, norm = self.model.spec, per_layer.norm
        num_layers, size = len(spec.layers), spec.per_layer_size
        projected = self.buffers.get("per_layer_projected", num_layers * size)
        out, (tokens, weight) = (
            self.buffers.get("per_layer", num_layers, size),
            self._look_up(per_layer.table),
        )
        self.projections.linears(x, None, [per_layer.projection], [projected])
        launch = Launch(
            embedding.embed_per_layer_kernel,
            (num_layers, len(x)),
            x.device,
            projection_scale=spec.hidden_size**-0.5,
            embedding_scale=size**0.5,
            eps=norm.eps,
            OFFSET=norm.offset,
            SIZE=size,
            BLOCK_N=next_power_of_2(size),
            USE_PDL=self.use_pdl,
            launch_pdl=self.use_pdl,
        )
        launch(tokens, weight, projected, norm.weight, out)
        return out

    def gated_delta(self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta) -> Tensor:
        out = self.buffers.get("mixed", layer.spec.v_size)
        decode_recurrent.gated_delta(self.rows, (qkv, z, b, a), layer, out, self.use_pdl)
        return out

    def short_conv(self, bcx: Tensor, layer: ShortConv) -> Tensor:
        out = self.buffers.get("mixed", layer.spec.conv_channels)
        decode_recurrent.short_conv(self.rows, bcx, layer, out, self.use_pdl)
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, runner, num_rows = attention.spec, self.runner, self.buffers.rows
        kernel, num_tiles, positions, options = self._choose_attention(spec)
        config = decode_attention.config(spec, num_tiles, runner.allocator, self.target, self.has_long_row)
        num_splits = decode_attention.split_count(
            num_tiles, spec.num_kv_heads, self.target, self.has_long_row
        )
        is_small, slot = (
            num_tiles <= decode_attention.MAX_SMALL_BATCH,
            runner.allocator.slots[attention.cache_index],
        )
        partial_out = out = self.buffers.get("attended", spec.q_size)
        partial_lse = None
        if is_small or num_splits > 1:
            partial_out = self.buffers.get(
                "partial_out", spec.num_heads, num_splits, spec.head_dim, dtype=torch.float32
            )
            partial_lse = self.buffers.get("partial_lse", spec.num_heads, num_splits, dtype=torch.float32)
        mlp = next(layer.mlp for layer in self.model.layers if layer.mixer is attention)
        prefetch, mlp_weights = self.projections.gate_up_prefetch(mlp)
        common = {
            "row_stride": self.rows.stride,
            "window": spec.window,
            "C": config,
            "HEADS": Heads.of(attention),
            "launch_pdl": config.use_pdl,
        }

        attend = Launch(
            kernel,
            (num_splits, spec.num_kv_heads, num_tiles)
            if is_small
            else (spec.num_kv_heads, num_tiles, num_splits),
            runner.device,
            page_group=slot.group,
            layer_offset=slot.offset,
            scale=spec.scale * math.log2(math.e),
            PREFETCH=prefetch,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **common,
            **options,
        )
        inputs = (q, k, v, attention.q_norm, attention.k_norm, attention.sinks, self._cos_sin(spec.rope))
        attend(*inputs, self.rows.table, partial_out, partial_lse, *mlp_weights)
        if partial_lse is not None:
            block_d = 16 if is_small else config.block_d
            grid = (cdiv(spec.head_dim, block_d), spec.num_heads, num_rows)
            sizes = {"num_splits": num_splits, "BLOCK_D": block_d, "num_warps": 1}
            merge = Launch(decode_attention.merge_splits_kernel, grid, runner.device, **sizes, **common)
            merge(positions, q, partial_out, partial_lse, out)
        return out

    def _choose_attention(self, spec: AttentionSpec) -> AttentionKernel:
        return AttentionKernel(
            decode_attention.decode_attention_kernel, self.buffers.rows, self.rows.table, {}
        )

    def _cos_sin(self, rope: RopeSpec) -> Tensor:
        return self.buffers.get(rope, 2, rope.rotary_dim, dtype=torch.float32)

    def _look_up(self, table: Weight) -> tuple[Tensor | None, Tensor]:
        """The tokens and the table; or, of a quantised one, None and those tokens' rows."""
        if not isinstance(table, QuantizedWeight):
            return self.rows.tokens, table
        rows = self.buffers.get("looked_up", table.width)
        dequant.launcher(len(rows), table.width, table.format, rows.device)(
            table.data, self.rows.tokens, rows
        )
        return None, rows
