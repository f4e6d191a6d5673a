"""Tensors, memory, plans, limits and errors."""

import gc
import math
import operator
import sys
import threading

import numpy as np
import pytest
import torch
from support import ROOT, python

import fusewright as fw
from fusewright.webgpu import core, queue

pytestmark = pytest.mark.webgpu

DTYPES = ["float32", "float16", "int32", "uint8", "bool"]


def random_array(*shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 200, shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 1, 5), (3, 2, 16)], ids=str)
def test_round_trip_reshape_and_permute(engine, shape, dtype):
    array = random_array(*shape, dtype=dtype)
    x = engine.tensor(array)
    order = (1, 0, 2)[: len(shape)]
    for got, want in (
        (x, array),
        (x.reshape(1, -1), array.reshape(1, -1)),
        (x.permute(order), array.transpose(order)),
    ):
        np.testing.assert_array_equal(got.numpy(), want, strict=True)


def test_other_inputs_convert_to_tensors(engine):
    array = random_array(4, 6)
    for given, dtype in (
        (array.astype(">f8"), "float32"),
        (np.asfortranarray(array.astype("int64")), "int32"),
        (array.tolist(), "float32"),
        (torch.tensor(array).bfloat16().T.contiguous().T.requires_grad_(), "bfloat16"),
    ):
        assert (x := engine.tensor(given)).dtype == dtype and np.array_equal(x, array)
    assert engine.tensor([1.00390625, -2.5], torch.bfloat16).numpy().tolist() == [1, -2.5]


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize(("count", "offset"), [(1, 0), (6, 3), (16, 16), (0, 40)])
def test_copy_and_write_touch_nothing_else(engine, dtype, count, offset):
    want = np.full(40, 7, dtype)
    copied, written = engine.tensor(want), engine.tensor(want)
    want[offset : offset + count] = new = random_array(count, dtype=dtype)
    engine.copy(engine.tensor(new), copied, offset)
    engine.write(written, new, offset)
    assert np.array_equal(copied, want) and np.array_equal(written, want)


@pytest.mark.parametrize("scalar", [math.nan, math.inf, -math.inf, 1e39, -1e300, 3.4028235e38])
def test_a_scalar_operand_is_rounded_to_float32_as_in_pytorch(engine, scalar):
    x = torch.tensor([-2.0, 0, 0.5, math.inf])
    ours = engine.tensor(x)
    for name in ("add", "sub", "mul"):
        method, reference = getattr(engine, name), getattr(operator, name)
        np.testing.assert_array_equal(method(ours, scalar), reference(x, scalar))
        np.testing.assert_array_equal(method(np.float64(scalar), ours), reference(scalar, x))
    np.testing.assert_array_equal(engine.mul_backward(ours, ours, scalar)[0], x * scalar)


