import copy
import re

import pytest
import torch
from support import DEVICE, DTYPES, GPU, ROOT, kernels, python

import fusewright as fw
from fusewright.testing import Difference

FUSED = ("fourier_derivatives_kernel", "fourier_derivatives_backward_kernel")


def network(inputs=2, outputs=2, **options):
    options = {"frequencies": 6, "sigma": 0.5, "width": 12, "depth": 2, **options}
    model = fw.nn.FourierMLP(inputs, outputs, **options, device=DEVICE)
    for name, parameter in model.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def points(count=9, inputs=2):
    return torch.rand(count, inputs, device=DEVICE)


def nested(model, x):
    """u, du and the Hessian, by autograd through the plain forward pass."""

    def jacobian(y):
        rows = [torch.autograd.grad(part.sum(), x, create_graph=True)[0] for part in y.flatten(1).unbind(1)]
        return torch.stack(rows, 1).view(*y.shape, -1)

    u = model(x)
    return u, (du := jacobian(u)), jacobian(du)


def with_gradients(results, model, x):
    loss = sum((part * torch.arange(part.numel()).to(part).cos().view(part.shape)).sum() for part in results)
    return [*results, *torch.autograd.grad(loss, [x, *model.parameters()])]


def assert_like_nested_autograd(model, x):
    def by_autograd(model, x):
        u, du, hessian = nested(model, x.requires_grad_())
        return with_gradients((u, du, hessian.diagonal(dim1=-2, dim2=-1)), model, x)

    found = model.derivatives(x.requires_grad_())
    ours = with_gradients((found.u, found.du, found.d2u), model, x)
    with fw.backend("reference"):
        plain, exact = by_autograd(model, x), by_autograd(copy.deepcopy(model).double(), x.detach().double())
    for i, results in enumerate(zip(ours, plain, exact, strict=True)):
        assert (difference := Difference.between(f"result {i}", *results, wide_units=32)).ok, difference


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("inputs", "activation", "depth"), [(1, "tanh", 1), (2, "sin", 3), (3, "tanh", 2), (4, "sin", 8)]
)
def test_derivatives_and_all_their_gradients_match_nested_autograd(inputs, activation, depth):
    with kernels(*FUSED):
        model = network(inputs, activation=activation, depth=depth, learnable=True)
        assert_like_nested_autograd(model, points(21, inputs))


@pytest.mark.kernels
@pytest.mark.parametrize("sigma", [1e-6, 300.0])
def test_derivatives_of_any_size_keep_their_accuracy(sigma):
    with kernels(*FUSED):
        assert_like_nested_autograd(network(sigma=sigma), points())


@pytest.mark.kernels
@pytest.mark.parametrize("options", [{"inputs": 5}, {"width": 129}, {"depth": 9}], ids=str)
def test_a_larger_network_falls_back_to_pytorch(options):
    model = network(**options)
    with kernels() as names:
        assert_like_nested_autograd(model, points(5, model.in_features))
    assert not set(FUSED) & set(names)


def test_float64_and_the_hessian():
    model, x = network(3).double(), points(4, 3).double().requires_grad_()
    (u, du, hessian), found = nested(model, x), model.derivatives(x, hessian=True)
    torch.testing.assert_close((found.u, found.du, found.hessian), (u, du, hessian), rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(found.laplacian, torch.einsum("noii->no", hessian))
    torch.testing.assert_close(model.derivatives(x).d2u, found.d2u)
    assert model.derivatives(x).hessian is None


@pytest.mark.kernels
def test_a_third_derivative_by_autograd():
    model, x = network(), points().requires_grad_()

    def third(model, x):
        d3u = torch.autograd.grad(model.derivatives(x).laplacian.sum(), x, create_graph=True)[0]
        return d3u, torch.autograd.grad(d3u.square().sum(), model.first_weight)[0]

    with kernels(FUSED[0]):
        ours = third(model, x)
    exact = third(copy.deepcopy(model).double(), x.double())
    assert all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(ours, exact, strict=True))


