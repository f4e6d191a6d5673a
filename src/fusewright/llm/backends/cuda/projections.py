"""The one place that picks a projection kernel, by phase, weight format and number of rows.

| phase   | rows      | dense weights                 | quantised weights                       |
|---------|-----------|-------------------------------|-----------------------------------------|
| decode  | 1         | GEMV, with the RMS norm fused | GEMV, with the RMS norm fused           |
| decode  | 2 to 16   | `skinny_gemm`, also fused     | skinny GEMM, fused in bfloat16          |
| decode  | 17 to 256 | `batched_gemm`                | `batched_gemm`, which dequantises tiles |
| prefill | graph     | `batched_gemm`                | `batched_gemm`                          |
| prefill | few       | tiled GEMM, in 16 bits        | `quantized_linear`                      |
| prefill | many      | cuBLAS                        | `quantized_linear`: dequantise, cuBLAS  |

In float32 and on AMD, 2 to 16 dense rows take the split-K GEMM of `ops/common/projection.py`, after a norm.
A mixture of experts has kernels of its own, for every phase: see `ops/moe`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import batched_gemm, elementwise, quantized_prefetch, skinny_gemm
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.experts import ExpertsPlanner
from fusewright.llm.backends.cuda.residual import PendingAdd
from fusewright.llm.backends.reference.projections import TorchProjections
from fusewright.llm.models.spec import LayerSpec, MoESpec
from fusewright.llm.models.weights import MLP, Linear, Mixer, Model, MoE, OutputLinear, PerLayerMLP, RMSNorm
from fusewright.ops.common import projection
from fusewright.ops.common.pacing import NO_PACING, Pacing, wait_for_turn
from fusewright.ops.common.prefetch import CHUNK_BYTES, NO_PREFETCH, L2Prefetch
from fusewright.ops.common.projection import (
    NO_FUSION,
    Fusion,
    Tile,
    find_weight,
    linear_tile,
    pdl_prologue,
    pick,
    tile_position,
)
from fusewright.ops.gate_up_swiglu import kernels as gate_up
from fusewright.ops.qkv_projection import kernels as qkv
from fusewright.ops.quantized_linear import kernels as quantized
from fusewright.ops.quantized_linear.format import Format
from fusewright.ops.rms_norm import kernels as rms_norm
from fusewright.runtime.language import Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.target import Target, target_of

# Tokens × weights of gate and up. Past this, cuBLAS saves an H100 more than it costs the host.
MAX_SHORT_PREFILL_WORK = 2**33
# The same for every prompt length, so that none compiles again. Few outputs get narrower tiles.
WIDE_TILE, NARROW_TILE = (
    Tile(64, 64, 64, num_warps=4, num_stages=4),
    Tile(64, 32, 128, num_warps=4, num_stages=4),
)

# Bytes to skip and bytes to prefetch, by a search on an H100: of gate and up during attention, then of down.
GATE_UP_PREFETCH, DOWN_PREFETCH = (2240 * CHUNK_BYTES, 1792 * CHUNK_BYTES), (0, 896 * CHUNK_BYTES)
MIN_PREFETCH_BYTES = 2**24  # of a weight; the CTAs that PDL starts early load most of a smaller one

# Of a small model's GEMVs, whose programs load about 8 KB each. By a search on an H100.
INPUT_PACING, OUTPUT_PACING, GATE_UP_PACING = Pacing(1024, 4), Pacing(512, 3), Pacing(1100, 7)
MAX_PACED_BYTES = 2**25  # of a layer's weights


@triton.jit(do_not_specialize=["M"])
def linear_kernel(
    x: Pointer, norm_weight: Pointer, weights: tl.tuple, biases: tl.tuple, residual: Pointer, outs: tl.tuple,
    M: Scalar, out_features: tl.tuple, FUSION: Constants, K: tl.constexpr, TILE: Constants,
    PACING: Constants,
) -> None:  # fmt: skip
    """out = rms_norm(x) @ w.T + bias + residual, for contiguous tensors. All have a bias, or none has."""
    pdl_prologue(TILE)
    wait_for_turn(PACING)
    pid_m, pid_n, strides = 0, tl.program_id(0), (K, 1)
    if TILE.block_m > 16:
        pid_m, pid_n = tile_position(M, tl.num_programs(0) // tl.cdiv(M, TILE.block_m), TILE)
    index, pid_n = find_weight(pid_n, out_features, TILE.block_n)
    bias = None if biases[0] is None else pick(biases, index)
    linear_tile(
        x, norm_weight, pick(weights, index), bias, residual, pick(outs, index), pid_m, pid_n, M,
        pick(out_features, index), strides, strides, FUSION, K, TILE,
    )  # fmt: skip


def _linear_launcher(
    x: Tensor, weights: Sequence[Tensor], tile: Tile, fusion: Fusion = NO_FUSION, pacing: Pacing = NO_PACING
) -> Launch:
    """A tile of up to 16 rows must hold them all."""
    (M, K), out_features = x.shape, tuple(map(len, weights))
    grid = (tile.num_programs(M, *out_features),)
    sizes = {"M": M, "out_features": out_features, "K": K}
    return Launch(linear_kernel, grid, x.device, FUSION=fusion, PACING=pacing, **sizes, **tile.options())


def for_decode(model: Model, buffers: Buffers, target: Target, positions: Tensor) -> "DecodeProjections":
    """A row whose position is negative is vacant."""
    kind = DecodeProjections if buffers.rows <= 16 else BatchedProjections
    return kind(model, buffers, target, positions)


def for_prefill(model: Model, num_tokens: int, max_short: int) -> TorchProjections:
    return (
        ShortPrefillProjections(model, num_tokens) if num_tokens <= max_short else PrefillProjections(model)
    )


def max_short_prefill(model: Model) -> int:
    """In tokens."""
    if model.norm.weight.itemsize != 2 or any(_any_quantized(layer.linears) for layer in model.layers):
        return 0
    intermediate_size = max(map(_active_size, model.spec.layers))
    return MAX_SHORT_PREFILL_WORK // (2 * model.spec.hidden_size * intermediate_size)


class PrefillProjections(TorchProjections):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._experts = ExpertsPlanner(with_shared=False)

    def routed_experts(self, x: Tensor, router_x: Tensor, moe: MoE) -> Tensor:
        experts = self._experts.plan(x, moe)
        experts.route(router_x, None)
        experts.mix(x, None, None, out := torch.empty_like(x))
        return out


class ShortPrefillProjections(PrefillProjections):
    """For a prefill that is bound by the host, where one cuBLAS call costs as much as three of our launches.

    A layer's seven GEMMs take four launches, and layers of one shape share their `Launch` objects.
    """

    def __init__(self, model: Model, num_tokens: int) -> None:
        super().__init__(model)
        like = model.norm.weight
        self._buffers = Buffers(num_tokens, like.dtype, like.device, zeroed=False)
        self._launches: dict[tuple[object, ...], Launch] = {}
        tiles = (WIDE_TILE, NARROW_TILE)
        if not target_of(like.device).has_large_smem:
            tiles = (WIDE_TILE._replace(num_stages=2), NARROW_TILE._replace(num_stages=2))
        self._wide, self._narrow = tiles

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        x, outs = self._norm(x, mixer.norm), self._buffers.inputs(mixer)
        weights, biases = zip(*((linear.weight, linear.bias) for linear in mixer.inputs), strict=True)
        launch = self._cached(("inputs", id(outs)), lambda: qkv.launcher(x, weights, tile=self._wide))
        launch(x, None, weights, biases, outs)
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        x, gate, up = self._norm(x, mlp.norm), mlp.gate, mlp.up
        out, fusion = self._buffers.get("activated", gate.weight.shape[0]), _fusion(None, mlp.activation)
        launch = self._cached(
            ("gate_up", id(out), gate.bias is None, fusion),
            lambda: gate_up.launcher(x, gate.weight, up.weight, fusion=fusion, tile=self._wide),
        )
        launch(x, None, gate.weight, up.weight, gate.bias, up.bias, out, None)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        weight, bias, is_plain = linear.weight, linear.bias, linear.is_plain
        key = ("linear", weight.shape, bias is None, is_plain)
        launch = self._cached(key, lambda: _linear_launcher(x, [weight], self._narrow))
        if is_plain:
            launch(x, None, (weight,), (bias,), residual, (residual,))
            return residual
        pending = PendingAdd(self._buffers.get("sums", 1, len(weight), dtype=torch.float32), linear)
        launch(x, None, (weight,), (None,), None, (pending.sums,))
        add = self._cached(("add", pending.kind), lambda: pending.launcher(None, use_pdl=False))
        add(*pending.arguments(residual, None, None))
        return residual

    def _norm(self, x: Tensor, norm: RMSNorm) -> Tensor:
        out = self._buffers.get("normed", self.model.spec.hidden_size)
        launch = self._cached(("norm", norm.eps), lambda: rms_norm.launcher(x, norm.eps, offset=norm.offset))
        launch(x, norm.weight, out, None, None, None)
        return out

    def _cached(self, key: tuple[object, ...], plan: Callable[[], Launch]) -> Launch:
        return self._launches.get(key) or self._launches.setdefault(key, plan())


class DecodeProjections:
    """For up to 16 rows: one launch each, chained by PDL. Each call plans anew, for one graph.

    A branch that its GEMM cannot finish stays pending, and the next norm's launch adds it to the residual.
    """

    def __init__(self, model: Model, buffers: Buffers, target: Target, positions: Tensor) -> None:
        self.model, self.target, self.use_pdl = model, target, target.supports_pdl
        self._buffers, self._rows = buffers, buffers.rows
        self._is_skinny = skinny_gemm.supports(buffers.rows, buffers.dtype, target)
        self._is_paced = self._rows == 1 and self.use_pdl and target.name == "sm_90" and _is_small(model)
        self._pending: PendingAdd | None = None
        self._experts = ExpertsPlanner(with_shared=True, positions=positions)

    def linears(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
        residual: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Several projections of `norm(x)`, or one with a residual."""
        x, norm = self._input(x, norm, linears)
        weights, biases = zip(*((linear.weight, linear.bias) for linear in linears), strict=True)
        if _any_quantized(linears):
            self._quantized(x, norm, linears, outs, residual, _fusion(norm))
        elif self._is_skinny:
            skinny_gemm.project(x, norm, linears, outs, residual, _fusion(norm), self.target)
        else:
            N, K, has_residual = sum(map(len, weights)), x.shape[1], residual is not None
            tile = projection.config(
                self._rows, N, K, x.dtype, self.target, has_residual=has_residual, use_pdl=self.use_pdl
            )
            is_paced = self._is_paced and linears[0] is not self.model.lm_head
            pacing = (OUTPUT_PACING if norm is None else INPUT_PACING) if is_paced else NO_PACING
            launch = _linear_launcher(x, weights, tile, _fusion(norm), pacing)
            launch(x, norm and norm.weight, weights, biases, residual, tuple(outs))

    def norm_inputs(self, x: Tensor, mixer: Mixer) -> tuple[Tensor, ...]:
        self.linears(x, mixer.norm, mixer.inputs, outs := self._buffers.inputs(mixer))
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        gate, up = mlp.gate, mlp.up
        x, norm = self._input(x, mlp.norm, (gate, up))
        out, fusion = self._buffers.get("activated", gate.weight.shape[0]), _fusion(norm, mlp.activation)
        if _any_quantized((gate, up)):
            self._quantized(x, norm, (gate, up), (out,), None, fusion)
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
            self.linears(x, None, [Linear(linear.weight)], [sums[:, 0]])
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
        if _any_quantized((mlp.gate, mlp.up)) and self.use_pdl and self._rows <= 16:
            return quantized_prefetch.in_attention(mlp)
        return self._prefetch(GATE_UP_PREFETCH, mlp.gate, mlp.up)

    def _quantized(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
        residual: Tensor | None, fusion: Fusion,
    ) -> None:  # fmt: skip
        sizes, formats = [out.shape[1] for out in outs], list(map(_format, linears))
        prefetch, next_weight = (
            quantized_prefetch.in_projection(self.model, linears[0]) if self.use_pdl else (NO_PREFETCH, None)
        )
        launch = quantized.launcher(x, sizes, formats, fusion=fusion, use_pdl=self.use_pdl, prefetch=prefetch)
        weights, biases = zip(*((linear.weight.data, linear.bias) for linear in linears), strict=True)
        launch(x, norm and norm.weight, residual, weights, biases, tuple(outs), next_weight)

    def _input(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear]
    ) -> tuple[Tensor, RMSNorm | None]:
        """What to project, and the norm if that is left to the projection."""
        if _any_quantized(linears):
            fuses_norm = quantized.fuses_norm(x, list(map(_format, linears)))
        else:
            fuses_norm = self._is_skinny or projection.uses_gemv(self._rows, x.shape[1], x.dtype)
        return (x, norm) if fuses_norm and self._pending is None else (self._add_norm(x, norm), None)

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
        pays = (self._rows == 1 or self._is_skinny) and self.use_pdl and not _any_quantized(linears)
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
        x, launches = self._add_norm(x, norm), defaultdict[object, list[int]](list)
        for index, linear in enumerate(linears):
            # Shared weights may be views of one flat buffer, at any offset.
            is_aligned = not any(
                t.data.data_ptr() % 16 for t in (linear.weight, linear.bias) if t is not None
            )
            launches[_format(linear) if is_aligned else index].append(index)
        for indices in launches.values():
            batched_gemm.linears(x, [linears[i] for i in indices], [outs[i] for i in indices], self.target)

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        out = self._buffers.get("activated", mlp.gate.weight.shape[0])
        batched_gemm.gate_up(self._add_norm(x, mlp.norm), mlp, out, self.target)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: OutputLinear) -> Tensor:
        tile = batched_gemm.config(x, [linear], self.target, can_split=True)
        sums = self._buffers.get("sums", tile.split_k, residual.shape[1], dtype=torch.float32)
        batched_gemm.partial_sums(x, linear, sums, tile)
        self._pending = PendingAdd(sums, linear)
        return residual


def _fusion(norm: RMSNorm | None, activation: str = NO_FUSION.activation) -> Fusion:
    return Fusion(activation=activation) if norm is None else Fusion(norm.eps, norm.offset, activation)


def _is_small(model: Model) -> bool:
    return all(
        not _any_quantized(layer.linears)
        and sum(own.weight.nbytes for own in layer.linears) <= MAX_PACED_BYTES
        for layer in model.layers
    )


def _active_size(layer: LayerSpec) -> int:
    """The intermediate size of all the MLPs that a token takes."""
    if not isinstance(mlp := layer.mlp, MoESpec):
        return mlp.intermediate_size
    return mlp.top_k * mlp.intermediate_size + (mlp.shared.intermediate_size if mlp.shared else 0)


def _format(linear: Linear) -> Format | None:
    return getattr(linear.weight, "format", None)


def _any_quantized(linears: Sequence[Linear]) -> bool:
    return not all(isinstance(linear.weight, Tensor) for linear in linears)
