"""The projections of a CUDA graph: a decode step, a verifying step or a short prefill."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.llm.backends.cuda import (
    batched_gemm,
    elementwise,
    joint_qk_norm,
    quantized_prefetch,
    skinny_gemm,
)
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.experts import ExpertsPlanner
from fusewright.llm.backends.cuda.gather import gather
from fusewright.llm.backends.cuda.projections import dense, quantized
from fusewright.llm.backends.cuda.projections.dense import fusion_of
from fusewright.llm.backends.cuda.residual import PendingAdd
from fusewright.llm.models.weights import MLP, Linear, Mixer, Model, MoE, OutputLinear, PerLayerMLP, RMSNorm
from fusewright.ops.common import projection
from fusewright.ops.common.pacing import NO_PACING, Pacing
from fusewright.ops.common.prefetch import CHUNK_BYTES, NO_PREFETCH, L2Prefetch
from fusewright.ops.gate_up_swiglu import kernels as gate_up
from fusewright.ops.rms_norm import kernels as rms_norm
from fusewright.runtime.target import Target

# Bytes to skip and bytes to prefetch, by a search on an H100: of gate and up during attention, then of down.
GATE_UP_PREFETCH, DOWN_PREFETCH = (2240 * CHUNK_BYTES, 1792 * CHUNK_BYTES), (0, 896 * CHUNK_BYTES)
MIN_PREFETCH_BYTES = 2**24  # of a weight; the CTAs that PDL starts early load most of a smaller one

# Of a small model's GEMVs, whose programs load about 8 KB each. By a search on an H100.
INPUT_PACING, OUTPUT_PACING, GATE_UP_PACING = Pacing(1024, 4), Pacing(512, 3), Pacing(1100, 7)
# And of those around the attention of a mixture of experts, if their programs load 16 KB.
MOE_INPUT_PACING, MOE_OUTPUT_PACING = Pacing(800, 10), Pacing(660, 10)
MAX_PACED_BYTES = 2**25  # of a layer's weights, or beside experts a launch's


class DecodeProjections:
    """For up to 16 rows: one launch each, chained by PDL. Each call plans anew, for one graph.

    A branch that its GEMM cannot finish stays pending, and the next norm's launch adds it to the residual.
    """

    def __init__(self, model: Model, buffers: Buffers, target: Target, positions: Tensor) -> None:
        self.model, self.target, self.use_pdl = model, target, target.supports_pdl
        self._buffers, self._rows = buffers, buffers.rows
        self._is_skinny = skinny_gemm.supports(buffers.rows, buffers.dtype, target)
        can_pace = self._rows == 1 and self.use_pdl and target.name == "sm_90"
        self._is_paced = can_pace and _is_small(model)
        self._is_paced_moe = can_pace and all(isinstance(layer.mlp, MoE) for layer in model.layers)
        self._pending: PendingAdd | None = None
        self._experts = ExpertsPlanner(with_shared=True, positions=positions)

    def linears(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
        residual: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Several projections of `norm(x)`, or one with a residual."""
        x, norm = self._input(x, norm, linears)
        weights, biases = zip(*((linear.weight, linear.bias) for linear in linears), strict=True)
        if quantized.is_any(linears):
            quantized.project(self.model, self._buffers, x, norm, linears, outs, residual, fusion_of(norm))
        elif self._is_skinny:
            skinny_gemm.project(x, norm, linears, outs, residual, fusion_of(norm), self.target)
        else:
            N, K, has_residual = sum(map(len, weights)), x.shape[1], residual is not None
            tile = projection.config(
                self._rows, N, K, x.dtype, self.target, has_residual=has_residual, use_pdl=self.use_pdl
            )
            is_paced = self._is_paced and linears[0] is not self.model.lm_head
            pacing = (OUTPUT_PACING if norm is None else INPUT_PACING) if is_paced else NO_PACING
            row_bytes = K * x.itemsize
            if self._is_paced_moe and tile.block_n * row_bytes == 2**14 and N * row_bytes <= MAX_PACED_BYTES:
                pacing = MOE_OUTPUT_PACING if norm is None else MOE_INPUT_PACING
                if norm is None:
                    tile = tile._replace(block_k=2 * tile.block_k, num_warps=2 * tile.num_warps)
            launch = dense.launcher(x, weights, tile, fusion_of(norm), pacing)
            launch(x, norm and norm.weight, weights, biases, residual, tuple(outs))

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        self.linears(x, mixer.norm, mixer.inputs, outs := self._buffers.inputs(mixer))
        return outs

    def norm_qk(self, q: Tensor, k: Tensor, q_norm: RMSNorm, k_norm: RMSNorm) -> tuple[Tensor, Tensor]:
        outs = self._buffers.get("q_normed", q.shape[1]), self._buffers.get("k_normed", k.shape[1])
        joint_qk_norm.launcher(q, k, q_norm, self.use_pdl)(q, k, q_norm.weight, k_norm.weight, *outs)
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        gate, up = mlp.gate, mlp.up
        x, norm = self._input(x, mlp.norm, (gate, up))
        out, fusion = self._buffers.get("activated", gate.weight.shape[0]), fusion_of(norm, mlp.activation)
        if quantized.is_any((gate, up)):
            quantized.project(self.model, self._buffers, x, norm, (gate, up), (out,), None, fusion)
        elif self._is_skinny:
            skinny_gemm.project(x, norm, (gate, up), (out,), None, fusion, self.target)
        else:
            prefetch, (down,) = self._prefetch(DOWN_PREFETCH, mlp.down)
            pacing = GATE_UP_PACING if self._is_paced else NO_PACING
            launch = gate_up.launcher(
                x,
                gate.weight,
                up.weight,
                fusion=fusion,
                use_pdl=self.use_pdl,
                prefetch=prefetch,
                pacing=pacing,
            )
            launch(x, norm and norm.weight, gate.weight, up.weight, gate.bias, up.bias, out, down)
        return out

    def gate_per_layer(self, x: Tensor, inputs: Tensor, mlp: PerLayerMLP) -> Tensor:
        self.linears(x, None, [mlp.gate], [out := self._buffers.get("activated", inputs.shape[2])])
        elementwise.gate(out, inputs[:, mlp.layer_index], mlp.activation, self.use_pdl)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        if linear.is_plain:
            self.linears(x, None, [linear], [residual], residual)
        else:
            sums = self._buffers.get("sums", 1, residual.shape[1], dtype=torch.float32)
            self.linears(x, None, [Linear(linear.weight, order=linear.order)], [sums[:, 0]])
            self._pending = PendingAdd(sums, linear)
        return residual

    def add_moe(self, residual: Tensor, moe: MoE) -> Tensor:
        experts, size, get = self._experts.plan(residual, moe), residual.shape[1], self._buffers.get
        if (mlp := moe.shared) is not None and not experts.has_shared:
            shared = get("shared", size) if moe.shared_gate is None else experts.shared_product
            self.linears(self.norm_gate_up(residual, mlp), None, [mlp.down], [shared])

        def normed(norm: RMSNorm) -> tuple[Tensor, RMSNorm | None]:
            unfused, fused = (None, norm) if experts.fuses_norms else (norm, None)
            return self._add_norm(residual, unfused), fused

        experts.route(*(inputs := normed(moe.router_norm)))
        if mlp is None or not moe.spec.separate_norms:
            experts.mix(*inputs, residual, residual)
            return residual

        # The experts' sum and the dense branch are each normalised, and then so is their sum.
        experts.mix(*normed(moe.norm), None, routed := get("routed", 1, size, dtype=torch.float32))
        both = self._add_norm(shared, mlp.down.post_norm, get("both", 1, size))
        self._pending = PendingAdd(routed, OutputLinear(None, post_norm=moe.routed_norm))
        self._add_norm(both, None)
        self._pending = PendingAdd(both, OutputLinear(None, None, moe.post_norm, 1.0, moe.layer_scalar))
        return residual

    def norm_logits(self, x: Tensor) -> Tensor:
        model = self.model
        self.linears(x, model.norm, [model.lm_head], [logits := self._buffers.logits(model.spec)])
        elementwise.scale_and_cap(logits, model.spec, self.use_pdl)
        return logits

    def gate_up_prefetch(self, mlp: MLP | MoE) -> tuple[L2Prefetch, Sequence[Tensor | None]]:
        """What the attention kernel before this MLP should prefetch, and from which weights."""
        if isinstance(mlp, MoE):  # whose experts are not yet known
            return NO_PREFETCH, (None, None)
        if quantized.is_any((mlp.gate, mlp.up)) and self.use_pdl and self._rows <= 16:
            return quantized_prefetch.in_attention(mlp)
        return self._prefetch(GATE_UP_PREFETCH, mlp.gate, mlp.up)

    def _input(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear]
    ) -> tuple[Tensor, RMSNorm | None]:
        """What to project, and the norm if that is left to the projection."""
        if quantized.is_any(linears):
            fuses_norm = quantized.fuses_norm(x, linears)
        else:
            fuses_norm = self._is_skinny or projection.uses_gemv(self._rows, x.shape[1], x.dtype)
        if fuses_norm and self._pending is None and linears[0].order is None:
            return x, norm
        return self._prepare(x, norm, linears[0]), None

    def _prepare(self, x: Tensor, norm: RMSNorm | None, linear: Linear) -> Tensor:
        """`norm(x)`, in the order of the matrix's columns."""
        if linear.order is None:
            return self._add_norm(x, norm)
        out = self._buffers.get("gathered", x.shape[1])
        gather(self._add_norm(x, None), norm, linear.order, out, self.use_pdl)
        return out

    def _add_norm(self, x: Tensor, norm: RMSNorm | None, out: Tensor | None = None) -> Tensor:
        pending, self._pending = self._pending, None
        if out is None:
            out = x if norm is None else self._buffers.get("normed", x.shape[1])
        if pending is not None:
            pending.launcher(norm, self.use_pdl)(*pending.arguments(x, norm, out))
        elif norm is not None:
            launch = rms_norm.launcher(x, norm.eps, offset=norm.offset, use_pdl=self.use_pdl)
            launch(x, norm.weight, out, None, None, None)
        return out

    def _prefetch(
        self, sizes: tuple[int, int], *linears: Linear
    ) -> tuple[L2Prefetch, Sequence[Tensor | None]]:
        """Of dense weights. Large batches gain too little by it."""
        weights = [linear.weight for linear in linears]
        pays = (self._rows == 1 or self._is_skinny) and self.use_pdl and not quantized.is_any(linears)
        if pays and all(weight.nbytes >= MIN_PREFETCH_BYTES for weight in weights):
            return L2Prefetch.of(weights[0], *sizes), weights
        return NO_PREFETCH, [None] * len(linears)