@pytest.mark.kernels
def test_the_forward_is_one_launch_even_under_autocast_and_compile():
    torch.compiler.reset()
    model, x = network(), points()
    with kernels() as names:
        want = model.derivatives(x).d2u
        with torch.autocast(DEVICE.type):
            assert torch.equal(model.derivatives(x).d2u, want)
        compiled = torch.compile(lambda x: model.derivatives(x).d2u, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x), want)
    assert names == [FUSED[0]] * 3


def residual(model, x):
    found = model.derivatives(x)
    return (0.01 * found.laplacian + found.u - 1).square().mean()


@pytest.mark.kernels
@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.Adam(p, 1e-2), lambda p: torch.optim.LBFGS(p, max_iter=2)],
    ids=["Adam", "L-BFGS"],
)
def test_optimizers_take_the_same_steps_as_on_the_reference(make):
    def train(model):
        optimizer = make(model.parameters())

        def closure():
            optimizer.zero_grad()
            (loss := residual(model, x)).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    model, x = network(), points()
    with fw.backend("reference"):
        expected = train(copy.deepcopy(model))
    with kernels(*FUSED):
        losses = train(model)
    assert losses == pytest.approx(expected, rel=1e-3) and losses[-1] < losses[0]


@pytest.mark.gpu
def test_a_whole_step_replays_from_a_graph():
    def step(model, optimizer):
        optimizer.zero_grad()
        residual(model, x).backward()
        optimizer.step()

    x, graph, models = points(1000), torch.cuda.CUDAGraph(), [model := network(), copy.deepcopy(model)]
    replayed, called = ((m, torch.optim.Adam(m.parameters(), fused=True, capturable=True)) for m in models)
    step(*replayed)
    with kernels(*FUSED), torch.cuda.graph(graph):
        step(*replayed)
    for _ in range(4):
        graph.replay()
    for _ in range(5):
        step(*called)
    torch.testing.assert_close(*[m.state_dict() for m in models], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("count", [1000, 70_001])  # one for each choice of tile
def test_real_sizes_are_accurate_and_deterministic(count, width):
    model, x = network(frequencies=64, width=width, depth=4), points(count)
    with kernels(*FUSED):
        assert_like_nested_autograd(model, x.clone())
        first, second = (torch.autograd.grad(residual(model, x), [*model.parameters()]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("learnable", [False, True])
def test_frequencies_are_saved_and_never_rounded(learnable, path):
    model = network(sigma=50.0, learnable=learnable)
    b, x = model.features.b.detach().clone(), points().to(DTYPES[-1])
    assert "features.b" in model.state_dict()
    assert ("features.b" in dict(model.named_parameters())) == learnable
    model.to(DTYPES[-1])
    assert torch.equal(model.features.b, b) and model.first_weight.dtype == DTYPES[-1]
    torch.testing.assert_close(model.derivatives(x).u, model(x), rtol=0, atol=0.03)
    assert model.double().features.b.dtype == torch.float64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: network(depth=0), "FourierMLP: depth must"),
        (lambda: network(activation="relu"), "FourierMLP: activation must be one of tanh, sin"),
        (lambda: network(sigma=-1), "FourierFeatures: sigma must"),
        (lambda: network().derivatives(points(4, 3)), r"FourierMLP: x must have shape \[..., 2\]"),
        (lambda: network()(points().double()), "FourierMLP: x must have the module's dtype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_elastography_finds_the_wave_and_the_modulus(tmp_path):
    pytest.importorskip("matplotlib")
    steps = "4000" if GPU else "1500"
    cases, plot = ["forward", "inverse", *["plane"] * GPU], tmp_path / "waves.png"
    done = python(
        str(ROOT / "examples" / "elastography.py"),
        *cases,
        "--steps",
        steps,
        "--plot",
        str(plot),
        OMP_NUM_THREADS="1",
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    errors = [float(error) for error in re.findall(r"L2 error (\S+)", done.stdout)]
    assert len(errors) == len(cases) - 1 and max(errors) < 2e-3
    assert float(re.search(r"off by (\S+)%", done.stdout)[1]) < 1
    assert plot.read_bytes().startswith(b"\x89PNG")
