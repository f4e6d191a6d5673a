"""`ffn` and `linear_gelu`, beyond what their specs test."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_right, kernels
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.linear_gelu.reference import ACTIVATIONS
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

FUSED = ("ffn_kernel", "ffn_input_gradient_kernel", "ffn_weight_gradients_kernel")
narrow_and_wide = pytest.mark.parametrize("width", [24, 260])


def inputs(rows=20, width=24, hidden=40, outputs=None, dtype=torch.float32):
    """x, w1, b1, w2, b2 and a residual."""
    random, outputs = Random(dtype, DEVICE), outputs or width
    layers = random.weight(hidden, width), random(hidden), random.weight(outputs, hidden), random(outputs)
    return [t.requires_grad_() for t in (random(rows, width), *layers, random(rows, outputs))]


def block(*args, seed=0, **options):
    torch.manual_seed(seed)
    return fw.ffn(*args[:5], residual=args[5], **options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_is_the_formula(activation):
    x, w1, b1, w2, b2, r = args = inputs(dtype=torch.float64)
    z = x @ w1.T + b1
    hidden = {
        "gelu": z * torch.special.ndtr(z),
        "gelu_tanh": z / 2 * (1 + ((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)).tanh()),
        "relu": z.clamp(min=0),
        "silu": z * z.sigmoid(),
    }[activation]
    torch.testing.assert_close(block(*args, activation=activation), r + hidden @ w2.T + b2)


@narrow_and_wide
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation, dtype, width):
    with kernels(*(FUSED if width <= 256 else ("linear_gelu_kernel", "activation_backward_kernel"))):
        assert_right(block, *inputs(width=width, dtype=dtype), activation=activation)


@given(data=st.data())
def test_any_sizes_with_any_parts_missing(data):
    sizes = [data.draw(st.integers(2, most)) for most in (150, 256, 200, 256)]
    args = inputs(*sizes, dtype=DTYPES[-1])
    for i in (2, 4, 5):
        args[i] = args[i] if data.draw(st.booleans()) else None
    assert_right(block, *args, dropout_p=data.draw(st.sampled_from([0.0, 0.3])))


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_few_tokens_share_their_hidden_units_and_give_the_same_bits_every_time(p):
    args = inputs(20, 128, 600)
    assert_right(block, *args, dropout_p=p)
    with fw.backend("triton"):  # with the scratch memory as the call before left it
        assert torch.equal(block(*args, dropout_p=p), block(*args, dropout_p=p))


@pytest.mark.parametrize(("rows", "launches"), [(0, 1), (1024, 1), (1025, 2), (4099, 2)])
@pytest.mark.parametrize("width", [1, 257])
def test_the_last_bias_sums_every_row(rows, launches, width):
    from fusewright.ops.ffn import _bias_gradient

    grad = (3 * Random(DTYPES[-1], DEVICE)(width, rows).T).round()  # whole numbers, whose sums are exact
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
def test_frozen_inputs(width):
    args = inputs(rows=3, width=width)
    for wanted in [[False] * 6, *torch.eye(6, dtype=torch.bool).tolist()]:
        assert_right(
            block, *[arg.requires_grad_(flag) for arg, flag in zip(args, wanted, strict=True)], dropout_p=0.2
        )


@narrow_and_wide
@pytest.mark.parametrize("p", [0.0, 0.4])
def test_the_input_as_its_own_residual(width, p):
    assert_right(lambda *a: block(*a, a[0], dropout_p=p).sum(), *inputs(width=width)[:5])


@narrow_and_wide
def test_second_derivatives(width):
    def penalty(*args):
        return torch.autograd.grad(block(*args, dropout_p=0.2).square().sum(), args[0], create_graph=True)[0]

    assert_right(penalty, *inputs(rows=4, width=width))


def test_the_backward_follows_the_path_of_the_forward():
    with fw.backend("triton"):
        out = block(*inputs())
    upstream = torch.randn_like(out)
    saved = upstream.clone()
    with kernels(*FUSED[1:]), fw.backend("reference"):
        out.backward(upstream)
    assert torch.equal(upstream, saved)


@narrow_and_wide
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast_keeps_a_float32_residual(width, dtype):
    def lowered(*args):
        with torch.autocast(DEVICE.type, dtype=dtype):
            return block(*args, args[0], dropout_p=0.1), fw.ffn(*args)

    with kernels():
        assert [out.dtype for out in lowered(*inputs(width=width)[:5])] == [torch.float32, dtype]
    assert_right(lowered, *inputs(width=width)[:5])


@narrow_and_wide
def test_dropout_scales_or_drops_the_branch_and_never_the_residual(width, path):
    *args, r = inputs(rows=256, width=width)
    branch, out = fw.ffn(*args), block(*args, r, dropout_p=0.25)
    dropped = out == r
    torch.testing.assert_close(out, torch.where(dropped, r, r + branch / 0.75), rtol=1e-4, atol=1e-4)
    assert torch.equal(block(*args, r, dropout_p=1), r)
    assert torch.equal(block(*args, r, dropout_p=0.25), out)

    # At the right rate, and unrelated between neighbours and between seeds.
    other = block(*args, r, dropout_p=0.25, seed=1) == r
    pairs = (dropped[1:] & dropped[:-1], dropped[:, 1:] & dropped[:, :-1], dropped & other)
    for events, chance in [(dropped, 0.25), *[(pair, 0.25**2) for pair in pairs]]:
        assert abs(events.double().mean() - chance) < 5 * (chance / events.numel()) ** 0.5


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
def test_dropout_and_a_residual_under_compile(width):
    torch.compiler.reset()

    def function(*args):
        return fw.ffn(*args[:5], residual=args[5], dropout_p=0.5, activation="silu")

    args, results = inputs(width=width), []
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
        *[("dropout_p", p) for p in (-0.1, 1.5, None, torch.nan)],
    ],
    ids=str,
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"ffn: {name} must"):
        block(*inputs(), **{name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("rows", [500, 2000, 5000, 70_001])  # one for each choice of tile
def test_real_sizes_are_right_and_the_same_every_time(rows, width, dtype):
    args = inputs(rows, width, 4 * width, dtype=dtype)
    assert_right(block, *args)
    with kernels(*FUSED):
        first, second = (torch.autograd.grad(block(*args), args, args[5]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "expected"),
    [
        ((512, 128, 512), torch.float32, ["ffn_kernel"]),
        ((5000, 128, 512), torch.float32, []),
        ((16, 256, 4096), torch.bfloat16, []),
        ((4096, 128, 8192), torch.bfloat16, ["ffn_kernel"]),
        ((16_383, 256, 512), torch.bfloat16, []),
        ((16_384, 256, 512), torch.bfloat16, ["ffn_kernel"]),
        ((4500, 768, 3072), torch.bfloat16, []),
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
@pytest.mark.parametrize(("width", "expected"), [(1536, ["linear_gelu_kernel"]), (1537, [])])
def test_what_auto_picks_for_wide_inference(width, expected):
    from fusewright.runtime.launch import recorded_launches

    with recorded_launches() as names, torch.no_grad():
        block(*inputs(300, width, 512, dtype=torch.bfloat16))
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
        out, before = plan_after_cublas(x, w, "gelu")(x, w, b)
    torch.testing.assert_close(
        (out, before), (F.gelu(F.linear(x, w, b)), F.linear(x, w, b)), rtol=1e-2, atol=1e-4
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
