"""The decode step as fused launches over buffers that never move."""

import torch
from torch import Tensor

from fusewright.llm.fused import attention, kernels
from fusewright.llm.fused.softmax import score_scale
from fusewright.llm.scheduler import MAX_ROWS
from fusewright.llm.weights import Layer, Linear, Model
from fusewright.ops.common import projection, selection
from fusewright.ops.common.prefetch import CHUNK_BYTES, NO_PREFETCH, L2Prefetch
from fusewright.ops.gate_up_swiglu import kernels as gate_up
from fusewright.ops.qkv_projection import kernels as qkv
from fusewright.ops.quantized_linear import QuantizedWeight, dequant
from fusewright.ops.quantized_linear import kernels as quantized
from fusewright.ops.rms_norm import kernels as rms_norm
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import target_of

OUTBOX = 8  # tokens per row that the host may leave unread
EMBED_BLOCK = 256
# Bytes to skip and to read ahead, by a search on an H100: of gate and up during attention, and then of down.
GATE_UP_AHEAD, DOWN_AHEAD = (2240 * CHUNK_BYTES, 1792 * CHUNK_BYTES), (0, 896 * CHUNK_BYTES)
LEAST_READ_AHEAD = 2**24  # bytes of a matrix; the blocks that start early hold most of a smaller one