class BatchedProjections(DecodeProjections):
    """For more rows. Every branch stays pending, as split-K partial sums."""

    def linears(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
        residual: Tensor | None = None,
    ) -> None:  # fmt: skip
        assert residual is None
        x, launches = self._prepare(x, norm, linears[0]), defaultdict[object, list[int]](list)
        for index, linear in enumerate(linears):
            # Shared weights may be views of one flat buffer, at any offset.
            is_aligned = not any(
                t.data.data_ptr() % 16 for t in (linear.weight, linear.bias) if t is not None
            )
            launches[quantized.format_of(linear) if is_aligned else index].append(index)
        for indices in launches.values():
            batched_gemm.linears(x, [linears[i] for i in indices], [outs[i] for i in indices], self.target)

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        out = self._buffers.get("activated", mlp.gate.weight.shape[0])
        batched_gemm.gate_up(self._prepare(x, mlp.norm, mlp.gate), mlp, out, self.target)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        tile = batched_gemm.config(x, [linear], self.target, can_split=True)
        sums = self._buffers.get("sums", tile.split_k, residual.shape[1], dtype=torch.float32)
        batched_gemm.partial_sums(self._prepare(x, None, linear), linear, sums, tile)
        self._pending = PendingAdd(sums, linear)
        return residual


def _is_small(model: Model) -> bool:
    return all(
        not quantized.is_any(layer.linears)
        and sum(own.weight.nbytes for own in layer.linears) <= MAX_PACED_BYTES
        for layer in model.layers
    )
