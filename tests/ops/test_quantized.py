"""The kernels that multiply by quantised weights, and the op's interface."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from quantized_formats import FORMATS, random_weight
from support import DEVICE, GPU, assert_right, kernels, round_bfloat16_as_a_gpu_does

import fusewright as fw
from fusewright.runtime.spec import Random
from fusewright.testing import Difference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def exact_bfloat16(monkeypatch):
    if not GPU:
        round_bfloat16_as_a_gpu_does(monkeypatch)


@pytest.mark.kernels
@pytest.mark.parametrize("name", FORMATS)
def test_matmul_with_every_format(name, exact_bfloat16):
    weight = random_weight(name, 21, 256 if FORMATS[name].nested else 168, DEVICE)
    for rows, dtype in ((1, F32), (1, BF16), (3, BF16), (9, F16)):
        assert_right(fw.quantized_linear, Random(dtype, DEVICE)(rows, weight.width), weight)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "width"),
    [("int4", 448), ("Q4_K", 768), ("Q6_K", 512), ("Q5_0", 512), ("MXFP4", 576), ("w4a16", 2816)],
)
def test_steps_in_pairs_that_share_their_scales(name, width, exact_bfloat16):
    """The last pair may reach past K, or an odd step may follow it."""
    weight = random_weight(name, 128, width, DEVICE)
    assert_right(fw.quantized_linear, Random(BF16, DEVICE)(1, width), weight)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "method"),
    [
        (1, 72, F16, "gemv"),
        (2, 72, F16, "skinny_gemm"),
        (16, 72, F16, "skinny_gemm"),
        (17, 72, F16, None),
        (3, 77, F16, "gemv"),
        (8, 72, F32, "gemv"),
        (9, 72, F32, None),
        (1, 72, BF16, "mma_gemv"),
    ],
    ids=str,
)
def test_dispatch_by_row_count_and_nan_stays_in_its_row(rows, width, dtype, method, exact_bfloat16):
    from fusewright.ops.quantized_linear.kernels import launcher

    random = Random(dtype, DEVICE)
    x, weight = random(rows, width), fw.quantize(random(30, width), "int4", group_size=16)
    assert_right(fw.quantized_linear, x, weight, random(30))
    x[rows // 2, 0] = math.nan
    with kernels("quantized_linear_kernel" if method else "dequantize_kernel"):
        is_nan = fw.quantized_linear(x, weight).isnan().any(1)
    assert is_nan.tolist() == [i == rows // 2 for i in range(rows)]
    assert method is None or launcher(x, [30], [weight.format]).fixed["METHOD"] == method


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [1, 5, 13])
@pytest.mark.parametrize(
    ("names", "sizes", "width", "offset"),
    [
        pytest.param(("int4", "int4"), (70,), 1000, 0.0, id="glu"),
        pytest.param(("int8", "int8", "int8"), (130, 8, 8), 72, 1.0, id="qkv"),
        pytest.param(("Q4_K", "Q6_K"), (20, 8), 256, 0.0, id="mixed"),
        pytest.param(("Q4_K", "Q4_K"), (14_336,), 4096, 0.0, id="large glu", marks=pytest.mark.gpu),
        pytest.param(("Q6_K",), (4096,), 14_336, 1.0, id="long rows", marks=pytest.mark.gpu),
    ],
)
def test_the_fused_norm_in_bfloat16(rows, names, sizes, width, offset, exact_bfloat16):
    from fusewright.ops.common.projection import Fusion
    from fusewright.ops.quantized_linear.kernels import launcher

    random, is_glu = Random(BF16, DEVICE), len(names) > len(sizes)
    x, scale, outs = random(rows, width, scale=30.0), random(width), tuple(random(rows, N) for N in sizes)
    weights = [
        random_weight(name, sizes[0 if is_glu else i], width, DEVICE, i) for i, name in enumerate(names)
    ]
    biases = tuple(random(weight.shape[0]) for weight in weights)
    with kernels("quantized_linear_kernel"):
        launch = launcher(x, sizes, [weight.format for weight in weights], fusion=Fusion(100.0, offset))
        launch(x, scale, None, tuple(weight.data for weight in weights), biases, outs, None)

    def expected(dtype):
        wide = torch.promote_types(dtype, F32)
        normed = F.rms_norm(x.to(wide), (width,), scale.to(wide) + offset, 100.0).to(dtype)
        with fw.backend("reference"):
            ys = [fw.quantized_linear(normed, w, b.to(dtype)) for w, b in zip(weights, biases, strict=True)]
        return F.silu(ys[0]) * ys[1] if is_glu else torch.cat(ys, 1)

    difference = Difference.between("out", torch.cat(outs, 1), expected(BF16), expected(torch.float64))
    assert difference.ok, difference


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [8, 16])
def test_a_step_normalises_long_rows_in_a_launch_of_their_own(rows, exact_bfloat16):
    """Each output keeps its place, though the widest format is launched first."""
    from fusewright.llm.backends.cuda.buffers import Buffers
    from fusewright.llm.backends.cuda.projections import quantized
    from fusewright.llm.models.weights import Linear, RMSNorm
    from fusewright.ops.common.projection import Fusion

    random, width = Random(BF16, DEVICE), 2304
    x, norm = random(rows, width, scale=30.0), RMSNorm(random(width), 100.0, 1.0)
    linears = [
        Linear(random_weight(name, N, width, DEVICE), random(N)) for name, N in (("Q4_K", 24), ("Q5_0", 8))
    ]
    outs, buffers = [random(rows, 24), random(rows, 8)], Buffers(rows, BF16, DEVICE, zeroed=False)
    with kernels("ordered_norm_kernel", "quantized_linear_kernel"):
        quantized.project(
            SimpleNamespace(layers=[]), buffers, x, norm, linears, outs, None, Fusion(100.0, 1.0)
        )

    def expected(dtype):
        wide = torch.promote_types(dtype, F32)
        normed = F.rms_norm(x.to(wide), (width,), norm.weight.to(wide) + 1, 100.0).to(dtype)
        with fw.backend("reference"):
            return torch.cat(
                [fw.quantized_linear(normed, own.weight, own.bias.to(dtype)) for own in linears], 1
            )

    difference = Difference.between("out", torch.cat(outs, 1), expected(BF16), expected(torch.float64))
    assert difference.ok, difference


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_tiny_and_huge_inputs_keep_their_accuracy(scale, dtype, exact_bfloat16):
    random = Random(dtype, DEVICE)
    assert_right(
        fw.quantized_linear, random(72, scale=scale), fw.quantize(random(30, 72), "int4", group_size=16)
    )


@pytest.mark.kernels
@pytest.mark.parametrize(("rows", "count"), [(4096, 0), (5462, 3), (14_336, 4)])
def test_prefetches_stay_within_a_large_mlp(rows, count):
    from fusewright.llm.backends.cuda.quantized_prefetch import in_attention, in_projection
    from fusewright.llm.models.weights import MLP, Linear

    query, output, *linears = (
        Linear(fw.quantize(torch.empty(rows, 4096, device="meta"), "int4")) for _ in range(5)
    )
    mlp = MLP(None, *linears, "silu")
    model = SimpleNamespace(
        layers=[SimpleNamespace(mixer=SimpleNamespace(inputs=[query], out=output), mlp=mlp)]
    )
    head, weights = in_attention(mlp)
    plans = [(head, w) for w in weights] + [
        in_projection(model, linear, 1) for linear in (query, output, *linears)
    ]
    assert sum(weight is not None for _, weight in plans) == count
    for plan, weight in plans:
        assert plan.offset + plan.num_chunks * plan.stride <= (0 if weight is None else weight.nbytes)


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