class DecodeSteps:
    """One token for each of `rows` rows. Nothing is allocated after `__init__`, so it can be captured."""

    def __init__(self, model: Model, rows: int) -> None:
        c, device = model.config, model.device
        self.model, self.rows, self.target = model, rows, target_of(device)
        self.use_pdl = self.target.supports_pdl

        def zeros(*shape: int, dtype: torch.dtype = model.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # What the host sets when it seats a row.
        self.state = zeros(
            4, MAX_ROWS, dtype=torch.int64
        )  # token, position, seed, top_k; alike for any `rows`
        self.tokens, self.positions = self.state[0], self.state[1].fill_(-1)
        self.settings = zeros(rows, 4, dtype=torch.float32)  # temperature, top_p, min_p, repetition penalty
        self.seen = zeros(rows, c.vocabulary, dtype=torch.int8)
        self.caches = zeros(c.layers, rows, 2, dtype=torch.int64)  # address, capacity
        # The GPU writes tokens straight into host memory, so no copy stands between two steps.
        self.outbox = torch.zeros(
            rows, OUTBOX, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )

        self.heads = attention.config(c, rows, model.dtype, self.target)
        self.splits = attention.split_count(rows, c.kv_heads, self.target)
        self.chunks = selection.config(c.vocabulary)
        self.x, self.normed, self.gated = zeros(rows, c.width), zeros(rows, c.width), zeros(rows, c.hidden)
        self.q, self.attended = (zeros(rows, c.heads * c.head_dim) for _ in range(2))
        self.k, self.v = (zeros(rows, c.kv_heads * c.head_dim) for _ in range(2))
        self.waves = zeros(rows, 2, c.head_dim, dtype=torch.float32)  # cos, sin
        self.partials = zeros(rows, c.heads, self.splits, c.head_dim, dtype=torch.float32)
        self.weights = zeros(rows, c.heads, self.splits, dtype=torch.float32)
        self.logits = zeros(rows, c.vocabulary, dtype=torch.float32)
        self.workspace = self.chunks.workspace(rows, device)()

    def embed(self) -> Tensor:
        model, c, table = self.model, self.model.config, self.model.embedding
        if isinstance(table, QuantizedWeight):
            dequant.launcher(self.rows, c.width, table.format, model.device)(table.data, self.tokens, self.x)
            table = None
        launch = Launch(
            kernels.embed_kernel,
            (cdiv(max(c.width, c.head_dim), EMBED_BLOCK), self.rows),
            model.device,
            amplitude=c.rotary.amplitude,
            WIDTH=c.width,
            D=c.head_dim,
            BLOCK=EMBED_BLOCK,
            USE_PDL=self.use_pdl,
        )
        launch(self.tokens, self.positions, table, model.frequencies, self.x, self.waves)
        return self.x

    def norm_qkv(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
        if self._quantized(
            x, layer.attention_norm, None, (layer.q, layer.k, layer.v), (self.q, self.k, self.v)
        ):
            return self.q, self.k, self.v
        x, norm = self._norm(x, layer.attention_norm)
        weights = (layer.q.weight, layer.k.weight, layer.v.weight)
        launch = qkv.launcher(x, weights, eps=self.model.config.eps, use_pdl=self.use_pdl)
        launch(x, norm, *weights, layer.q.bias, layer.k.bias, layer.v.bias, self.q, self.k, self.v)
        return self.q, self.k, self.v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
        c, device, heads = self.model.config, self.model.device, self.heads
        common = {"window": c.windows[layer.index], "H": heads, "launch_pdl": self.use_pdl}
        ahead, later = self._ahead(GATE_UP_AHEAD, layer.gate, layer.up)
        launch = Launch(
            attention.decode_attention_kernel,
            (self.splits, c.kv_heads, self.rows),
            device,
            scale=score_scale(c.head_dim),
            eps=c.eps,
            AHEAD=ahead,
            num_warps=heads.warps,
            num_stages=1,
            **common,
        )
        where = (self.waves, self.positions, self.caches[layer.index])
        launch(q, k, v, layer.q_norm, layer.k_norm, *where, self.partials, self.weights, *later)
        grid = (cdiv(c.head_dim, attention.MERGE_WIDTH.value), c.heads, self.rows)
        merge = Launch(attention.merge_splits_kernel, grid, device, splits=self.splits, num_warps=1, **common)
        merge(self.positions, self.partials, self.weights, self.attended)
        return self.attended

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> Tensor:
        if not self._quantized(x, None, residual, (linear,), (residual,)):
            self._linear(x, None, linear, residual, residual)
        return residual

    def norm_gate_up(self, x: Tensor, layer: Layer) -> Tensor:
        if self._quantized(x, layer.mlp_norm, None, (layer.gate, layer.up), (self.gated,)):
            return self.gated
        x, norm = self._norm(x, layer.mlp_norm)
        weights, (ahead, later) = (layer.gate.weight, layer.up.weight), self._ahead(DOWN_AHEAD, layer.down)
        launch = gate_up.launcher(
            x, *weights, eps=self.model.config.eps, use_pdl=self.use_pdl, prefetch=ahead
        )
        launch(x, norm, *weights, layer.gate.bias, layer.up.bias, self.gated, *later)
        return self.gated

    def norm_logits(self, x: Tensor) -> Tensor:
        head = Linear(self.model.head)
        if not self._quantized(x, self.model.norm, None, (head,), (self.logits,)):
            self._linear(*self._norm(x, self.model.norm), head, None, self.logits)
        return self.logits

    def sample(self, logits: Tensor) -> None:
        vocabulary, device, chunks = self.model.config.vocabulary, self.model.device, self.chunks
        common = {"vocabulary": vocabulary, "USE_PDL": self.use_pdl, "launch_pdl": self.use_pdl}
        grid = (self.rows, chunks.programs_per_row(vocabulary))
        penalise = Launch(kernels.penalise_kernel, grid, device, CHUNKS=chunks, **common)
        penalise(logits, self.seen, self.settings, self.workspace)
        choose = Launch(
            kernels.next_token_kernel,
            (self.rows,),
            device,
            ROWS=MAX_ROWS,
            OUTBOX=OUTBOX,
            **common,
            **chunks.options(),
        )
        choose(logits, self.workspace, self.state, self.settings, self.seen, self.outbox)

    def _ahead(self, amounts: tuple[int, int], *linears: Linear) -> tuple[L2Prefetch, list[Tensor | None]]:
        """What to read ahead of each of these matrices. Quantised ones and batches gain too little by it."""
        weights = [linear.weight for linear in linears if isinstance(linear.weight, Tensor)]
        weights = [weight for weight in weights if weight.nbytes >= LEAST_READ_AHEAD]
        if self.rows > 1 or not self.use_pdl or len(weights) < len(linears):
            return NO_PREFETCH, [None] * len(linears)
        return L2Prefetch.of(weights[0], *amounts), [*weights]

    def _quantized(
        self,
        x: Tensor,
        norm: Tensor | None,
        residual: Tensor | None,
        linears: tuple[Linear, ...],
        outs: tuple[Tensor, ...],
    ) -> bool:
        """The projection in one launch, if any of its matrices is quantised. Tells whether one was."""
        formats = [getattr(linear.weight, "format", None) for linear in linears]
        if not any(formats):
            return False
        if norm is not None and quantized.uses_skinny_gemm(self.rows, x.dtype, formats):
            x, norm = self._norm(x, norm)
        sizes, eps = [out.shape[1] for out in outs], self.model.config.eps
        launch = quantized.launcher(x, sizes, formats, eps=eps, use_pdl=self.use_pdl)
        parts = ([linear.weight.data for linear in linears], [linear.bias for linear in linears], outs)
        launch(x, norm, residual, *[tensor for part in parts for tensor in (*part, None, None)[:3]])
        return True

    def _norm(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The next projection's input, and the norm that is left for it to apply.

        Tensor cores take their operands from shared memory as they are, so a batch is normalised first.
        """
        if projection.uses_gemv(self.rows, x.shape[1], x.dtype):
            return x, weight
        launch = rms_norm.launcher(x, self.model.config.eps, use_pdl=self.use_pdl)
        launch(x, weight, self.normed, None, None, None)
        return self.normed, None

    def _linear(
        self, x: Tensor, norm: Tensor | None, linear: Linear, residual: Tensor | None, out: Tensor
    ) -> None:
        outputs, width = linear.weight.shape
        adds = residual is not None
        tile = projection.config(
            self.rows, outputs, width, x.dtype, self.target, has_residual=adds, use_pdl=self.use_pdl
        )
        launch = kernels.linear_launcher(self.rows, linear.weight, self.model.config.eps, tile)
        launch(x, norm, linear.weight, linear.bias, residual, out)
