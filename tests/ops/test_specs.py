"""What must hold for every op, driven by its spec."""

import gc
import importlib
import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_right, kernels
from torch.multiprocessing.reductions import StorageWeakRef

import fusewright as fw
from fusewright.ops import specs
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

SPECS = specs()
every_op = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
CASES = [
    pytest.param(s, shape, id=s.label(shape).replace("×", "x")) for s in SPECS.values() for shape in s.cases
]


def inputs(spec, shape=None, dtype=torch.float32, seed=0):
    args = spec.inputs(Random(dtype, DEVICE, seed), *(shape or spec.cases[2]))
    spec.leaves(args)
    return list(args)


def mapped(change, args):
    return [change(arg) if isinstance(arg, torch.Tensor) and arg.ndim else arg for arg in args]


def seeded_call(function, spec, args):
    torch.manual_seed(1)
    result = function(*args, **spec.options)
    return result if isinstance(result, tuple) else (result,)


def relaid(x, layout):
    """The same values, somewhere awkward in memory."""
    values, poison = x.detach(), torch.nan if x.is_floating_point() else -1
    if layout == "transposed":
        moved = values.transpose(0, -1).contiguous().transpose(0, -1)
    elif layout == "sliced":
        moved = values.new_full((*x.shape[:-1], 2 * x.shape[-1] + 3), poison)[..., 1:-2:2].copy_(values)
    elif layout == "odd address":
        moved = values.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(values)
    else:
        moved = values
    return moved.requires_grad_(x.requires_grad)


LAYOUTS = ["plain", "transposed", "sliced", "odd address"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("spec", "shape"), CASES)
def test_matches_float64(spec, shape, dtype):
    assert_right(spec.op, *inputs(spec, shape, dtype), **spec.options)


@every_op
@settings(max_examples=6)
@given(data=st.data())
def test_any_layout_of_any_argument(spec, data):
    args = inputs(spec, data.draw(st.sampled_from(spec.cases[::2])), DTYPES[-1])
    assert_right(
        spec.op, *mapped(lambda x: relaid(x, data.draw(st.sampled_from(LAYOUTS))), args), **spec.options
    )


def random_shape(spec, draw):
    """Small sizes come more often than large ones. None is 1 where a gradient would be only rounding."""
    most = {"batch": 3, "heads": 3, "kv_heads": 3, "streams": 16, "inputs": 4, "depth": 4, "head_dim": 64}
    most |= {"frequencies": 70, "hidden_size": 128, "outputs": 5} if "depth" in spec.dims else {}
    most |= {"tokens": 20, "seq_len": 20} if {"streams", "heads"} & set(spec.dims) else {}
    most |= {"seq_len": 70} if "k_dim" in spec.dims else {}
    most |= {"tokens": 40, "experts": 9} if "experts" in spec.dims else {}
    most |= {"k_heads": 2, "v_heads": 2, "k_dim": 128, "v_dim": 128, "channels": 64, "kernel_size": 8}
    sizes = {dim: round(most.get(dim, 300) ** draw.random()) for dim in spec.dims}
    for dim in {"kv_len", "vocab_size", "hidden_size", "in_features", "columns", "streams"} & set(sizes):
        sizes[dim] = max(sizes[dim], 3)
    derived = {
        "heads": lambda: sizes["heads"] * sizes["kv_heads"],
        "v_heads": lambda: sizes["v_heads"] * sizes["k_heads"],
        "channels": lambda: 2 * sizes["channels"] + 2,
        "head_dim": lambda: 2 * sizes["head_dim"] + 2,
        "rotary_dim": lambda: 2 * draw.randint(1, sizes["head_dim"]),
        "k": lambda: draw.randint(1, sizes["columns"]),
        "bits": lambda: draw.choice([4, 8]),
        "top_k": lambda: draw.randint(1, sizes["experts"]),
    }
    return tuple(derived[dim]() if dim in derived else sizes[dim] for dim in spec.dims)


