"""Every method of the engine against its reference, with and without optional features."""

import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, python

import fusewright as fw
from fusewright.bench.webgpu.cases import methods
from fusewright.bench.webgpu.check import check_method, compare
from fusewright.ops.attention import reference as attention_reference
from fusewright.ops.quantized_linear.format import Layout
from fusewright.runtime.spec import Random
from fusewright.webgpu.ops.gemm import Projection

pytestmark = [pytest.mark.webgpu, pytest.mark.slow]

METHODS = methods()
SHADERS = ROOT / "src" / "fusewright" / "webgpu" / "shaders"


@pytest.fixture
def random():
    return Random(torch.float32, "cpu")


def assert_matches_reference(engine, name, *args, reference=None, gradients=None, **options):
    method = replace(METHODS[name], reference=reference or METHODS[name].reference)
    method = method if gradients is None else replace(method, gradients=gradients)
    with engine.watched() as names:
        comparison = compare(engine, name, method, *args, **options)
    assert comparison, str(comparison)
    return names


@pytest.mark.parametrize("name", METHODS)
def test_every_method(name, each_engine):
    """float32 under the default limits, and alternating 16-bit dtypes under the adapter's own."""
    method, baseline = METHODS[name], each_engine.limits == fw.webgpu.limits.DEFAULT_LIMITS
    for i, shape in enumerate(method.shapes):
        dtype = torch.float32 if baseline else (torch.float16, torch.bfloat16)[i % 2]
        for verdict in check_method(each_engine, name, method, shape, dtype):
            assert verdict.comparison, f"{verdict.label}\n{verdict.comparison}"


def test_every_backward_and_shader_is_covered(engine):
    """A shader is validated when it first runs, so each must be one that some test runs."""
    assert {name for name in dir(engine) if name.endswith("_backward")} == {
        f"{name}_backward" for name, method in METHODS.items() if method.gradients
    }
    sources = "".join(
        file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py") if "webgpu" in file.parts
    )
    included = "".join(file.read_text("utf-8") for file in SHADERS.rglob("*.wgsl"))
    assert all(f'"{file.stem}"' in sources for file in SHADERS.glob("*.wgsl") if file.stem != "main")
    assert all(f'"common/{file.name}"' in included for file in SHADERS.glob("common/*"))


def test_another_subgroup_size(engine):
    """lavapipe's subgroups have 4 lanes elsewhere, and here 8. These are the kernels that use them."""
    if "llvmpipe" not in engine.adapter.name:
        pytest.skip("only lavapipe can change its subgroup size")
    names = ("rms_norm", "softmax", "cross_entropy", "top_k", "gate_up_swiglu", "decode")
    done = python(
        "-m",
        "fusewright",
        "check",
        *names,
        "--device=webgpu",
        "--dtype=float32",
        LP_NATIVE_VECTOR_WIDTH="256",
    )
    assert done.returncode == 0 and re.search(r"(\d+) of \1 checks .* 256 bits", done.stdout), (
        done.stdout + done.stderr
    )


@pytest.mark.parametrize("name", ["add", "sub", "mul"])
@pytest.mark.parametrize(
    "shapes", [((3, 5, 7), (7,)), ((3, 1, 7), (5, 1)), ((), (2, 3)), ((2, 1, 3, 1), (1, 300, 1, 2))], ids=str
)
def test_broadcasting(engine, random, name, shapes):
    assert_matches_reference(engine, name, random(*shapes[0]), random(*shapes[1]))


def test_scalar_operands_and_aliased_outputs(engine):
    x = engine.tensor([1.0, -2, 3, 4, 5])
    assert engine.add(x, x, out=x) is x
    engine.sub(1, x, out=x)
    engine.mul(x.reshape(1, 5), 0.5, out=x.reshape(1, 5))
    engine.relu(x, out=x)
    engine.swiglu(engine.tensor([50.0] * 5), x, out=x)
    assert x.numpy().tolist() == [0, 125, 0, 0, 0]
    assert engine.mul_backward(x, x, 3.0)[1] is None
    first, second = engine.add_backward(x, x, x)
    engine.grad_scale(first, 2.0)
    assert (first.numpy()[1], second.numpy()[1], x.numpy()[1]) == (250, 125, 125)


