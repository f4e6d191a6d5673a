"""One launch for several quantised matrices that share an input of up to 16 rows."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.llm.backends.cuda import quantized_prefetch
from fusewright.llm.models.weights import Linear, Model, RMSNorm
from fusewright.ops.common.prefetch import NO_PREFETCH
from fusewright.ops.common.projection import Fusion
from fusewright.ops.quantized_linear import kernels
from fusewright.ops.quantized_linear.format import Format


def project(
    model: Model, x: Tensor, norm: RMSNorm | None, linears: Sequence[Linear], outs: Sequence[Tensor],
    residual: Tensor | None, fusion: Fusion, use_pdl: bool,
) -> None:  # fmt: skip
    """Gate and up have one output between them."""
    sizes, formats = [out.shape[1] for out in outs], list(map(format_of, linears))
    prefetch, next_weight = (
        quantized_prefetch.in_projection(model, linears[0]) if use_pdl else (NO_PREFETCH, None)
    )
    launch = kernels.launcher(x, sizes, formats, fusion=fusion, use_pdl=use_pdl, prefetch=prefetch)
    weights, biases = zip(*((linear.weight.data, linear.bias) for linear in linears), strict=True)
    launch(x, norm and norm.weight, residual, weights, biases, tuple(outs), next_weight)


def fuses_norm(x: Tensor, linears: Sequence[Linear]) -> bool:
    return kernels.fuses_norm(x, list(map(format_of, linears)))


def format_of(linear: Linear) -> Format | None:
    return getattr(linear.weight, "format", None)


def is_any(linears: Sequence[Linear]) -> bool:
    return not all(isinstance(linear.weight, Tensor) for linear in linears)