@pytest.mark.parametrize("max_norm", [0.0, 1.0, 100.0, math.inf])
@pytest.mark.parametrize("first", [math.nan, math.inf, -math.inf, 1e30, 3.0])
def test_clipping_gradients_that_are_not_finite(engine, first, max_norm):
    grads = [[first, 1.0, 2.0], [3.0]]
    params = [torch.zeros(len(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    norm = torch.nn.utils.clip_grad_norm_(params, max_norm)
    for zero_nonfinite in (False, True):
        ours = [engine.tensor(grad) for grad in grads]
        our_norm = engine.clip_grad_norm(ours, max_norm, zero_nonfinite=zero_nonfinite)
        np.testing.assert_allclose(our_norm, norm, rtol=1e-6)
        for got, before, param in zip(ours, grads, params, strict=True):
            want = before if (max_norm / norm).isnan() else param.grad  # PyTorch would spread a NaN
            np.testing.assert_allclose(got, 0 if zero_nonfinite and not norm.isfinite() else want, rtol=1e-6)


def test_calls_share_one_submission_and_only_a_read_waits(engine, monkeypatch):
    x, submitted, device = engine.tensor([0.0]), [], engine.queue.device
    engine.synchronize()
    submit = device.submit
    monkeypatch.setattr(device, "submit", lambda *args: (submitted.append(len(args[0])), submit(*args))[1])
    engine.add(x, 0, out=x)
    monkeypatch.setattr(device, "bind", None)  # the bind group must come from the cache
    for i in range(100):
        engine.add(x, i, out=x)
    assert submitted == [] and x.item() == 4950 and submitted == [101]


def test_an_upload_does_not_overtake_work_on_its_buffer(engine):
    results = [engine.mul(engine.tensor([float(i)]), 2) for i in range(40)]  # each input's buffer is reused
    early = results[0].numpy_later()
    engine.add(results[0], 1, out=results[0])
    assert early() == 0 and [x.item() for x in results] == [1, *range(2, 80, 2)]


def test_a_long_loop_does_not_grow_memory():
    engine, sizes = fw.webgpu.ComputeEngine(), set()
    x = engine.zeros(1000)
    for i in range(1500):
        x = engine.add(engine.relu(x), engine.tensor([1.0]) if i % 100 == 0 else 1.0)
        sizes |= {(engine.reserved_bytes, len(engine.queue._bind_groups) < 50)} if i > 200 else set()
    assert len(sizes) == 1 and sizes.pop()[1] and x.numpy()[-1] == 1500
    for rows in range(1, 200):  # buffers of sizes that never recur must not accumulate either
        engine.empty((rows, 2**16))
        assert engine.reserved_bytes < 4 * rows * 2**18 + 65 * 2**20
    engine.release_memory()
    assert engine.reserved_bytes == 4096


def test_a_plan_runs_only_when_called_and_keeps_its_tensors(engine):
    x, total = engine.tensor([1.0, 2.0]), engine.zeros(2)
    with engine.record() as plan:
        doubled = engine.relu(engine.mul(x, engine.tensor([2.0, 2.0])))
        engine.add(total, doubled, out=total)
        for refused in (total.numpy, plan, lambda: engine.write(total, [0]), engine.record().__enter__):
            with pytest.raises(RuntimeError, match="record"):
                refused()
    assert len(plan) == 3 and not total.numpy().any()
    gc.collect()
    others = [engine.tensor([-5.0, -5.0]) for _ in range(50)]
    plan()
    engine.write(x, [10, 20])
    with engine.record() as twice:
        plan()
        plan()
    del plan, x
    others += [engine.tensor([-5.0, -5.0]) for _ in range(50)]
    twice()
    assert (total.numpy().tolist(), doubled.numpy().tolist()) == ([42, 84], [20, 40])
    assert all((other.numpy() == -5).all() for other in others)


def test_threads_share_an_engine(engine):
    def count(step):
        x = engine.zeros(3)
        for _ in range(100):
            x = engine.add(x, engine.tensor([step] * 3, "float32"))
        results[step] = x.numpy().tolist()

    results = {}
    threads = [threading.Thread(target=count, args=(step,)) for step in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {step: [100 * step] * 3 for step in range(4)}


def test_more_workgroups_than_one_dimension_holds(baseline):
    x = random_array(65_537, 2) + 1
    want = x / np.sqrt((x * x).mean(1, keepdims=True))
    np.testing.assert_allclose(baseline.rms_norm(baseline.tensor(x)).numpy(), want, rtol=1e-5)


def test_long_work_is_split_into_submissions(engine, monkeypatch):
    for module in (core, queue):
        monkeypatch.setattr(module, "MAX_WORK", 1e5)
    x, before = engine.tensor(array := random_array(5000)), engine.queue.submit()
    with engine.watched() as names:
        assert np.array_equal(engine.add(x, 1, out=x), array + 1)
    assert len(names) == 5 and engine.queue.submit() - before > 5


def test_the_fallback_to_the_public_wgpu_api(engine, monkeypatch):
    monkeypatch.setattr(sys.modules["fusewright.webgpu.device"], "USE_C_API", False)
    engine.release_memory()  # and so the bind groups
    x = engine.add(engine.mul(engine.tensor([1.0, 2.0]), 3), 1)
    engine.synchronize()
    assert x.numpy().tolist() == [4, 7]


@pytest.mark.parametrize("rows", [2, 20])
def test_weights_past_the_binding_limit_are_split(rows):
    engine = fw.webgpu.ComputeEngine(baseline=True)
    engine.limits = engine.limits._replace(binding_bytes=8192)
    w = random_array(101, 64, dtype="float16") / 128
    x, wide = random_array(rows, 64) / 128, random_array(rows, 101)
    weight, ours, ids = engine.tensor(w), engine.tensor(x), [100, 0, 63, 64]
    assert len(weight.parts) == 2 and np.array_equal(weight, w)
    assert np.array_equal(engine.embedding(engine.tensor(ids), weight), w[ids])
    engine.look_up(None, weight, run := engine.empty((4, 64)), 62)
    assert np.array_equal(run, w[62:66])
    y = x @ w.T
    bias = engine.tensor(wide[0])
    np.testing.assert_allclose(
        engine.qkv_projection(ours, weight, weight, weight, bv=bias)[2], y + wide[0], rtol=1e-5
    )
    np.testing.assert_allclose(
        engine.gate_up_swiglu(ours, weight, weight), y * y / (1 + np.exp(-y)), rtol=1e-5
    )
    np.testing.assert_allclose(engine.matmul(engine.tensor(wide), weight), wide @ w, rtol=1e-5)
    np.testing.assert_allclose(
        engine.matmul(engine.tensor(wide.T), weight, transpose_a=True), wide @ w, rtol=1e-5
    )
    for refused in (
        lambda: engine.relu(weight),
        lambda: engine.zeros(3000),
        lambda: engine.tensor(random_array(3000)),
    ):
        with pytest.raises(ValueError, match="only weights are split"):
            refused()


def test_a_real_embedding_under_the_default_limits(baseline):
    table = np.zeros((151_936, 512), "float16")
    table[-1], table[131_072] = 1, 2
    weight = baseline.tensor(table)
    assert len(weight.parts) == 2
    assert baseline.embedding(baseline.tensor([151_935, 131_071, 131_072]), weight).numpy()[
        :, -1
    ].tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("e.add(x, np.ones(3))", "add: b must be a tensor made by engine.tensor, got ndarray"),
        ("e.add(x, v)", r"add: a and b must broadcast together, got \[2, 3\] and \[4\]"),
        ("e.add(x, x, out=v)", r"add: out must have shape \[2, 3\]"),
        ("e.relu(x, out=e.zeros((2, 3), 'float16'))", "out must be float32"),
        ("e.relu(ids)", "relu: x must be float32 or float16 or bfloat16, got int32"),
        ("e.relu(fw.webgpu.ComputeEngine().zeros(1))", "belong to this engine"),
        ("e.matmul(x, x)", "matmul: a and b must have the same inner size"),
        ("e.matmul_backward(x, x, x, transpose_b=True)", r"grad_out must have shape \[2, 2\]"),
        ("e.rms_norm(x, v)", r"weight must have shape \[3\]"),
        ("e.rms_norm(x, eps=-1)", "eps must"),
        ("e.softmax(e.zeros(()))", "at least 1 dimension"),
        ("e.sum(x, 2)", "sum: dim must be from -2 to 1"),
        ("e.sum(x, (1, -1))", "each dimension at most once"),
        ("e.gelu(x, approximate='erf')", "gelu: approximate must be one of none, tanh"),
        ("e.linear_gelu_backward(x, x, x)", r"linear_gelu_backward: grad_out must have shape \[2, 2\]"),
        ("e.qkv_projection_backward(x, x, x, x, x)", "grad_out must be three tensors"),
        ("e.conv1d_backward(v, x, x)", r"conv1d_backward: grad_out must have shape \[2, 3\]"),
        ("e.mul_backward(x, x, x, output_mask=[True])", "output_mask must be 2 booleans"),
        ("e.tape([x, ids]).__enter__()", r"tape: params\[1\] must be float32"),
        ("e.tape([]).__enter__()", "at least one tensor"),
        ("e.top_k(x, 4)", "k must be from 0 to 3"),
        ("e.embedding(x, x)", "input must be int32"),
        ("e.cross_entropy(x, e.tensor([1]))", r"target must have shape \[2\]"),
        ("e.mse_loss(x, x, reduction='max')", "reduction must be one of"),
        ("e.attention(x, x, x)", r"q must have shape \[batch"),
        ("e.attention(h, h, h, mask=v)", "mask must broadcast"),
        ("e.attention(h, h, h, window=0)", "window must be at least 1"),
        ("e.attention_backward(h, h, h, h, dropout_p=0.1)", "seed must be that of the forward pass"),
        ("e.rope_backward(h, h, h, e.zeros((1, 2, 2)), e.zeros((1, 2, 2)))", "grad_out must be a pair"),
        ("e.conv1d(x, x, padding='valid')", "padding must be one of same, causal"),
        ("e.affine_dequantize(e.zeros((2, 4), 'uint8'), x, x)", "group_size must be given"),
        ("e.adamw_update(x, x, x, x, 1)", "each have memory of their own"),
        ("e.adamw_update(x, x, x, x, 0)", "step must be at least 1"),
        ("e.sgd_update(x, x, momentum=0.9)", "momentum_buffer must be given"),
        ("e.copy(x, v)", "src must fit the 4 elements of dst, got 6 elements"),
        ("e.copy(v, x, -1)", "offset must be at least 0"),
        ("e.tensor([2**31])", "whole numbers that fit int32"),
        ("e.tensor(['a'])", "real numbers"),
        ("e.zeros(3, 'float64')", "dtype must be one of"),
        ("e.zeros((2**20, 2**20))", "a binding"),
        ("x.reshape(4, -1)", "hold the 6 elements"),
        ("x.permute(0, 0)", "name each of the 2 dimensions once"),
    ],
)
def test_bad_arguments_raise_before_anything_is_queued(engine, call, message):
    shapes = {"x": (2, 3), "v": (4,), "h": (1, 1, 2, 3)}
    scope = {name: engine.tensor(random_array(*shape)) for name, shape in shapes.items()}
    with engine.watched() as names, pytest.raises((TypeError, ValueError), match=message):
        eval(call, {"e": engine, "ids": engine.tensor([0, 1]), "np": np, "fw": fw, **scope})
    assert set(names) <= {"clear"} and np.array_equal(scope["x"], random_array(2, 3))


def test_without_an_adapter_the_error_says_what_to_install(monkeypatch):
    with pytest.raises(fw.webgpu.NoAdapterError, match=r"matches 'abacus'; there are: \w"):
        fw.webgpu.ComputeEngine("abacus")
    monkeypatch.setattr(sys.modules["fusewright.webgpu.adapters"], "adapters", tuple)
    with pytest.raises(fw.webgpu.NoAdapterError, match="libvulkan1"):
        fw.webgpu.ComputeEngine()
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(fw.webgpu.NoAdapterError, match=r"pip install 'fusewright\[webgpu\]'"):
        fw.webgpu.ComputeEngine()


@pytest.mark.kernels
def test_triton_can_be_imported_after_an_engine_was_made():
    script = "import fusewright as fw; x = fw.webgpu.ComputeEngine().zeros(1); import triton; print(x.item())"
    assert (done := python("-c", script)).returncode == 0 and done.stdout == "0.0\n", done.stderr


@pytest.mark.slow
def test_the_training_example_matches_pytorch(engine):
    sys.path.append(str(ROOT / "examples"))
    from train_webgpu import Config, train

    config = Config(hidden_size=24, num_heads=2, num_layers=1, seqlen=16, batch_size=4)
    ours, theirs = np.array(list(train(engine, config, steps=25))).T
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-5:].mean() < 0.8 * ours[0]


def test_the_buffer_of_a_tensor_in_a_reference_cycle_is_reused():
    engine = fw.webgpu.ComputeEngine()
    cycle = [engine.empty((999,))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert engine.zeros(999).numpy().tolist() == [0] * 999