def test_extreme_values(engine, random):
    x = torch.tensor([[-3e38, -1e4, -90, -45, -0.0, 1e-30, 45, 90, 1e4, 3e38, math.inf, math.nan]])
    for name, reference in (("relu", F.relu), ("silu", F.silu), ("tanh", torch.tanh)):
        torch.testing.assert_close(
            torch.from_numpy(getattr(engine, name)(engine.tensor(x)).numpy()), reference(x), equal_nan=True
        )
    assert_matches_reference(
        engine, "softmax", torch.tensor([[-math.inf, 3e38, -3e38, 0], [-1e9, -1e9, -math.inf, -1e9]])
    )
    assert np.isnan(engine.softmax(engine.tensor([[1, math.nan], [-math.inf] * 2])).numpy()).all()
    for approximate in ("none", "tanh"):
        assert_matches_reference(
            engine, "linear_gelu", x[:, 1:9].T, torch.ones(1, 1), approximate=approximate
        )
        assert_matches_reference(engine, "gelu", x[:, 1:9], approximate=approximate)
    assert_matches_reference(engine, "tanh", x[:, :11])
    large = torch.full((2, 4096), 32_768.0).half()  # whose sums would overflow in float16
    assert_matches_reference(engine, "rms_norm", large, gradients=0)
    assert_matches_reference(engine, "matmul", large, large.T, gradients=0)


