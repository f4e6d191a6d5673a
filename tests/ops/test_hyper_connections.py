"""`sinkhorn`, `stream_mix`, `mhc_pre` and `mhc_post`, beyond what their specs test."""

import pytest
import torch
from support import DEVICE, DTYPES, assert_right, kernels
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops import specs
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

SPECS = specs()


def inputs(name, *shape, dtype=torch.float32):
    return SPECS[name].leaves(SPECS[name].inputs(Random(dtype, DEVICE), *shape))


def dynamic_form(x, *parameters, tap=lambda streams: 0, **options):
    """`tap` is called on the streams between `mhc_pre` and `mhc_post`, and its result is added."""
    post, comb, collapsed, streams = fw.mhc_pre(x, *parameters, **{"iters": 3, **options})
    return fw.mhc_post(streams, collapsed.tanh(), post, comb) + tap(streams)


def static_form(x, transformed, res, pre, post):
    return fw.stream_mix(x, transformed, fw.sinkhorn(res, iters=3), pre, post)


FORMS = pytest.mark.parametrize(("name", "form"), [("stream_mix", static_form), ("mhc_pre", dynamic_form)])


def test_a_cyclic_shift_moves_each_stream_to_the_next(path):
    x, y = torch.randn(2, 5, 3, 8, device=DEVICE)
    eye, zeros = torch.eye(3, device=DEVICE), torch.zeros(3, 3, device=DEVICE)
    shift = eye.roll(1, 1)  # shift[i, i + 1] = 1
    assert torch.equal(fw.stream_mix(x, y, shift, zeros, zeros), x.roll(1, -2))
    assert torch.equal(fw.stream_mix(x, y, zeros, shift, eye), y.roll(1, -2))
    assert torch.equal(fw.stream_mix(x, y, zeros, eye, shift), y.roll(1, -2))
    out = fw.mhc_post(x, y[:, 0], eye[2].expand(5, 3), shift.expand(5, 3, 3))
    assert torch.equal(out, x.roll(1, -2) + eye[2, :, None] * y[:, :1])