@every_op
def test_any_sizes_dtype_and_layouts(spec, pytestconfig):
    for seed in range(100 if pytestconfig.getoption("exhaustive") else 3):
        draw = random.Random(f"{spec.name} {seed}")
        shape, dtype = random_shape(spec, draw), DTYPES[seed % len(DTYPES)]
        args = [
            mapped(partial(relaid, layout=draw.choice(LAYOUTS)), [x])[0] for x in inputs(spec, shape, dtype)
        ]
        print(seed, shape, dtype)
        assert_right(spec.op, *args, **spec.options)


@every_op
def test_a_warm_launch_sees_new_tensors_and_their_alignment(spec):
    for seed, layout in enumerate(["plain", "plain", "odd address", "odd address", "plain"]):
        assert_right(spec.op, *mapped(lambda x: relaid(x, layout), inputs(spec, seed=seed)), **spec.options)  # noqa: B023


@every_op
def test_repeated_calls_take_every_shortcut_and_agree(spec):
    args = inputs(spec)
    with kernels():  # poisoning the outputs turns the quick allocation off
        want = seeded_call(spec.op, spec, args)
    with fw.backend("triton"):
        results = [seeded_call(spec.op, spec, args) for _ in range(3)]
    torch.testing.assert_close(results, [want] * 3, rtol=0, atol=0)


def is_row_wise(spec):
    is_loss = spec.name.endswith("cross_entropy")
    return spec.dims[0] in ("rows", "tokens", "points") and "streams" not in spec.dims and not is_loss


@pytest.mark.parametrize("spec", list(filter(is_row_wise, SPECS.values())), ids=lambda s: s.name)
def test_leading_dimensions_are_free(spec):
    def reshaped(change):
        args = inputs(spec, (6, *spec.cases[1][1:]))
        return mapped(lambda x: change(x) if x.shape == args[0].shape else x, args)

    assert_right(spec.op, *reshaped(lambda x: x[0]), **spec.options)
    assert_right(spec.op, *reshaped(lambda x: x.view(2, 3, -1).transpose(0, 1)), **spec.options)
    assert_right(spec.op, *reshaped(lambda x: x[:1].expand(2, 2, -1)), **spec.options)
    with fw.backend("triton"):
        empty = seeded_call(spec.op, spec, reshaped(lambda x: x.view(2, 3, -1)[:, :0]))
        assert fw.testing.compare(spec.op, *reshaped(lambda x: x[:0]), **spec.options)
    assert all(out.shape[:2] == (2, 0) for out in empty)


@pytest.mark.parametrize("spec", [s for s in SPECS.values() if s.differentiable], ids=lambda s: s.name)
def test_batched_gradients_are_those_of_a_loop(spec):
    args = inputs(spec)
    with kernels():
        outs, leaves = (
            [out for out in seeded_call(spec.op, spec, args) if out.requires_grad],
            spec.leaves(args),
        )
    upstream = [torch.randn(2, *out.shape, device=DEVICE) for out in outs]
    gradients = partial(torch.autograd.grad, outs, leaves, retain_graph=True)
    rows = [gradients([batch[i] for batch in upstream]) for i in range(2)]
    want = tuple(map(torch.stack, zip(*rows, strict=True)))
    for got in (gradients(upstream, is_grads_batched=True), torch.vmap(gradients)(upstream)):
        for ours, theirs in zip(got, want, strict=True):
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@every_op
def test_inputs_are_left_alone(spec):
    args = inputs(spec)
    before = mapped(torch.clone, args)
    with kernels():
        seeded_call(spec.op, spec, args)
    args, before = ([x for x in both if not isinstance(x, fw.QuantizedWeight)] for both in (args, before))
    torch.testing.assert_close(args, before, rtol=0, atol=0)


@every_op
def test_no_plan_keeps_a_tensor_alive(spec):
    args = mapped(lambda x: relaid(x, "sliced"), inputs(spec, spec.cases[1], torch.float16))
    assert_right(spec.op, *args, **spec.options)
    storages = [StorageWeakRef(arg.untyped_storage()) for arg in args if isinstance(arg, torch.Tensor)]
    del args
    gc.collect()
    assert all(storage.expired() for storage in storages)


