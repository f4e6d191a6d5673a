"""`fourier_features`, beyond what its spec tests."""

import math

import pytest
import torch
from support import DEVICE, DTYPES, assert_right, kernels
from torch import func

import fusewright as fw

pytestmark = pytest.mark.kernels


def float64_features(x, b, scale=2 * math.pi):
    phases = x.double() @ b.double() * scale
    return torch.cat([phases.sin(), phases.cos()], -1)


def inputs(rows=5, d=2, frequencies=3):
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((rows, d), (d, frequencies))]


@pytest.mark.parametrize("d", [1, 2, 3, 16, 40, 300])
@pytest.mark.parametrize("scale", [2 * math.pi, 1.0, -0.0371, 977.3])
def test_phases_of_ten_thousand_radians_keep_their_accuracy(d, scale, path):
    x, b = (arg.detach() for arg in inputs(200, d, 64))
    b *= 1e4 / (x @ b * scale).abs().max()
    exact, phases = float64_features(x, b, scale), x @ b * scale
    assert (fw.fourier_features(x, b, scale) - exact).abs().max() < 2e-6
    assert (phases.sin() - exact[:, :64]).abs().max() > 1e-4  # plain float32 would fail


def test_values_that_are_not_finite_stay_in_their_row(path):
    x = torch.tensor([[torch.nan], [torch.inf], [0.25], [1e30]], device=DEVICE)
    out = fw.fourier_features(x, torch.ones(1, 1, device=DEVICE))
    assert out[:2].isnan().all() and out[3].abs().max() <= 1.001
    torch.testing.assert_close(out[2].cpu(), torch.tensor([1.0, 0.0]))


def test_nested_autograd_to_the_fourth_order():
    def derivatives(x, b):
        results = [fw.fourier_features(x, b, 1.5).square().cumsum(-1).sin()]
        for _ in range(3):
            grad_x, grad_b = torch.autograd.grad(results[-1].sum(), (x, b), create_graph=True)
            results += [grad_b, grad_x]
        return results

    assert_right(derivatives, *inputs())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, b: func.vmap(f, (0, None))(x, b),
        lambda f, x, b: func.vmap(f, (1, 0))(x[:, None].expand(-1, 2, -1), torch.stack([b, 2 * b])),
        lambda f, x, b: func.jacrev(f, (0, 1))(x, b),
        lambda f, x, b: func.jvp(f, (x, b), (x.cos(), b.sin())),
        lambda f, x, b: func.vmap(func.hessian(f), (0, None))(x, b),
        lambda f, x, b: func.jacfwd(func.jacfwd(f))(x[0], b),
    ],
    ids=["vmap", "vmap of b", "jacrev", "jvp", "hessians", "forward twice"],
)
def test_torch_func(transform):
    x, b = (arg.detach() for arg in inputs())
    with kernels("fourier_features_kernel"):
        ours = transform(fw.fourier_features, x, b)
    exact = transform(float64_features, x.double(), b.double())
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    "view", [lambda t: t[:5, :6], lambda t: t.T[1:6, 2:14:2], lambda t: t[:, 3:9][2:7]], ids=range(3)
)
def test_out_is_written_in_place_and_within_its_bounds(view, path):
    x, b = (arg.detach() for arg in inputs())
    buffer = torch.full((16, 16), 7.0, device=DEVICE)
    out, version = view(buffer), buffer._version
    assert fw.fourier_features(x, b, out=out) is out
    torch.testing.assert_close(out, float64_features(x, b).float())
    assert (buffer == 7).sum() == 256 - 30 and buffer._version > version


def test_out_may_alias_x(path):
    buffer, b = torch.randn(2000, 64, device=DEVICE), torch.randn(2, 32, device=DEVICE)
    expected = float64_features(buffer[:, :2].flip(0), b).float()
    buffer[:, :2] = buffer[:, :2].flip(0)
    torch.testing.assert_close(fw.fourier_features(buffer[:, :2], b, out=buffer), expected)


def test_out_under_compile():
    torch.compiler.reset()
    (x, b), out = [arg.detach() for arg in inputs()], torch.empty(5, 6, device=DEVICE)
    with kernels("fourier_features_kernel"):
        torch.compile(fw.fourier_features, fullgraph=True, backend="aot_eager")(x, b, out=out)
    torch.testing.assert_close(out, float64_features(x, b).float())


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast_does_not_downcast(dtype, path):
    args = inputs()
    with torch.autocast(DEVICE.type, dtype=dtype):
        out = fw.fourier_features(*args)
        grads = torch.autograd.grad(out.sum(), args)
    exact = float64_features(*args)
    torch.testing.assert_close((out, grads), (exact.float(), torch.autograd.grad(exact.sum(), args)))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_float32_frequencies_with_16_bit_points(dtype):
    x, b = inputs(300)
    assert_right(fw.fourier_features, x.detach().to(dtype).requires_grad_(), 100 * b)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, b: {"b": b.T}, r"b must have shape \[2, frequencies\]"),
        (lambda x, b: {"scale": torch.tensor(1.0)}, "scale must be a number"),
        (lambda x, b: {"scale": math.inf}, "scale must be from"),
        (lambda x, b: {"out": x.new_empty(5, 3)}, r"out must have shape \[5, 6\]"),
        (lambda x, b: {"out": x.new_empty(5, 6).half()}, "out must have the input's dtype"),
        (lambda x, b: {"out": x.new_empty(6).expand(5, 6)}, "out must have memory for each element"),
        (lambda x, b: {"out": [0.0]}, "out must be a tensor"),
        (lambda x, b: {"out": x.new_empty(5, 6), "b": b.requires_grad_()}, "out must be None when"),
    ],
)
def test_bad_arguments_are_named(change, message, path):
    x, b = (arg.detach() for arg in inputs())
    with pytest.raises((TypeError, ValueError), match=f"fourier_features: {message}"):
        fw.fourier_features(**{"x": x, "b": b, **change(x, b)})
