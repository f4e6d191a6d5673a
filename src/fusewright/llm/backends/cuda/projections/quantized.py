"""One launch for several quantised matrices that share an input of up to 16 rows."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.llm.backends.cuda import quantized_prefetch
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.models.weights import Linear, Model, RMSNorm
from fusewright.ops.common.pacing import NO_PACING
from fusewright.ops.common.prefetch import NO_PREFETCH
from fusewright.ops.common.projection import Fusion
from fusewright.ops.quantized_linear import kernels, ordered_norm
from fusewright.ops.quantized_linear.format import Format
from fusewright.runtime.target import target_of


def project(
    model: Model, buffers: Buffers, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear],
    outs: Sequence[Tensor], residual: Tensor | None, fusion: Fusion,
) -> None:  # fmt: skip
    """Gate and up have one output between them."""
    target = target_of(x.device)
    use_pdl = target.supports_pdl
    prefetch, next_weight = (
        quantized_prefetch.in_projection(model, linears[0], len(x)) if use_pdl else (NO_PREFETCH, None)
    )
    pacing = quantized_prefetch.pacing(model, linears[0], len(x)) if target.name == "sm_90" else NO_PACING
    if len(linears) == len(outs):  # the widest format takes longest, so its programs start first
        pairs = sorted(zip(linears, outs, strict=True), key=lambda pair: -_row_bytes(pair[0]))
        linears, outs = zip(*pairs, strict=True)
    sizes, formats = [out.shape[1] for out in outs], list(map(format_of, linears))
    is_x_ordered = (
        norm is not None
        and kernels.method(x, formats) == "skinny_gemm"
        and ordered_norm.is_profitable(*x.shape)
    )
    if norm is not None and is_x_ordered:
        ordered_norm.launcher(x, fusion, use_pdl)(x, norm.weight, normed := buffers.get("normed", x.shape[1]))
        x, norm = normed, None
    launch = kernels.launcher(
        x, sizes, formats, fusion=fusion, use_pdl=use_pdl, prefetch=prefetch, pacing=pacing,
        is_x_ordered=is_x_ordered,
    )  # fmt: skip
    weights, biases = zip(*((linear.weight.data, linear.bias) for linear in linears), strict=True)
    launch(x, norm and norm.weight, residual, weights, biases, tuple(outs), next_weight)


def fuses_norm(x: Tensor, linears: Sequence[Linear]) -> bool:
    return kernels.fuses_norm(x, list(map(format_of, linears)))


def format_of(linear: Linear) -> Format | None:
    return getattr(linear.weight, "format", None)


def is_any(linears: Sequence[Linear]) -> bool:
    return not all(isinstance(linear.weight, Tensor) for linear in linears)


def _row_bytes(linear: Linear) -> int:
    return linear.weight.nbytes // linear.weight.shape[0]
