"""The decode step's projections of 2 to 16 rows, against float64."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, kernels

from fusewright.llm.models.weights import Linear, RMSNorm
from fusewright.runtime.target import target_of
from fusewright.testing import Difference

pytestmark = pytest.mark.kernels

EPS = 1e-6
# The hidden size, the MLP's, and the outputs of the mixer's projections.
SIZES = [
    pytest.param((300, 135, (70, 3, 61)), id="odd"),
    pytest.param((576, 1536, (576, 192, 192)), id="smollm2-135m", marks=pytest.mark.gpu),
    pytest.param((1536, 8960, (1536, 256, 256)), id="qwen2.5-1.5b", marks=pytest.mark.gpu),
    pytest.param((2560, 9216, (8192, 4096, 32, 32)), id="qwen3.5-4b", marks=pytest.mark.gpu),
]


@pytest.fixture(params=DTYPES[1:], ids=str)
def randn(request):
    generator = torch.Generator(DEVICE).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=DEVICE).to(request.param)


def reference(x, norm, linears, residual, is_glu, dtype):
    x = x.to(dtype)
    if norm is not None:
        wide = x.to(torch.promote_types(dtype, torch.float32))
        x = (F.rms_norm(wide, x.shape[1:], eps=EPS) * (norm.weight.to(wide) + norm.offset)).to(dtype)
    ys = [F.linear(x, own.weight.to(x), None if own.bias is None else own.bias.to(x)) for own in linears]
    ys = [F.silu(ys[0]) * ys[1]] if is_glu else ys
    return ys if residual is None else [residual.to(x) + ys[0]]


def project(x, norm, linears, residual=None, is_glu=False):
    from fusewright.llm.backends.cuda import skinny_gemm
    from fusewright.ops.common.projection import Fusion

    outs = [x.new_full((len(x), len(own.weight)), torch.nan) for own in linears[is_glu:]]
    if residual is not None:
        residual = outs[0].copy_(residual)
    with kernels("skinny_gemm_kernel"):
        fusion = Fusion(EPS, norm.offset if norm else 0.0)
        skinny_gemm.project(x, norm, linears, outs, residual, fusion, target_of(DEVICE))
    return outs


def assert_right(x, norm, linears, residual=None, is_glu=False):
    arguments = (x, norm, linears, residual, is_glu)
    results = project(*arguments), reference(*arguments, x.dtype), reference(*arguments, torch.float64)
    for ours, plain, exact in zip(*results, strict=True):
        difference = Difference.between("out", ours, plain, exact)
        assert difference.ok, difference


@pytest.mark.parametrize(("rows", "has_bias", "offset"), [(2, False, 1.0), (8, True, 0.0), (13, True, 1.0)])
@pytest.mark.parametrize("sizes", SIZES)
def test_a_layers_projections(sizes, rows, has_bias, offset, randn):
    def linear(N, K):
        return Linear(randn(N, K) * K**-0.5, randn(N) if has_bias else None)

    hidden, intermediate, inputs = sizes
    x = randn(rows, hidden) * torch.logspace(-1, 1, rows, device=DEVICE)[:, None].to(randn(1))
    norm = RMSNorm(randn(hidden), EPS, offset)
    assert_right(x, norm, [linear(N, hidden) for N in inputs])
    assert_right(x, norm, [linear(intermediate, hidden) for _ in range(2)], is_glu=True)
    assert_right(randn(rows, intermediate), None, [linear(hidden, intermediate)], residual=x)


@pytest.mark.gpu
def test_the_sizes_of_a_70b_model(randn):
    """Once only: their unrolled kernels take longest to compile."""
    test_a_layers_projections((8192, 28_672, (8192, 1024, 1024)), 8, False, 0.0, randn)


def test_massive_activations_do_not_overflow(randn):
    x, norm = randn(4, 64), RMSNorm(randn(64) * 30, EPS)
    x[:, 5] = 60_000
    assert_right(x, norm, [Linear(randn(24, 64) / 8)])


def test_a_row_of_nan_spoils_no_other(randn):
    x, norm, linears = randn(9, 64), RMSNorm(randn(64), EPS), [Linear(randn(24, 64))]
    (clean,) = project(x, norm, linears)
    x[[3, 8], 7] = torch.nan
    (spoilt,) = project(x, norm, linears)
    clean[[3, 8]] = torch.nan
    torch.testing.assert_close(spoilt, clean, rtol=0, atol=0, equal_nan=True)