@pytest.mark.parametrize("name", ["sinkhorn", "stream_mix", "mhc_pre", "mhc_post"])
def test_the_reference_is_the_formula(name):
    args = inputs(name, *SPECS[name].cases[2], dtype=torch.float64)
    torch.testing.assert_close(SPECS[name].op(*args), SPECS[name].eager(*args), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("iters", [1, 2, 6, 7, 23])  # the backward pass works in segments of five
def test_sinkhorn_differentiates_steps_that_have_not_converged(iters):
    logits = (4 * torch.randn(6, 5, 5, device=DEVICE)).requires_grad_()
    assert_right(fw.sinkhorn, logits, iters=iters, eps=1e-3)
    assert (fw.sinkhorn(logits, iters=iters).sum(-1) - 1).abs().max() > 1e-3


@pytest.mark.parametrize("size", [1e2, 1e4, 1e30])
def test_extreme_logits_give_finite_results(size, path):
    logits = (size * torch.randn(9, 3, 3, device=DEVICE)).requires_grad_()
    x, fn, scale, base = args = inputs("mhc_pre", 4, 3, 8)
    for out, leaves in ((fw.sinkhorn(logits), [logits]), (dynamic_form(x, fn, scale, base * size), args)):
        grads = torch.autograd.grad(out, leaves, torch.randn_like(out))
        assert all(tensor.isfinite().all() for tensor in (out, *grads))


def test_each_direction_of_sinkhorn_is_one_launch_and_only_the_logits_are_saved():
    (logits,), saved = inputs("sinkhorn", 7, 3), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with kernels() as names, hooks:
        fw.sinkhorn(logits).backward(logits.detach())
    assert names == ["sinkhorn_kernel", "sinkhorn_backward_kernel"]
    assert [t.data_ptr() for t in saved] == [logits.data_ptr()]


@FORMS
@pytest.mark.parametrize("n", range(1, 17) if DEVICE.type == "cuda" else [5, 8, 16])
def test_every_number_of_streams(name, form, n):
    assert_right(form, *inputs(name, 3, n, 20, dtype=DTYPES[-1]))


@FORMS
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_float32_parameters_with_16_bit_streams(name, form, dtype):
    args = [arg.detach().to(dtype) if arg.ndim == 3 else arg for arg in inputs(name, 21, 4, 40)]
    assert_right(form, *SPECS[name].leaves(args))


@FORMS
def test_frozen_inputs(name, form):
    args = inputs(name, 3, 2, 8)
    for needs_grad in [[False] * len(args), *torch.eye(len(args), dtype=torch.bool).tolist()]:
        assert_right(form, *[arg.requires_grad_(flag) for arg, flag in zip(args, needs_grad, strict=True)])


@FORMS
def test_any_leading_dimensions(name, form):
    def reshaped(change):
        return [change(arg) if arg.ndim == 3 else arg for arg in inputs(name, 6, 3, 8)]

    assert_right(form, *reshaped(lambda x: x[0]))
    assert_right(lambda *args: form(*args).sum(), *reshaped(lambda x: x.view(2, 3, 3, 8).transpose(0, 1)))
    assert_right(form, *reshaped(lambda x: x[:1].expand(6, 3, 8)))
    with fw.backend("triton"):
        assert fw.testing.compare(form, *reshaped(lambda x: x.view(2, 3, 3, 8)[:, :0]))


@FORMS
def test_second_derivatives(name, form):
    def penalty(*args):
        return torch.autograd.grad(form(*args).square().sum(), args[0], create_graph=True)[0]

    assert_right(penalty, *inputs(name, 3, 2, 8))


@FORMS
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast(name, form, dtype):
    """A residual stream stays float32, though the branch returns 16 bits."""

    def under_autocast(*args):
        with torch.autocast(DEVICE.type, dtype=dtype):
            if form is static_form:
                return static_form(args[0], args[1].to(dtype), *args[2:])
            post, comb, collapsed, streams = fw.mhc_pre(*args, iters=3)
            return fw.mhc_post(streams, collapsed @ args[1][:8, :8], post, comb)

    args = inputs(name, 5, 2, 8)
    assert under_autocast(*args).dtype == torch.float32
    assert_right(under_autocast, *args)


@FORMS
def test_the_incoming_gradient_is_not_modified(name, form):
    with kernels():
        out = form(*inputs(name, 3, 2, 8))
        grad_out = torch.randn_like(out)
        saved = grad_out.clone()
        out.backward(grad_out)
    assert torch.equal(grad_out, saved)


def test_the_gradient_of_the_streams_is_written_once():
    x, *parameters = inputs("mhc_pre", 3, 4, 50)
    full_size_ops = []

    class RecordOutputs(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if getattr(result, "shape", None) == x.shape and not function.is_view and not result.is_meta:
                full_size_ops.append(function.__name__)
            return result

    with kernels("mhc_streams_backward_kernel"):
        out = dynamic_form(x, *parameters)
        grad_out = torch.randn_like(out)
        with RecordOutputs():
            torch.autograd.grad(out, x, grad_out)
    interpreter_ops = ("set_", "copy_")
    assert [name for name in full_size_ops if not name.startswith(interpreter_ops)] == [
        "empty_strided.default"
    ]


@pytest.mark.parametrize(
    "tap",
    [
        torch.sin,
        lambda streams: streams.register_hook(lambda grad: 2 * grad) and 0,
        lambda streams: fw.mhc_post(streams, streams[:, 0], streams[:, :, 0], streams[:, :, :3]),
    ],
    ids=["another consumer", "a hook", "a second mhc_post"],
)
def test_the_passed_through_streams_may_have_other_uses(tap):
    def function(x, *parameters):
        post, comb, collapsed, streams = fw.mhc_pre(x, *parameters, iters=3)
        streams = streams.view_as(x) if streams is x else streams  # the reference returns x itself
        return fw.mhc_post(streams, collapsed, post, comb) + tap(streams)

    assert_right(function, *inputs("mhc_pre", 4, 3, 8))


def test_the_deferred_gradient_can_be_read():
    args, captured = inputs("mhc_pre", 4, 3, 8), []
    with kernels():
        out = dynamic_form(*args, tap=lambda streams: captured.append(streams) or 0)
        grad_streams = torch.autograd.grad(out.sum(), [*captured, *args], retain_graph=True)[0]
        captured[0].retain_grad()
        out.sum().backward()
    expected = fw.mhc_pre(*args, iters=3)[1].sum(-1, keepdim=True).expand_as(out)
    torch.testing.assert_close(
        [torch.tensor(grad_streams.tolist()).to(DEVICE), captured[0].grad], [expected] * 2
    )


def test_mhc_post_accepts_x_in_place_of_the_passed_through_streams():
    def function(x, *parameters):
        post, comb, collapsed, _ = fw.mhc_pre(x, *parameters, iters=3)
        return fw.mhc_post(x, collapsed, post, comb)

    assert_right(function, *inputs("mhc_pre", 4, 3, 8))


@pytest.mark.parametrize("used", range(4))
def test_any_one_result_of_mhc_pre_may_be_the_only_one_used(used):
    assert_right(lambda *args: fw.mhc_pre(*args, iters=3)[used] * 2, *inputs("mhc_pre", 4, 3, 8))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "triton")  # the recomputation may run in autograd's thread
    grads = []
    for function in (dynamic_form, lambda *args: checkpoint(dynamic_form, *args, use_reentrant=reentrant)):
        args = inputs("mhc_pre", 4, 3, 8)
        with kernels("mhc_streams_backward_kernel"):
            function(*args).square().sum().backward()
        grads.append([arg.grad for arg in args])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "index", "change", "message"),
    [
        ("sinkhorn", 0, lambda t: t[:, :2], r"logits must have shape \[..., n, n\]"),
        ("sinkhorn", 0, lambda t: t.new_ones(17, 17), "logits must .* n from 1 to 16"),
        ("stream_mix", 0, lambda t: t.new_ones(2, 17, 8), "x must .* n from 1 to 16"),
        ("stream_mix", 1, lambda t: t[:1], r"transformed must have shape \[2, 3, 8\]"),
        ("stream_mix", 1, lambda t: t.half(), "transformed must have the input's dtype"),
        ("stream_mix", 3, lambda t: t[:2], r"h_pre must have shape \[3, 3\], got \[2, 3\]"),
        ("mhc_pre", 1, lambda t: t.T, r"fn must have shape \[15, 24\]"),
        ("mhc_pre", 2, lambda t: t.half(), "scale must have the input's dtype"),
        ("mhc_pre", 3, lambda t: None, "base must be a tensor"),
        ("mhc_post", 1, lambda t: t.half(), "y must have the input's dtype"),
        ("mhc_post", 3, lambda t: t[0], r"comb must have shape \[2, 3, 3\]"),
    ],
)
def test_bad_tensors_are_named(name, index, change, message, path):
    args = inputs(name, *(2, 3, 8)[: len(SPECS[name].dims)])
    args[index] = change(args[index])
    with pytest.raises((TypeError, ValueError), match=f"{name}: {message}"):
        SPECS[name].op(*args)


