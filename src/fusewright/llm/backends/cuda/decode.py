"""The decode step, as fused launches over buffers that never move."""

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import decode_attention, projections, row_table, sampler
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.row_table import RowTable
from fusewright.llm.models.forward import forward
from fusewright.llm.models.spec import RopeSpec
from fusewright.llm.models.weights import Attention
from fusewright.ops.quantized_linear import QuantizedWeight, dequant
from fusewright.runtime import cuda_driver
from fusewright.runtime.language import Pointer, Scalar, block_indices, pdl_launch_dependents
from fusewright.runtime.launch import DeferredLaunch, Launch, deferred_launches
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import target_of

EMBED_BLOCK = 256


@triton.jit(do_not_specialize=["row_stride"])
def embed_kernel(
    tokens: Pointer, table: Pointer, embedding: Pointer, inv_freq: Pointer, x: Pointer, cos_sin: Pointer,
    row_stride: Scalar, attention_factor: Scalar, HIDDEN_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Look up each row's token, and compute the cos and sin of its position.

    It is launched without PDL, so the whole step comes after everything queued before it.
    """
    pdl_launch_dependents(USE_PDL)
    block, row = tl.program_id(0), tl.program_id(1)
    n = block_indices(block, BLOCK)
    token, position = (
        tl.load(tokens + row),
        tl.load(table + row.to(tl.int64) * row_stride + row_table.POSITION),
    )
    frequency = tl.load(inv_freq + n, mask=n < HEAD_DIM, other=0.0)
    if embedding is not None:
        values = tl.load(embedding + token * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE)
        tl.store(x + row * HIDDEN_SIZE + n, values, mask=n < HIDDEN_SIZE)
    angle = position.to(tl.float32) * frequency
    tl.store(cos_sin + 2 * row * HEAD_DIM + n, tl.cos(angle) * attention_factor, mask=n < HEAD_DIM)
    tl.store(cos_sin + (2 * row + 1) * HEAD_DIM + n, tl.sin(angle) * attention_factor, mask=n < HEAD_DIM)


class DecodeSteps:
    """One token for each row of `buffers`."""

    def __init__(self, rows: RowTable, buffers: Buffers, has_long_row: bool) -> None:
        self.rows, self.runner, self.buffers, self.has_long_row = rows, rows.runner, buffers, has_long_row
        self.target = target_of(self.runner.device)
        self.projections = projections.for_decode(self.runner.model, buffers, self.target)

    def plan(self, ring: Tensor) -> list[DeferredLaunch]:
        """The step's launches, none of which has run."""
        with deferred_launches() as launches:
            logits = self.projections.norm_logits(forward(self.runner.model, self))
            sampler.sample(logits, self.rows, ring, self.buffers, self.target.supports_pdl)
        return launches

    def embed(self) -> Tensor:
        model, device, rows, num_rows = self.runner.model, self.runner.device, self.rows, self.buffers.rows
        hidden_size, embedding = model.spec.hidden_size, model.embedding
        x = self.buffers.get("hidden", hidden_size)
        if isinstance(embedding, QuantizedWeight):
            dequant.launcher(num_rows, hidden_size, embedding.format, device)(embedding.data, rows.tokens, x)
            embedding = None
        for rope, inv_freq in self.runner.inv_freq.items():
            launch = Launch(
                embed_kernel,
                (cdiv(max(hidden_size, len(inv_freq)), EMBED_BLOCK), num_rows),
                device,
                row_stride=rows.stride,
                attention_factor=rope.attention_factor,
                HIDDEN_SIZE=hidden_size,
                HEAD_DIM=len(inv_freq),
                BLOCK=EMBED_BLOCK,
                USE_PDL=self.target.supports_pdl,
            )
            launch(rows.tokens, rows.table, embedding, inv_freq, x, self._cos_sin(rope))
            embedding = None
        return x

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, runner, num_rows = attention.spec, self.runner, self.buffers.rows
        config = decode_attention.config(spec, num_rows, runner.allocator, self.target)
        num_splits = decode_attention.split_count(num_rows, spec.num_kv_heads, self.target, self.has_long_row)
        is_small, slot = (
            num_rows <= decode_attention.MAX_SMALL_BATCH,
            runner.allocator.slots[attention.cache_index],
        )
        partial_out = out = self.buffers.get("attended", spec.q_size)
        partial_lse = None
        if is_small or num_splits > 1:
            partial_out = self.buffers.get(
                "partial_out", spec.num_heads, num_splits, spec.head_dim, dtype=torch.float32
            )
            partial_lse = self.buffers.get("partial_lse", spec.num_heads, num_splits, dtype=torch.float32)
        prefetch, mlp_weights = self.projections.gate_up_prefetch(
            runner.model.layers[attention.cache_index].mlp
        )
        common = {
            "row_stride": self.rows.stride,
            "window": spec.window,
            "C": config,
            "launch_pdl": config.use_pdl,
        }

        attend = Launch(
            decode_attention.decode_attention_kernel,
            (num_splits, spec.num_kv_heads, num_rows)
            if is_small
            else (spec.num_kv_heads, num_rows, num_splits),
            runner.device,
            page_group=slot.group,
            layer_offset=slot.offset,
            scale=spec.scale * math.log2(math.e),
            eps=attention.norm.eps,
            PREFETCH=prefetch,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **common,
        )
        inputs = (q, k, v, attention.q_norm, attention.k_norm, self._cos_sin(spec.rope))
        attend(*inputs, self.rows.table, partial_out, partial_lse, *mlp_weights)
        if partial_lse is not None:
            block_d = 16 if is_small else config.block_d
            grid = (cdiv(spec.head_dim, block_d), spec.num_heads, num_rows)
            sizes = {"num_splits": num_splits, "BLOCK_D": block_d, "num_warps": 1}
            merge = Launch(decode_attention.merge_splits_kernel, grid, runner.device, **sizes, **common)
            merge(self.rows.table, partial_out, partial_lse, out)
        return out

    def _cos_sin(self, rope: RopeSpec) -> Tensor:
        return self.buffers.get(rope, 2, 2 * len(rope.inv_freq), dtype=torch.float32)


class DecodeGraph:
    """One bucket's step. It is launched kernel by kernel until it has been captured, and always on a CPU."""

    def __init__(self, launches: Sequence[DeferredLaunch], can_capture: bool) -> None:
        self.launches, self._can_capture = launches, can_capture
        self._replay: Callable[[], None] | None = None

    def run(self) -> None:
        if self._replay is not None:
            self._replay()
            return
        self._launch_all()
        if self._can_capture:  # now that the launches are direct, it takes about a millisecond
            # If another thread synchronises the device meanwhile, the next step tries again.
            with contextlib.suppress(RuntimeError):
                self._replay = cuda_driver.capture(self._launch_all)

    def _launch_all(self) -> None:
        for launch, tensors in self.launches:
            launch(*tensors)
