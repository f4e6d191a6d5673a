"""The shaders decode every quantised format as PyTorch does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from quantized_formats import FORMATS, random_weight

import fusewright as fw
from fusewright.ops.quantized_linear.format import Layout
from fusewright.webgpu.ops import gemm
from fusewright.webgpu.ops.embeddings import look_up
from fusewright.webgpu.ops.gemm import Projection

pytestmark = [pytest.mark.webgpu, pytest.mark.slow]


def upload(engine, weight):
    raw = weight.data.numpy().view("uint8").reshape(-1)
    return engine.upload(tuple(weight.shape), Layout.of(weight.format, weight.width), raw)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantising(name):
    """Where it can, a row ends inside a block and inside a group."""
    engine, weight = fw.webgpu.ComputeEngine(), random_weight(name, 5, 512 if FORMATS[name].nested else 300)
    out = engine.empty(tuple(weight.shape))
    look_up(engine, engine.tensor(list(range(5)), "int32"), upload(engine, weight), out)
    exact = fw.dequantize(weight)
    rounds = weight.format.offsets or weight.format.zero_points  # a multiply-add may be fused, or not
    np.testing.assert_allclose(out.numpy(), exact, rtol=0, atol=rounds * 2e-7 * float(exact.abs().max()))


@pytest.mark.parametrize(
    ("names", "rows", "width", "staged"),
    [
        (("Q4_K", "Q6_K", "IQ4_XS"), 1, 4352, True),
        (("Q2_K", "Q3_K", "IQ2_XS"), 1, 256, True),
        (("fp8-block", "awq-16", "MXFP4"), 1, 301, True),
        (("Q2_K", "IQ4_XS"), 1, 512, False),
        (("IQ4_NL", "fp8"), 2, 72, False),
    ],
)
def test_one_gemv_over_several_formats(each_engine, names, rows, width, staged, monkeypatch):
    monkeypatch.setattr(gemm, "MIN_STAGED_ROWS", 1 if staged else 2**31)
    generator = torch.Generator().manual_seed(0)
    x, norm = torch.randn(rows, width, generator=generator), torch.randn(width, generator=generator)
    weights = [random_weight(name, 21 + 7 * i, width) for i, name in enumerate(names)]
    projections = [Projection(upload(each_engine, weight)) for weight in weights]
    with each_engine.watched() as shaders:
        outs = each_engine.project(each_engine.tensor(x), projections, norm=(each_engine.tensor(norm), 1e-6))
    assert shaders == ["gemv"]
    for out, weight in zip(outs, weights, strict=True):
        exact = F.rms_norm(x.double(), (width,), norm.double(), 1e-6) @ fw.dequantize(weight).double().T
        np.testing.assert_allclose(out.numpy(), exact, rtol=0, atol=2e-6 * float(exact.abs().max()))


@pytest.mark.parametrize("rows", [2051, 4099, 12291])
def test_a_large_gated_gemv_with_biases(each_engine, rows):
    """Large enough to be staged, in each tiling, with a last workgroup that is not full."""
    assert 2 * rows > gemm.MIN_STAGED_ROWS
    generator, tensor = torch.Generator().manual_seed(0), each_engine.tensor
    x, biases = torch.randn(1, 96, generator=generator), torch.randn(2, rows, generator=generator)
    weights = [random_weight("Q5_1", rows, 96), random_weight("int8", rows, 96)]
    projections = [
        Projection(upload(each_engine, w), tensor(b)) for w, b in zip(weights, biases, strict=True)
    ]
    (out,) = each_engine.project(tensor(x), projections, activation="swiglu")
    gate, up = (x.double() @ fw.dequantize(w).double().T + b for w, b in zip(weights, biases, strict=True))
    exact = F.silu(gate) * up
    np.testing.assert_allclose(out.numpy(), exact, rtol=0, atol=2e-6 * float(exact.abs().max()))


@pytest.mark.parametrize(
    ("name", "rows", "outputs", "width", "shaders"),
    [
        ("Q4_K", 70, 12290, 256, ["matmul"]),  # large tiles
        ("Q6_K", 17, 68, 768, ["matmul", "reduce_split_k"]),
        ("IQ4_NL", 66, 37, 1024, ["matmul", "reduce_split_k"]),
        ("awq-16", 20, 70, 301, ["matmul"]),
    ],
)
def test_a_gemm_dequantises_its_tiles(each_engine, name, rows, outputs, width, shaders):
    generator, tensor = torch.Generator().manual_seed(0), each_engine.tensor
    x, weight = torch.randn(rows, width, generator=generator), random_weight(name, outputs, width)
    bias, residual = (torch.randn(size, generator=generator) for size in (outputs, (rows, outputs)))
    projection = Projection(upload(each_engine, weight), tensor(bias))
    with each_engine.watched() as ran:
        (out,) = each_engine.project(tensor(x), [projection], residual=tensor(residual), scale=0.5)
    assert ran == shaders
    exact = residual + 0.5 * (x.double() @ fw.dequantize(weight).double().T + bias)
    np.testing.assert_allclose(out.numpy(), exact, rtol=0, atol=2e-6 * float(exact.abs().max()))
