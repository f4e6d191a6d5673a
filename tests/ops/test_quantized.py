"""`quantized_linear` and its kernels."""

import math

import pytest
import torch
from quantized_formats import FORMATS, random_weight
from support import DEVICE, DTYPES, GPU, assert_right, kernels

import fusewright as fw
from fusewright.runtime.spec import Random


@pytest.mark.kernels
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("rows", [2, 3, *[16] * GPU])
def test_matmul_with_every_format(kind, rows):
    weight, random = random_weight(kind, 21, 1280, DEVICE), Random(DTYPES[-1], DEVICE)
    with kernels("quantized_linear_kernel"):
        assert_right(fw.quantized_linear, random(rows, 1280), weight)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "dtype", "module"),
    [
        *[
            (rows, DTYPES[-1], module)
            for rows, module in ((2, "gemv"), (3, "skinny_gemm"), (16, "skinny_gemm"), (17, None))
        ],
        *[(rows, torch.float32, module) for rows, module in ((8, "gemv"), (9, None))],
    ],
    ids=str,
)
def test_dispatch_by_row_count_and_nan_stays_in_its_row(rows, dtype, module):
    from fusewright.ops.quantized_linear.kernels import launcher

    random = Random(dtype, DEVICE)
    x, weight = random(rows, 77), fw.quantize(random(30, 77), "int4", group_size=16)
    assert_right(fw.quantized_linear, x, weight, random(30))
    x[1, 0] = math.nan
    with kernels("quantized_linear_kernel" if module else "dequantize_kernel"):
        assert fw.quantized_linear(x, weight).isnan().any(1).tolist() == [i == 1 for i in range(rows)]
    assert module is None or type(launcher(x, [30], [weight.format]).fixed["TILE"]).__module__.endswith(
        module
    )


@pytest.mark.kernels
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_tiny_and_huge_inputs_keep_float32_accuracy(scale):
    random = Random(torch.float32, DEVICE)
    assert_right(
        fw.quantized_linear, random(77, scale=scale), fw.quantize(random(30, 77), "int4", group_size=16)
    )


@pytest.mark.parametrize("shape", [(0, 40), (3, 0)], ids=str)
def test_empty_weights(shape, path):
    weight = fw.quantize(torch.ones(shape, device=DEVICE), "int4")
    out = fw.quantized_linear(torch.ones(2, shape[1], device=DEVICE), weight)
    assert fw.dequantize(weight).shape == shape and out.shape == (2, shape[0]) and not out.any()


def test_autocast_frozen_inputs_and_second_derivatives(path):
    random = Random(torch.float32, DEVICE)
    x, weight, bias = random(2, 40), fw.quantize(random(3, 40), "int8"), random(3).requires_grad_()
    with torch.autocast(DEVICE.type, torch.float16):
        out = fw.quantized_linear(x, weight, bias)
    out.sum().backward()
    assert out.dtype == torch.float16 and torch.equal(bias.grad, torch.full_like(bias, 2))

    def grad_x(x):
        return torch.autograd.grad(fw.quantized_linear(x, weight).square().sum(), x, create_graph=True)[0]

    assert fw.testing.compare(grad_x, x.requires_grad_())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: fw.quantize(w, "int2"), "quantize: format must be one of int8, int4"),
        (lambda w: fw.quantize(w[0], "int4"), r"weight must have shape \[out, in\]"),
        (lambda w: fw.quantize(w, "int4", group_size=24), "group_size must be a multiple of 16"),
        (lambda w: fw.quantize(w * math.nan, "int4"), "weight must be finite"),
        (lambda w: fw.quantize(w * -1e6, "int8"), "within the range of float16, got a magnitude of 1000000"),
        (lambda w: fw.dequantize(w), "qweight must be a QuantizedWeight, got Tensor"),
        (lambda w: fw.dequantize(fw.quantize(w, "int4"), torch.int8), "dtype must be"),
        (lambda w: fw.quantized_linear(w.T, fw.quantize(w, "int4")), "x must have a last dimension of 40"),
        (lambda w: fw.quantized_linear(w, fw.quantize(w, "int4"), w[0]), r"bias must have shape \[3\]"),
        (
            lambda w: fw.quantized_linear(w, fw.quantize(w, "int4").to("meta")),
            "qweight must be on the input's",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3, 40))
