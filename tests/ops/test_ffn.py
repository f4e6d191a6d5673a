"""`ffn` and `linear_gelu`, beyond what their specs test."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, GPU, IS_HOPPER, assert_right, kernels
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.linear_gelu.reference import ACTIVATIONS
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

FUSED = ("ffn_kernel", "ffn_input_gradient_kernel", "ffn_weight_gradients_kernel")
narrow_and_wide = pytest.mark.parametrize("hidden_size", [24, 260])


def inputs(rows=20, hidden_size=24, intermediate_size=40, out_features=None, dtype=torch.float32):
    """x, w1, b1, w2, b2 and a residual."""
    random, out_features = Random(dtype, DEVICE), out_features or hidden_size
    fc1 = random.weight(intermediate_size, hidden_size), random(intermediate_size)
    fc2 = random.weight(out_features, intermediate_size), random(out_features)
    return [t.requires_grad_() for t in (random(rows, hidden_size), *fc1, *fc2, random(rows, out_features))]


def block(x, w1, b1, w2, b2, residual, *, seed=0, **options):
    torch.manual_seed(seed)
    return fw.ffn(x, w1, b1, w2, b2, residual=residual, **options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_is_the_formula(activation):
    x, w1, b1, w2, b2, r = args = inputs(dtype=torch.float64)
    z = x @ w1.T + b1
    act = {
        "gelu": z * torch.special.ndtr(z),
        "gelu_tanh": z / 2 * (1 + ((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)).tanh()),
        "relu": z.clamp(min=0),
        "silu": z * z.sigmoid(),
    }[activation]
    torch.testing.assert_close(block(*args, activation=activation), r + act @ w2.T + b2)


@narrow_and_wide
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation, dtype, hidden_size):
    with kernels(*(FUSED if hidden_size <= 256 else ("linear_gelu_kernel", "activation_backward_kernel"))):
        assert_right(block, *inputs(hidden_size=hidden_size, dtype=dtype), activation=activation)


@given(data=st.data())
def test_any_sizes_with_any_optional_argument_missing(data):
    sizes = [data.draw(st.integers(2, limit)) for limit in (150, 256, 200, 256)]
    args = inputs(*sizes, dtype=DTYPES[-1])
    for i in (2, 4, 5):
        args[i] = args[i] if data.draw(st.booleans()) else None
    assert_right(block, *args, dropout_p=data.draw(st.sampled_from([0.0, 0.3])))


@pytest.mark.parametrize("sizes", [(20, 24, 40), (70, 24, 140), (20, 260, 40)], ids=str)
def test_dropout_after_the_activation(sizes):
    assert_right(block, *inputs(*sizes), dropout_p=0.2, activation_dropout_p=0.3)


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_split_k_is_correct_and_deterministic(p):
    args = inputs(20, 128, 600)
    assert_right(block, *args, dropout_p=p)
    with fw.backend("triton"):  # reuses the workspace that the previous call left
        assert torch.equal(block(*args, dropout_p=p), block(*args, dropout_p=p))


def many_float32_tokens():
    """Enough for the split float16 products."""
    if GPU and not IS_HOPPER:
        pytest.skip("other GPUs keep to 3xTF32")
    return [t.detach() for t in inputs(40_001 if GPU else 70, 100, 70)]


@pytest.mark.parametrize(
    ("x_scale", "w1_scale", "w2_scale"), [(1, 1, 1), (1e-20, 1e20, 1e-12), (1e34, 1e-9, 1e-3), (1e-25, 1, 1)]
)
def test_split_products_are_accurate_far_outside_the_range_of_float16(x_scale, w1_scale, w2_scale):
    x, w1, b1, w2, _, _ = many_float32_tokens()
    args = x * x_scale, w1 * w1_scale, b1 * (x_scale * w1_scale), w2 * w2_scale
    with kernels("ffn_split_weights_kernel"):
        assert_right(block, *[arg.requires_grad_() for arg in args], None, None)


def test_split_products_keep_small_tokens_and_units_accurate_beside_huge_ones():
    x, w1, b1, w2, b2, r = many_float32_tokens()
    x[::2] *= 1e12
    w1[::3] *= 1e10
    w2[:, ::3] *= 1e-10
    with kernels("ffn_split_weights_kernel"):
        assert_right(lambda *a: block(*a)[1::2], *[t.requires_grad_() for t in (x, w1, b1, w2, b2, r)])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_split_products_keep_a_bad_value_to_the_results_that_depend_on_it(bad):
    x, _, _, w2, *_ = args = many_float32_tokens()
    x[3, 5] = w2[7, 9] = bad
    with kernels("ffn_split_weights_kernel"):
        out = block(*args)
    exact = block(*[arg.double() for arg in args])
    finite = exact.isfinite()
    assert torch.equal(out.isfinite(), finite)
    torch.testing.assert_close(out[finite].double(), exact[finite], rtol=0, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")
@pytest.mark.parametrize(
    ("sizes", "dtype", "is_bare", "dropout_p"),
    [
        ((100_000, 128, 512), torch.bfloat16, False, 0.0),
        ((70_001, 104, 424, 72), torch.float16, False, 0.1),
        ((70_001, 100, 200, 70), torch.float32, False, 0.1),
        ((40_000, 128, 8), torch.bfloat16, True, 0.0),
    ],
    ids=str,
)
def test_the_warp_specialised_kernel(sizes, dtype, is_bare, dropout_p):
    x, w1, b1, w2, b2, r = (arg.detach() for arg in inputs(*sizes, dtype=dtype))
    others = (w1, None, w2, None, None) if is_bare else (w1, b1, w2, b2, r)
    options = {"dropout_p": dropout_p, "activation_dropout_p": dropout_p}
    with kernels("ffn_hopper_kernel"):
        assert_right(block, x, *others, **options)
        first, *later = (block(x, *others, **options) for _ in range(20))
    assert all(torch.equal(first, each) for each in later)
    with kernels("ffn_kernel"):  # TMA cannot read this one
        assert_right(block, torch.cat((x.flatten()[:1], x.flatten()))[1:].view_as(x), *others, **options)


@pytest.mark.gpu
@pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")
def test_the_warp_specialised_kernel_keeps_a_float32_residual():
    def under_autocast(*args):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return block(*args, args[0])

    with kernels("ffn_hopper_kernel"):
        assert_right(under_autocast, *[arg.detach() for arg in inputs(50_001, 120, 192)[:5]])


@pytest.mark.parametrize(("rows", "launches"), [(0, 1), (1024, 1), (1025, 2), (4099, 2)])
@pytest.mark.parametrize("hidden_size", [1, 257])
def test_the_b2_gradient_sums_every_row(rows, launches, hidden_size):
    from fusewright.ops.ffn import _bias_gradient

    grad = (3 * Random(DTYPES[-1], DEVICE)(hidden_size, rows).T).round()  # integers sum exactly
    with kernels() as names:
        assert torch.equal(_bias_gradient(grad), grad.double().sum(0).to(grad.dtype))
    assert names == ["sum_splits_kernel"] * launches


def test_the_forward_is_one_launch_and_saves_no_activation_but_its_input():
    args, saved = inputs(), []
    with (
        kernels() as names,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        block(*args, dropout_p=0.5)
    assert names == ["ffn_kernel"]
    assert [t.data_ptr() for t in saved if t.ndim] == [t.data_ptr() for t in args[:5]]


@narrow_and_wide
def test_frozen_inputs(hidden_size):
    args = inputs(rows=3, hidden_size=hidden_size)
    for needs_grad in [[False] * 6, *torch.eye(6, dtype=torch.bool).tolist()]:
        assert_right(
            block,
            *[arg.requires_grad_(flag) for arg, flag in zip(args, needs_grad, strict=True)],
            dropout_p=0.2,
        )


@narrow_and_wide
@pytest.mark.parametrize("p", [0.0, 0.4])
def test_the_input_as_its_own_residual(hidden_size, p):
    assert_right(lambda *a: block(*a, a[0], dropout_p=p).sum(), *inputs(hidden_size=hidden_size)[:5])


@narrow_and_wide
def test_second_derivatives(hidden_size):
    def penalty(*args):
        return torch.autograd.grad(block(*args, dropout_p=0.2).square().sum(), args[0], create_graph=True)[0]

    assert_right(penalty, *inputs(rows=4, hidden_size=hidden_size))


def test_the_backward_uses_the_backend_of_the_forward():
    with fw.backend("triton"):
        out = block(*inputs())
    grad_out = torch.randn_like(out)
    saved = grad_out.clone()
    with kernels(*FUSED[1:]), fw.backend("reference"):
        out.backward(grad_out)
    assert torch.equal(grad_out, saved)


@narrow_and_wide
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast_keeps_a_float32_residual(hidden_size, dtype):
    def under_autocast(*args):
        with torch.autocast(DEVICE.type, dtype=dtype):
            return block(*args, args[0], dropout_p=0.1), fw.ffn(*args)

    with kernels():
        assert [out.dtype for out in under_autocast(*inputs(hidden_size=hidden_size)[:5])] == [
            torch.float32,
            dtype,
        ]
    assert_right(under_autocast, *inputs(hidden_size=hidden_size)[:5])


@narrow_and_wide
def test_dropout_scales_or_drops_the_branch_and_never_the_residual(hidden_size, path):
    *args, r = inputs(rows=256, hidden_size=hidden_size)
    branch, out = fw.ffn(*args), block(*args, r, dropout_p=0.25)
    dropped = out == r
    torch.testing.assert_close(out, torch.where(dropped, r, r + branch / 0.75), rtol=1e-4, atol=1e-4)
    assert torch.equal(block(*args, r, dropout_p=1), r)
    assert torch.equal(block(*args, r, dropout_p=0.25), out)

    # The drop rate is p, and independent between neighbours and between seeds.
    other = block(*args, r, dropout_p=0.25, seed=1) == r
    pairs = (dropped[1:] & dropped[:-1], dropped[:, 1:] & dropped[:, :-1], dropped & other)
    for events, probability in [(dropped, 0.25), *[(pair, 0.25**2) for pair in pairs]]:
        assert abs(events.double().mean() - probability) < 5 * (probability / events.numel()) ** 0.5


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(reentrant, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "triton")  # the recomputation may run in autograd's thread
    grads = []
    for wrap in (lambda f, *a: f(*a), lambda f, *a: checkpoint(f, *a, use_reentrant=reentrant)):
        args = inputs()[:5]
        torch.manual_seed(3)
        with kernels(*FUSED):
            wrap(lambda *a: fw.ffn(*a, dropout_p=0.5), *args).square().sum().backward()
        grads.append([arg.grad for arg in args])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@narrow_and_wide
def test_dropout_and_a_residual_under_compile(hidden_size):
    torch.compiler.reset()

    def function(x, w1, b1, w2, b2, residual):
        dropouts = {"dropout_p": 0.5, "activation_dropout_p": 0.2}
        return fw.ffn(x, w1, b1, w2, b2, residual=residual, activation="silu", **dropouts)

    args, results = inputs(hidden_size=hidden_size), []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        with kernels():
            out = run(*args)
            results.append((out, torch.autograd.grad(out.square().sum(), args)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_linear_gelu_is_the_composition(approximate):
    x, w = inputs()[:2]
    with kernels("linear_gelu_kernel"), torch.no_grad():
        ours = fw.linear_gelu(3 * x, w, approximate=approximate)
    torch.testing.assert_close(ours, F.gelu(3 * x @ w.T, approximate=approximate), rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match="linear_gelu: approximate must be one of none, tanh, got 'fast'"):
        fw.linear_gelu(x, w, approximate="fast")


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (1, lambda w: w.T, r"w1 must have shape \[hidden, 24\], got \[24, 40\]"),
        (2, lambda b: b[1:], r"b1 must have shape \[40\]"),
        (3, lambda w: w.T, r"w2 must have shape \[outputs, 40\]"),
        (4, lambda b: b.half(), "b2 must have the input's dtype"),
        (5, lambda r: r[0], r"residual must have shape \[20, 24\]"),
        (5, lambda r: r.half(), "residual must have the input's dtype"),
        (5, lambda r: True, "residual must be a tensor"),
    ],
)
def test_bad_tensors_are_named(index, change, message, path):
    args = inputs()
    args[index] = change(args[index])
    with pytest.raises((TypeError, ValueError), match=f"ffn: {message}"):
        block(*args)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", "tanh"),
        ("activation", F.gelu),
        ("activation_dropout_p", 1.5),
        *[("dropout_p", p) for p in (-0.1, 1.5, None, torch.nan)],
    ],
    ids=str,
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"ffn: {name} must"):
        block(*inputs(), **{name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden_size", [64, 128, 256])
@pytest.mark.parametrize("rows", [500, 2000, 5000, 70_001])  # one for each tile config
def test_real_sizes_are_correct_and_deterministic(rows, hidden_size, dtype):
    args = inputs(rows, hidden_size, 4 * hidden_size, dtype=dtype)
    assert_right(block, *args)
    with kernels(*FUSED[1:]):
        first, second = (torch.autograd.grad(block(*args), args, args[5]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "expected"),
    [
        ((512, 128, 512), torch.float32, ["ffn_kernel"]),
        ((3000, 128, 2048), torch.float32, ["activation_kernel"]),
        pytest.param(
            (5000, 128, 512),
            torch.float32,
            ["ffn_split_weights_kernel", "ffn_kernel"],
            marks=pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90"),
        ),
        ((16, 256, 4096), torch.bfloat16, ["linear_gelu_kernel"]),
        ((4096, 128, 8192), torch.bfloat16, ["ffn_kernel"]),
        ((16_383, 256, 512), torch.bfloat16, ["activation_kernel"]),
        ((16_384, 256, 512), torch.bfloat16, ["ffn_kernel"]),
        ((4500, 768, 3072), torch.bfloat16, ["activation_kernel"]),
        ((8192, 2048, 4096), torch.bfloat16, ["activation_kernel"]),
    ],
    ids=str,
)
def test_what_auto_picks_for_training(sizes, dtype, expected):
    from fusewright.runtime.launch import recorded_launches

    args = inputs(*sizes, dtype=dtype)
    with recorded_launches() as names:
        block(*args)
    assert names == expected
    assert fw.testing.compare(block, *args, dropout_p=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden_size", "expected"), [(1536, ["linear_gelu_kernel"]), (1537, [])])
def test_what_auto_picks_for_wide_inference(hidden_size, expected):
    from fusewright.runtime.launch import recorded_launches

    with recorded_launches() as names, torch.no_grad():
        block(*inputs(300, hidden_size, 512, dtype=torch.bfloat16))
    assert names == expected


@pytest.mark.gpu
def test_wide_training_in_a_graph_takes_our_kernels_though_its_warm_up_did_not():
    from fusewright.runtime.launch import recorded_launches

    def step():
        out = fw.ffn(*args)
        return out.detach(), torch.autograd.grad(out.square().sum(), args)

    args, graph = inputs(200, 300, 333)[:5], torch.cuda.CUDAGraph()
    expected = step()
    with recorded_launches() as names, torch.cuda.graph(graph):
        captured = step()
    graph.replay()
    assert names == ["activation_kernel", "activation_backward_kernel"]
    torch.testing.assert_close(captured, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_activation_after_cublas(dtype):
    from fusewright.ops.linear_gelu.kernels import plan_after_cublas

    x, w, b = (arg.detach() for arg in inputs(70, dtype=dtype)[:3])
    with kernels("activation_kernel"):
        out, preact = plan_after_cublas(x, w, "gelu")(x, w, b)
    torch.testing.assert_close(
        (out, preact), (F.gelu(F.linear(x, w, b)), F.linear(x, w, b)), rtol=1e-2, atol=1e-4
    )


@pytest.mark.parametrize(
    ("sizes", "needs"),
    [
        ((3, 48, 272), (True, True, True)),
        ((130, 70, 261), (True, True, True)),
        ((130, 70, 261), (True, False, False)),
        ((130, 70, 261), (False, True, False)),
        ((130, 70, 261), (False, False, True)),
        ((530, 144, 144), (True, True, True)),
        pytest.param((530, 1040, 1040), (True, True, True), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_small_layer_trains_in_three_launches(sizes, needs):
    args = [
        arg.requires_grad_(need)
        for arg, need in zip(inputs(*sizes, dtype=torch.float16), needs, strict=False)
    ]
    assert_right(fw.linear_gelu, *args)
    with kernels() as names:
        fw.linear_gelu(*args).sum().backward()
    assert names == ["linear_gelu_kernel", "activation_backward_kernel", "linear_gradients_kernel"]


def test_a_small_layer_without_rows_has_gradients_of_zero():
    x, w, b = inputs(0, dtype=torch.float16)[:3]
    with kernels("linear_gradients_kernel"):
        fw.linear_gelu(x, w, b).sum().backward()
    assert x.grad.shape == x.shape and not w.grad.any() and not b.grad.any()


@pytest.mark.gpu
def test_tf32_is_used_only_while_pytorch_allows_it():
    args, errors = inputs(5000, 128, 512), []
    exact = block(*[arg.double() for arg in args])
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        with kernels("ffn_kernel"):
            errors.append((block(*args) - exact).abs().max())
    assert errors[0] == errors[2] < 1e-5 < errors[1] < 2e-2


@pytest.mark.gpu
def test_each_graph_replay_drops_other_elements_and_follows_the_seed():
    args, graph, results = inputs(dtype=torch.bfloat16)[:5], torch.cuda.CUDAGraph(), []
    with kernels("ffn_kernel"), torch.no_grad():
        fw.ffn(*args, dropout_p=0.5)
        with torch.cuda.graph(graph):
            out = fw.ffn(*args, dropout_p=0.5)
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        results.append(out.clone())
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])
