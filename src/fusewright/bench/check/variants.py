"""Checking the kernels of an op that its spec's shapes and options do not reach."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from fusewright.bench.check.ops import CheckResult, check_op, poisoned_outputs
from fusewright.ops import specs
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.spec import Random
from fusewright.runtime.target import target_of
from fusewright.testing import Comparison, Difference


def check_varlen(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    spec, cu_seqlens = specs()["attention"], torch.tensor([0, 3, 3, 70, 150], device=device)
    varlen = replace(spec, options={**spec.options, "cu_seqlens": cu_seqlens})
    for verdict in check_op(varlen, (1, 2, 1, 150, 150, 32), dtype, device):
        yield replace(verdict, label="attention, packed")


def check_many_tokens(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """Enough for `ffn`'s split products in float32, and for its warp-specialised kernel in 16 bits."""
    return check_op(specs()["ffn"], (40_001 if device.type == "cuda" else 70, 72, 72), dtype, device)


def check_after_cublas(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """`linear_gelu`'s training path in `auto`, cuBLAS and then our kernel, which `triton` never takes."""
    if requested_backend() != "triton":
        return
    from fusewright.ops.linear_gelu.kernels import plan_after_cublas

    spec = specs()["linear_gelu"]
    x, weight, bias = args = spec.inputs(Random(dtype, device), 17, 100, 150)
    with poisoned_outputs():
        ours = plan_after_cublas(x, weight, "gelu")(x, weight, bias)[0]
    exact = spec.eager(*[arg.double() for arg in args])
    difference = Difference.between("output 0", ours, spec.eager(*args), exact)
    yield CheckResult("linear_gelu, after cuBLAS", dtype, Comparison((difference,)))


def check_single_pass(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """The kernels that `mhc_pre` has for large bfloat16 streams on Hopper."""
    is_hopper = target_of(device).name == "sm_90"
    if dtype == torch.bfloat16 and (is_hopper or device.type == "cpu"):
        yield from check_op(specs()["mhc_pre"], (8195, 4, 4096) if is_hopper else (3, 4, 1024), dtype, device)


def check_reordering(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """The kernels that reorder a quantised matrix's input: for act-order GPTQ, and for the skinny GEMM."""
    if requested_backend() != "triton":
        return
    from fusewright.llm.backends.cuda.gather import gather
    from fusewright.ops.common.projection import Fusion
    from fusewright.ops.quantized_linear import ordered_norm

    x, order = Random(dtype, device)(3, 100), torch.arange(100, dtype=torch.int32, device=device) * 7 % 100
    gather(x, None, order, ours := torch.full_like(x, torch.nan), use_pdl=False)
    difference = Difference.between("output 0", ours, x[:, order], x[:, order].double())
    yield CheckResult("quantized_linear, act-order", dtype, Comparison((difference,)))

    random = Random(dtype, device)
    x, weight = random(8, 384), random(384)
    ordered_norm.launcher(x, Fusion(1e-6, 0.0), False)(x, weight, ours := torch.full_like(x, torch.nan))
    rows = ours.view(3, 4, 8, 4, 8).permute(2, 0, 3, 1, 4).reshape(x.shape)
    plain, exact = (
        torch.rms_norm(x.to(each), [384], weight.to(each), 1e-6) for each in (dtype, torch.float64)
    )
    difference = Difference.between("output 0", rows, plain, exact)
    yield CheckResult("quantized_linear, ordered norm", dtype, Comparison((difference,)))