def transposed(a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


@pytest.mark.parametrize("flags", [(False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("batches", [((), ()), ((2, 3), ()), ((2, 1), (3,))], ids=str)
def test_matmul_transposes_and_broadcasts(engine, random, flags, batches):
    a = random(*batches[0], *(9, 70)[:: -1 if flags[0] else 1])
    b = random(*batches[1], *(70, 5)[:: -1 if flags[1] else 1])
    assert_matches_reference(
        engine, "matmul", a, b, reference=transposed, transpose_a=flags[0], transpose_b=flags[1]
    )


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((3, 5), (5,)), ((3, 0), (0, 2))], ids=str
)
def test_matmul_of_vectors_and_empty_matrices(engine, random, shapes):
    assert_matches_reference(engine, "matmul", random(*shapes[0]), random(*shapes[1]))


@pytest.mark.parametrize("rows", [1, 16, 17])
def test_few_rows_use_gemv(each_engine, random, rows):
    args = (
        random(rows, 2056),
        *[random.weight(n, 2056).half() for n in (10, 3, 3)],
        random(10),
        None,
        random(3),
    )
    names = [
        name
        for name in assert_matches_reference(each_engine, "qkv_projection", *args, gradients=0)
        if name != "elementwise"
    ]
    assert names == (
        ["matmul"] * 3 if rows > 16 else ["gemv"] * (1 if each_engine.limits.bindings > 8 else 3)
    )


def test_a_gemm_with_few_tiles_splits_k(engine, random):
    args = random(19, 768), random.weight(37, 768).half(), random(37)
    assert assert_matches_reference(engine, "linear_gelu", *args, gradients=0)[-2:] == [
        "matmul",
        "reduce_split_k",
    ]


@pytest.mark.parametrize("width", [1000, 8970])  # in one step, and in several
def test_gemv_with_rms_norm_and_quantised_weights(each_engine, random, width):
    x, norm_weight, weight = random(1, width), random(width), fw.quantize(random.weight(11, width), "int4")
    raw = weight.data.numpy().view("uint8").reshape(-1)
    projection = Projection(each_engine.upload(weight.shape, Layout.of(weight.format, width), raw))
    (ours,) = each_engine.project(
        each_engine.tensor(x), [projection], norm=(each_engine.tensor(norm_weight), 1e-6)
    )
    exact = F.rms_norm(x.double(), (width,), norm_weight.double(), 1e-6) @ fw.dequantize(weight).double().T
    np.testing.assert_allclose(ours.numpy(), exact, rtol=0, atol=1e-5)


def reference_attention(q, k, v, causal_offset=None, seed=None, dropout_p=0.0, **options):
    if causal_offset is not None:
        i, j = torch.arange(q.shape[2])[:, None] + causal_offset, torch.arange(k.shape[2])
        return fw.attention(q, k, v, mask=(j <= i) & (j > i - options["window"]))
    if seed is not None:
        return attention_reference.attention(
            q, k, v, None, None, torch.tensor(seed), False, None, 0.5, None, dropout_p, ""
        )[0]
    return fw.attention(q, k, v, **options)


ATTENTION = {
    "two-sided window": (130, 140, {"window": 20}),
    "offset": (70, 200, {"causal": True, "window": 100, "causal_offset": -5}),
    "varlen": (200, 200, {"causal": True, "cu_seqlens": torch.tensor([0, 0, 3, 70, 70, 199, 200]).int()}),
    "sparse": (20, 70, {"mask": torch.rand(4, 20, 70, generator=torch.Generator().manual_seed(0)) > 0.97}),
    "softcap": (20, 70, {"softcap": 0.05, "scale": -2.0, "mask": torch.arange(70.0).log()}),
    "dropout": (20, 70, {"dropout_p": 0.3, "seed": 2**61 + 2**31 + 5, "scale": 0.5}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(baseline, random, name):
    queries, keys, options = ATTENTION[name]
    args = random(1, 4, queries, 6), random(1, 2, keys, 6), random(1, 2, keys, 6)
    assert "attention_backward_dkdv" in assert_matches_reference(
        baseline, "attention", *args, reference=reference_attention, **options
    )


def test_attention_takes_saved_results_and_gives_nan_for_invalid_cu_seqlens(baseline, random):
    q, grad = (baseline.tensor(random(1, 2, 9, 6)) for _ in range(2))
    out, record = baseline.attention(q, q, q, with_record=True)
    with baseline.watched() as names:
        saved = baseline.attention_backward(grad, q, q, q, out=out, record=record)
    assert "attention" not in names
    for got, want in zip(saved, baseline.attention_backward(grad, q, q, q), strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy())
    out = baseline.attention(q, q, q, cu_seqlens=baseline.tensor([0, 6, 3, 9]), with_record=True)[0]
    assert np.isnan(out.numpy()).all()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(engine, random, reduction):
    logits, labels = random(2, 3, 77, scale=30.0), torch.tensor([[5, -100, 76], [0, 0, -100]]).int()
    assert_matches_reference(
        engine, "cross_entropy", logits, labels, reduction=reduction, label_smoothing=0.1, softcap=2.0
    )
    assert_matches_reference(
        engine, "cross_entropy", logits, labels * 0 + 7, reduction=reduction, ignore_index=7
    )
    assert_matches_reference(engine, "mse_loss", random(9000), random(9000), reduction=reduction)


def test_an_index_out_of_range_gives_nan(engine, random):
    x, ids = engine.tensor(random(3, 7)), engine.tensor([1, 7, -1])
    assert np.isnan(engine.cross_entropy(x, ids, reduction="none").numpy()).tolist() == [False, True, True]
    assert np.isnan(engine.cross_entropy_backward(1.0, x, ids).numpy()).all(1).tolist() == [False, True, True]
    assert np.isnan(engine.embedding(ids, x).numpy()).all(1).tolist() == [False, True, True]


@settings(max_examples=20)
@given(
    st.lists(
        st.sampled_from([0.0, -0.0, 1.5, -2.0, 1e-30, math.inf, -math.inf, math.nan]), min_size=1, max_size=99
    ),
    st.data(),
)
def test_top_k_orders_ties_and_nan(engine, values, data):
    x, k = torch.tensor([values, values[::-1]]), data.draw(st.integers(0, len(values)))
    assert engine.top_k(engine.tensor(x), k)[1].numpy().tolist() == fw.top_k(x, k)[1].tolist()


def test_causal_conv1d(engine, random):
    def reference(x, weight, padding):
        return F.conv1d(F.pad(x, (3, 0)), weight, groups=5)

    assert_matches_reference(
        engine, "conv1d", random(5, 9), random(5, 1, 4), reference=reference, padding="causal"
    )


@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [
        ("sgd_update", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        ("sgd_update", torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
        ("adamw_update", torch.optim.AdamW, {"betas": (0.0, 0.9999)}),
        ("adamw_update", torch.optim.AdamW, {"eps": 1e-3}),
    ],
)
def test_many_clipped_steps_of_one_plan(engine, random, name, optimizer, options):
    params = [random(7, 5).requires_grad_(), random(3).requires_grad_()]
    ours = [engine.tensor(param) for param in params]
    grads, exp_avgs, exp_avg_sqs = ([engine.zeros(param.shape) for param in ours] for _ in range(3))
    theirs, step, lr = optimizer(params, **options), engine.zeros(()), engine.zeros(1)
    with engine.record() as plan:
        engine.add(step, 1, out=step)
        norm = engine.clip_grad_norm(grads, 6.0)
        for param, grad, m, v in zip(ours, grads, exp_avgs, exp_avg_sqs, strict=True):
            state = (
                {"momentum_buffer": m}
                if name == "sgd_update"
                else {"exp_avg": m, "exp_avg_sq": v, "step": step}
            )
            getattr(engine, name)(param, grad, lr=lr, **state, **options)
    for i in range(1, 30):
        theirs.param_groups[0]["lr"] = 0.1 / i
        engine.write(lr, [0.1 / i])
        for param, grad in zip(params, grads, strict=True):
            param.grad = random(*param.shape)
            engine.write(grad, param.grad)
        plan()
        assert norm.item() == pytest.approx(float(torch.nn.utils.clip_grad_norm_(params, 6.0)), rel=1e-6)
        theirs.step()
    for got, want in zip(ours, params, strict=True):
        np.testing.assert_allclose(got.numpy(), want.detach(), atol=3e-6)


@pytest.mark.parametrize("name", METHODS)
def test_an_empty_first_dimension(engine, name):
    method = METHODS[name]
    args = method.inputs(Random(torch.float32, "cpu"), 0, *method.shapes[1][1:])
    reference = partial(F.mse_loss, reduction="sum") if name == "mse_loss" else None  # PyTorch's mean is NaN
    assert_matches_reference(engine, name, *args, reference=reference, **method.options)