@pytest.mark.parametrize(
    ("name", "value"), [("iters", 0), ("iters", 10**6), ("iters", 2.0), ("eps", -1), ("norm_eps", torch.nan)]
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"mhc_pre: {name} must"):
        fw.mhc_pre(*inputs("mhc_pre", 2, 3, 8), **{name: value})


@pytest.mark.gpu
@FORMS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(32_768, 4, 128), (700, 4, 4096), (900, 8, 1000)], ids=str)
def test_real_sizes_are_correct_and_deterministic(name, form, dtype, shape):
    args = inputs(name, *shape, dtype=dtype)
    assert_right(form, *args)
    with kernels():
        first, second = (torch.autograd.grad(form(*args), args, args[0] / 64) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


SINGLE_PASS = ("mhc_project_collapse_kernel", "mhc_single_pass_backward_kernel")


@pytest.fixture
def single_pass(monkeypatch):
    """At any number of tokens. No other test may use the same shapes, since plans are cached."""
    from fusewright.ops.mhc_pre import projection, single_pass

    monkeypatch.setattr(projection, "MIN_SINGLE_PASS_BYTES", 0)
    monkeypatch.setattr(single_pass, "MIN_BYTES", 0)
    if not projection.takes_single_pass(*inputs("mhc_pre", 1, 4, 1024, dtype=torch.bfloat16)[:2]):
        pytest.skip("needs Hopper or the interpreter")


@pytest.mark.parametrize(
    ("form", "tokens", "width"),
    [
        (dynamic_form, 19, 1024),
        pytest.param(fw.mhc_pre, 2, 3072, marks=pytest.mark.slow),
        pytest.param(fw.mhc_pre, 2051, 7168, marks=pytest.mark.gpu),
        pytest.param(dynamic_form, 2053, 4096, marks=pytest.mark.gpu),
    ],
)
def test_single_pass_kernels(form, tokens, width, single_pass):
    with kernels(*SINGLE_PASS):
        comparison = fw.testing.compare(form, *inputs("mhc_pre", tokens, 4, width, dtype=torch.bfloat16))
    assert comparison, str(comparison)


@pytest.mark.gpu
def test_single_pass_results_are_float32_accurate_at_an_odd_address(single_pass):
    x, *parameters = inputs("mhc_pre", 1001, 4, 4096, dtype=torch.bfloat16)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    with kernels(*SINGLE_PASS):
        comparison = fw.testing.compare(fw.mhc_pre, shifted, *parameters)
    assert comparison, str(comparison)


@pytest.mark.gpu
def test_single_pass_kernels_are_deterministic_on_concurrent_streams_and_confine_a_nan(single_pass):
    x, *_ = args = inputs("mhc_pre", 3001, 4, 4096, dtype=torch.bfloat16)
    x.detach().view(torch.int16)[7] = -1  # NaNs, with the bits of an empty mailbox slot
    results = []
    with kernels(*SINGLE_PASS):
        for stream in [torch.cuda.Stream() for _ in range(3)] * 3:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                out = dynamic_form(*(leaves := [arg.detach().requires_grad_() for arg in args]))
                results.append((out.detach(), torch.autograd.grad(out, leaves, x.detach())[0]))
    torch.cuda.synchronize()
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)
    assert [t.isnan().flatten(1).any(1).nonzero().tolist() for t in results[0]] == [[[7]]] * 2
