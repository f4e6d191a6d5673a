"""The one place that picks a projection kernel, by phase, weight format and number of rows.

| phase   | rows      | dense weights                 | quantised weights                       |
|---------|-----------|-------------------------------|-----------------------------------------|
| decode  | 1         | GEMV, with the RMS norm fused | GEMV, with the RMS norm fused           |
| decode  | 2 to 16   | skinny GEMM                   | skinny GEMM from 3 rows, in 16 bits     |
| decode  | 17 to 256 | `batched_gemm`                | `batched_gemm`, which dequantises tiles |
| prefill | few       | tiled GEMM, in 16 bits        | `quantized_linear`                      |
| prefill | many      | cuBLAS                        | `quantized_linear`: dequantise, cuBLAS  |
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import batched_gemm
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.reference.projections import TorchProjections
from fusewright.llm.models.weights import MLP, Attention, Linear, Model, RMSNorm
from fusewright.ops.common import projection
from fusewright.ops.common.prefetch import CHUNK_BYTES, NO_PREFETCH, L2Prefetch
from fusewright.ops.common.projection import Tile, linear_tile, pdl_prologue, tile_position
from fusewright.ops.gate_up_swiglu import kernels as gate_up
from fusewright.ops.qkv_projection import kernels as qkv
from fusewright.ops.quantized_linear import kernels as quantized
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


@triton.jit(do_not_specialize=["M"])
def linear_kernel(
    x: Pointer, norm_weight: Pointer, w: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    M: Scalar, N: Scalar, eps: Scalar, K: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """out = rms_norm(x) @ w.T + bias + residual, for contiguous tensors."""
    pdl_prologue(TILE)
    pid_m, pid_n, strides = 0, tl.program_id(0), (K, 1)
    if TILE.block_m > 16:
        pid_m, pid_n = tile_position(M, tl.cdiv(N, TILE.block_n), TILE)
    linear_tile(x, norm_weight, w, bias, residual, out, pid_m, pid_n, M, N, strides, strides, eps, K, TILE)


def _linear_launcher(M: int, weight: Tensor, tile: Tile, eps: float = 0.0) -> Launch:
    """A tile of up to 16 rows must hold them all."""
    N, K = weight.shape
    return Launch(
        linear_kernel, (tile.num_programs(M, N),), weight.device, M=M, N=N, eps=eps, K=K, **tile.options()
    )


def for_decode(model: Model, buffers: Buffers, target: Target) -> "DecodeProjections":
    return (DecodeProjections if buffers.rows <= 16 else BatchedProjections)(model, buffers, target)


def for_prefill(model: Model, num_tokens: int, max_short: int) -> TorchProjections:
    return ShortPrefillProjections(model, num_tokens) if num_tokens <= max_short else TorchProjections(model)


def max_short_prefill(model: Model) -> int:
    """In tokens."""
    if model.norm.weight.itemsize != 2 or any(_any_quantized(layer.linears) for layer in model.layers):
        return 0
    intermediate_size = max(layer.mlp.intermediate_size for layer in model.spec.layers)
    return MAX_SHORT_PREFILL_WORK // (2 * model.spec.hidden_size * intermediate_size)


class ShortPrefillProjections(TorchProjections):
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

    def norm_inputs(self, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        x, (q, k, v) = self._norm(x, attention.norm), attention.inputs
        weights, outs = (q.weight, k.weight, v.weight), self._buffers.qkv(attention.spec)
        launch = self._cached(
            ("qkv", *map(id, outs), q.bias is None), lambda: qkv.launcher(x, weights, tile=self._wide)
        )
        launch(x, None, *weights, q.bias, k.bias, v.bias, *outs)
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        x, gate, up = self._norm(x, mlp.norm), mlp.gate, mlp.up
        out = self._buffers.get("activated", gate.weight.shape[0])
        launch = self._cached(
            ("gate_up", id(out), gate.bias is None),
            lambda: gate_up.launcher(x, gate.weight, up.weight, tile=self._wide),
        )
        launch(x, None, gate.weight, up.weight, gate.bias, up.bias, out, None)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        weight, bias = linear.weight, linear.bias
        key = ("linear", weight.shape, bias is None)
        launch = self._cached(key, lambda: _linear_launcher(len(x), weight, self._narrow))
        launch(x, None, weight, bias, residual, residual)
        return residual

    def _norm(self, x: Tensor, norm: RMSNorm) -> Tensor:
        out = self._buffers.get("normed", self.model.spec.hidden_size)
        self._cached(("norm", norm.eps), lambda: rms_norm.launcher(x, norm.eps))(
            x, norm.weight, out, None, None, None
        )
        return out

    def _cached(self, key: tuple[object, ...], plan: Callable[[], Launch]) -> Launch:
        return self._launches.get(key) or self._launches.setdefault(key, plan())


class DecodeProjections:
    """For up to 16 rows: one launch each, chained by PDL. Each call plans anew, for one graph."""

    def __init__(self, model: Model, buffers: Buffers, target: Target) -> None:
        self.model, self.target, self.use_pdl = model, target, target.supports_pdl
        self._buffers, self._rows = buffers, buffers.rows

    def norm_inputs(self, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        linears, outs = attention.inputs, self._buffers.qkv(attention.spec)
        if _any_quantized(linears):
            self._quantized(x, attention.norm, linears, outs)
        else:
            x, norm_weight = self._dense_input(x, attention.norm)
            weights = tuple(linear.weight for linear in linears)
            launch = qkv.launcher(x, weights, eps=attention.norm.eps, use_pdl=self.use_pdl)
            launch(x, norm_weight, *weights, *[linear.bias for linear in linears], *outs)
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        gate, up = mlp.gate, mlp.up
        out = self._buffers.get("activated", gate.weight.shape[0])
        if _any_quantized((gate, up)):
            self._quantized(x, mlp.norm, (gate, up), (out,))
        else:
            x, norm_weight = self._dense_input(x, mlp.norm)
            prefetch, (down,) = self._prefetch(DOWN_PREFETCH, mlp.down)
            launch = gate_up.launcher(
                x, gate.weight, up.weight, eps=mlp.norm.eps, use_pdl=self.use_pdl, prefetch=prefetch
            )
            launch(x, norm_weight, gate.weight, up.weight, gate.bias, up.bias, out, down)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        return self._linear(x, None, linear, residual, residual)

    def norm_logits(self, x: Tensor) -> Tensor:
        return self._linear(x, self.model.norm, self.model.lm_head, self._buffers.logits(self.model.spec))

    def gate_up_prefetch(self, mlp: MLP) -> tuple[L2Prefetch, Sequence[Tensor | None]]:
        """What the attention kernel before this MLP should prefetch, and from which weights."""
        return self._prefetch(GATE_UP_PREFETCH, mlp.gate, mlp.up)

    def _linear(
        self, x: Tensor, norm: RMSNorm | None, linear: Linear, out: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        if _any_quantized((linear,)):
            self._quantized(x, norm, (linear,), (out,), residual)
            return out
        x, norm_weight = (x, None) if norm is None else self._dense_input(x, norm)
        (N, K), has_residual = linear.weight.shape, residual is not None
        tile = projection.config(
            self._rows, N, K, x.dtype, self.target, has_residual=has_residual, use_pdl=self.use_pdl
        )
        launch = _linear_launcher(self._rows, linear.weight, tile, norm.eps if norm else 0.0)
        launch(x, norm_weight, linear.weight, linear.bias, residual, out)
        return out

    def _quantized(
        self, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
        residual: Tensor | None = None,
    ) -> None:  # fmt: skip
        formats = [getattr(linear.weight, "format", None) for linear in linears]
        norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        if norm is not None and quantized.uses_skinny_gemm(self._rows, x.dtype, formats):
            x, norm_weight = self._norm(x, norm), None
        launch = quantized.launcher(x, [out.shape[1] for out in outs], formats, eps=eps, use_pdl=self.use_pdl)
        groups = ([linear.weight.data for linear in linears], [linear.bias for linear in linears], outs)
        launch(x, norm_weight, residual, *[tensor for group in groups for tensor in (*group, None, None)[:3]])

    def _dense_input(self, x: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor | None]:
        """A dense projection's input, and the norm weight if the projection is to apply it.

        Tensor cores take their operands from shared memory as they are, so a batch is normalised first.
        """
        return (
            (x, norm.weight)
            if projection.uses_gemv(self._rows, x.shape[1], x.dtype)
            else (self._norm(x, norm), None)
        )

    def _norm(self, x: Tensor, norm: RMSNorm) -> Tensor:
        out = self._buffers.get("normed", x.shape[1])
        rms_norm.launcher(x, norm.eps, use_pdl=self.use_pdl)(x, norm.weight, out, None, None, None)
        return out

    def _prefetch(
        self, sizes: tuple[int, int], *linears: Linear
    ) -> tuple[L2Prefetch, Sequence[Tensor | None]]:
        """Quantised weights and batches gain too little by it."""
        weights = [linear.weight for linear in linears]
        pays = self._rows == 1 and self.use_pdl and not _any_quantized(linears)
        if pays and all(weight.nbytes >= MIN_PREFETCH_BYTES for weight in weights):
            return L2Prefetch.of(weights[0], *sizes), weights
        return NO_PREFETCH, [None] * len(linears)


class BatchedProjections(DecodeProjections):
    """For more rows. `add_linear` leaves split-K partial sums, which the next norm adds to the residual."""

    _partials: Tensor | None = None
    _bias: Tensor | None = None

    def norm_inputs(self, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        x, linears = self._norm(x, attention.norm), attention.inputs
        outs = self._buffers.qkv(attention.spec)
        formats = {getattr(linear.weight, "format", None) for linear in linears}
        tensors = [t.data for linear in linears for t in (linear.weight, linear.bias) if t is not None]
        # Shared weights may be views of one flat buffer, at any offset.
        if len(formats) == 1 and not any(tensor.data_ptr() % 16 for tensor in tensors):
            batched_gemm.linears(x, linears, outs, self.target)
        else:
            for linear, out in zip(linears, outs, strict=True):
                batched_gemm.linears(x, [linear], [out], self.target)
        return outs

    def norm_gate_up(self, x: Tensor, mlp: MLP) -> Tensor:
        out = self._buffers.get("activated", mlp.gate.weight.shape[0])
        batched_gemm.gate_up(self._norm(x, mlp.norm), mlp.gate, mlp.up, out, self.target)
        return out

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear) -> Tensor:
        tile = batched_gemm.config(x, [linear], self.target, can_split=True)
        self._partials = self._buffers.get("partials", tile.split_k, residual.shape[1], dtype=torch.float32)
        self._bias = linear.bias
        batched_gemm.partial_sums(x, linear, self._partials, tile)
        return residual

    def norm_logits(self, x: Tensor) -> Tensor:
        out = self._buffers.logits(self.model.spec)
        batched_gemm.linears(self._norm(x, self.model.norm), [self.model.lm_head], [out], self.target)
        return out

    def _norm(self, x: Tensor, norm: RMSNorm) -> Tensor:
        if self._partials is None:
            return super()._norm(x, norm)
        out = self._buffers.get("normed", x.shape[1])
        batched_gemm.reduce_add_norm(self._partials, self._bias, x, norm, out, self.use_pdl)
        self._partials = None
        return out


def _any_quantized(linears: Sequence[Linear]) -> bool:
    return not all(isinstance(linear.weight, Tensor) for linear in linears)