@every_op
def test_float64_is_for_the_reference(spec):
    args = inputs(spec, dtype=torch.float64)
    assert fw.testing.compare(spec.op, *args, **spec.options)
    with fw.backend("triton"), pytest.raises(TypeError, match=f"{spec.name}.*float64"):
        spec.op(*args, **spec.options)


@every_op
@pytest.mark.parametrize(
    "wrong", [None, [1.0], torch.tensor(1.0), torch.ones(2, 2, dtype=torch.int64)], ids=str
)
def test_a_first_argument_that_is_no_float_tensor_is_named(spec, wrong):
    with pytest.raises((TypeError, ValueError), match=rf"{spec.name}: \w+ must .*, got"):
        spec.op(wrong, *inputs(spec)[1:], **spec.options)


@every_op
def test_registration_passes_opcheck(spec, monkeypatch):
    module, calls = importlib.import_module(f"fusewright.ops.{spec.name}"), []
    op = module.attention_with_lse if spec.name == "attention" else module._op
    lookup = op._lookup
    monkeypatch.setattr(op, "_fast_path", op._slow_path)
    monkeypatch.setattr(op, "_lookup", lambda args: (calls.append(op.normalize_args(*args)), lookup(args))[1])
    with fw.backend("triton"):
        spec.op(*inputs(spec), **spec.options)
        assert set(torch.library.opcheck(op.registered, calls[0]).values()) == {"SUCCESS"}


@pytest.mark.slow
@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(spec, dynamic):
    torch.compiler.reset()
    args = inputs(spec)
    # Inductor has its own random numbers, and on a CPU it needs a C++ compiler.
    compiler = "inductor" if DEVICE.type == "cuda" and spec.name != "sample" else "aot_eager"
    compiled = torch.compile(spec.op, fullgraph=True, dynamic=dynamic, backend=compiler)
    with kernels():
        got = seeded_call(compiled, spec, args)
    with kernels():
        want = seeded_call(spec.op, spec, args)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    if spec.differentiable:
        grads = [
            torch.autograd.grad(sum(out.square().sum() for out in outs), spec.leaves(args))
            for outs in (got, want)
        ]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("linear_gelu", (17, 32, 48)), ("qkv_projection", (3, 40, 24, 8)), ("ffn", (1, 257, 40))],
)
def test_a_small_layer_compiles_with_its_gradient_kernel(name, shape, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(SPECS[name].op, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    args = inputs(SPECS[name], shape, torch.float16)
    with kernels("linear_gradients_kernel"):
        got = seeded_call(compiled, SPECS[name], args)
        got = torch.autograd.grad(sum(out.sum() for out in got), args)
    want = seeded_call(SPECS[name].eager, SPECS[name], args)
    want = torch.autograd.grad(sum(out.sum() for out in want), args)
    torch.testing.assert_close(got, want, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("name", ["rms_norm", "linear_gelu", "attention"])
def test_exports_as_one_operator(name):
    class Wrapper(torch.nn.Module):
        def forward(self, *args):
            return SPECS[name].op(*args, **SPECS[name].options)

    args = tuple(mapped(torch.detach, inputs(SPECS[name])))
    want = Wrapper()(*args)  # which leaves a plan that tracing must not take
    exported = torch.export.export(Wrapper(), args, strict=False)
    assert f"torch.ops.fusewright.{name}" in exported.graph_module.code
    torch.testing.assert_close(exported.module()(*args), want)


@pytest.mark.gpu
@every_op
def test_a_graph_captured_on_a_side_stream_replays_on_new_values(spec):
    args, fresh, graph = inputs(spec), inputs(spec, seed=1), torch.cuda.CUDAGraph()
    with kernels(), torch.no_grad():
        want = seeded_call(spec.op, spec, fresh)
        with torch.cuda.graph(graph):
            got = spec.op(*args, **spec.options)
        for old, new in zip(args, fresh, strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
    torch.manual_seed(1)
    graph.replay()
    torch.testing.assert_close(got if isinstance(got, tuple) else (got,), want, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_runs_on_a_gpu_that_is_not_current(spec):
    for _ in range(2):
        assert_right(spec.op, *mapped(lambda x: x.to("cuda:1"), inputs(spec)), **spec.options)
