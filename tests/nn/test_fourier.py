import contextlib
import copy
import importlib.util
import re
from functools import partial

import pytest
import torch
from support import DEVICE, DTYPES, GPU, ROOT, kernels, python

import fusewright as fw
from fusewright.ops.fourier_derivatives import reference, spec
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


def assert_like_nested_autograd(model, x, hessian=False):
    def by_autograd(model, x):
        u, du, full = nested(model, x.requires_grad_())
        return with_gradients((u, du, full if hessian else full.diagonal(dim1=-2, dim2=-1)), model, x)

    found = model.derivatives(x.requires_grad_(), hessian=hessian)
    ours = with_gradients((found.u, found.du, found.hessian if hessian else found.d2u), model, x)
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
@pytest.mark.parametrize(
    ("inputs", "options", "hessian"),
    [
        (1, {"frequencies": 0, "depth": 1}, True),
        (2, {"frequencies": 0, "activation": "silu"}, False),
        (2, {"sigma": (1e-3, 30.0), "learnable": True}, True),
        (3, {"activation": "silu", "learnable": True}, True),
        (4, {"frequencies": 0, "activation": "sin"}, True),
    ],
    ids=str,
)
def test_the_hessian_plain_networks_and_silu_are_fused(inputs, options, hessian):
    with kernels(*FUSED):
        assert_like_nested_autograd(network(inputs, **options), points(21, inputs), hessian)


@pytest.mark.kernels
@pytest.mark.parametrize("sigma", [1e-6, 300.0])
def test_derivatives_of_any_size_keep_their_accuracy(sigma):
    with kernels(*FUSED):
        assert_like_nested_autograd(network(sigma=sigma), points())


@pytest.mark.kernels
@pytest.mark.parametrize("options", [{"inputs": 5}, {"width": 129}, {"depth": 9}], ids=str)
def test_a_larger_network_falls_back_and_the_triton_backend_says_so(options):
    x = points(5, (model := network(**options)).in_features)
    for hessian in (False, True):
        with fw.backend("triton"), pytest.warns(match="up to 4 inputs, a width of 128 and a depth of 8"):
            assert_like_nested_autograd(model, x, hessian)


@pytest.mark.parametrize("hessian", [False, True])
@pytest.mark.parametrize("options", [{"frequencies": 0}, {"activation": "silu", "learnable": True}], ids=str)
def test_the_reference_of_the_backward_kernel_matches_autograd(options, hessian):
    model, x = network(3, **options).double(), points(4, 3).double().requires_grad_()
    b = getattr(model.features, "b", x.new_empty(3, 0, requires_grad=True))
    args = (x, b, *model.parameters(recurse=False))
    results = reference.fourier_derivatives(*args, model.activation, hessian)
    grads = [torch.randn_like(result) for result in results]
    torch.testing.assert_close(
        reference.gradients(*grads, *args, model.activation, hessian, True),
        torch.autograd.grad(results, args, grads, materialize_grads=True),
    )


def test_the_compiled_rival_computes_the_hessian():
    model, x = network(3), points(4, 3)
    rival = spec.eager(x, model.features.b, *model.parameters(), hessian=True)
    torch.testing.assert_close(rival, nested(model, x.requires_grad_()), rtol=1e-4, atol=1e-4)


def test_a_sigma_per_input_scales_that_inputs_frequencies():
    for sigma in ([0.0, 1.0, 50.0], torch.tensor([0.0, 1.0, 50.0])):
        model = network(3, frequencies=4000, sigma=sigma)
        assert model.features.b.std(1).tolist() == pytest.approx([0, 1, 50], rel=0.05)


def test_no_frequencies_is_a_plain_network():
    model, x = network(frequencies=0, depth=1, activation="silu"), points()
    w1, b1, w2, b2 = model.state_dict().values()
    torch.testing.assert_close(model(x), torch.nn.functional.silu(x @ w1.T + b1) @ w2.T + b2)


class Mixing(torch.nn.Module):
    """An output transform with a parameter, which couples the axes and changes the number of outputs."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(0.7, device=DEVICE))

    def forward(self, x, u):
        return torch.cat([x.prod(-1, keepdim=True) * (self.scale * u).exp(), u[..., :1] * u[..., 1:]], -1)


@pytest.mark.kernels
@pytest.mark.parametrize("hessian", [False, True])
def test_an_output_transform_is_carried_through_the_kernels(hessian):
    model, x = network(output_transform=Mixing()), points()
    assert model(x).shape == (9, 3) and "output_transform.scale" in copy.deepcopy(model).state_dict()
    with kernels(*FUSED):
        assert_like_nested_autograd(model, x, hessian)


@pytest.mark.parametrize(
    "transform", [lambda x, u: u, lambda x, u: x, lambda x, u: 2 * u + 1, lambda x, u: u[..., 0]]
)
def test_a_transform_may_be_linear_or_ignore_an_argument(transform):
    model, x = network(output_transform=transform), points(1).expand(3, 2)
    found = model.derivatives(x, hessian=True)
    torch.testing.assert_close(
        vars(found), vars(hooked(model).derivatives(x, hessian=True)), rtol=1e-4, atol=1e-4
    )


def hooked(model):
    model.register_forward_hook(lambda *_: None)
    return model


class Pinned(fw.nn.FourierMLP):
    def forward(self, x):
        return x[..., :1] * super().forward(x)


def on_every_module(model):
    return torch.nn.modules.module.register_module_forward_hook(lambda _, args, out: out.sin())


CHANGES = {
    "subclass": lambda m: setattr(m, "__class__", Pinned),
    "instance": lambda m: setattr(m, "forward", lambda x: type(m).forward(m, x).square()),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0].mul_(2)),
    "hook": lambda m: m.register_forward_hook(lambda _, args, u: u * args[0]),
    "pre-hook on features": lambda m: m.features.register_forward_pre_hook(lambda _, args: 2 * args[0] - 1),
    "hook on features": lambda m: m.features.register_forward_hook(lambda _, args, h: h.square()),
    "other features": lambda m: setattr(m, "features", torch.nn.Sequential(torch.nn.Tanh(), m.features)),
    "global hook": on_every_module,
}


@pytest.mark.parametrize("frequencies", [0, 6])
@pytest.mark.parametrize("change", CHANGES)
def test_derivatives_follow_whatever_changes_the_call(change, frequencies):
    model, x = network(frequencies=frequencies).double(), points().double().requires_grad_()
    before = model(x)
    with CHANGES[change](model) or contextlib.nullcontext():
        found, exact = model.derivatives(x, hessian=True), nested(lambda x: model(x.clone()), x)
        ours = with_gradients((found.u, found.du, found.hessian), model, x)
        torch.testing.assert_close(ours, with_gradients(exact, model, x))
    assert not torch.allclose(found.u, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, DEVICE.type)])
@pytest.mark.parametrize("wrap", [hooked, lambda model: model], ids=["hooked", "fused"])
def test_transforms_and_hooks_give_the_same_in_any_mode(wrap, mode):
    model, x = wrap(network(output_transform=Mixing())), points(6).view(2, 3, 2)
    expected = model.derivatives(x)
    with mode():
        found = model.derivatives(x.clone())
        assert found.d2u.requires_grad == torch.is_grad_enabled()
    torch.testing.assert_close(vars(found), vars(expected))
    assert found.d2u.shape == (2, 3, 3, 2) and found.hessian is None and not x.requires_grad


def test_a_subclass_that_builds_on_derivatives_gets_the_networks_own():
    class Residual(fw.nn.FourierMLP):
        def forward(self, x):
            return self.derivatives(x).laplacian

    class ByHand(Pinned):
        def derivatives(self, x):
            return x[..., :1] * super().derivatives(x).u

    model, x = network(), points()
    plain = model.derivatives(x)
    model.__class__ = Residual
    assert torch.equal(model(x), plain.laplacian)
    model.__class__ = ByHand
    torch.testing.assert_close(model.derivatives(x), model(x))


@pytest.mark.slow
@pytest.mark.kernels
def test_a_transform_and_the_hessian_compile_whole():
    torch.compiler.reset()
    model, x = network(output_transform=lambda x, u: x * u), points()
    with kernels(FUSED[0]):
        compiled = torch.compile(
            lambda x: model.derivatives(x, hessian=True).hessian, fullgraph=True, backend="aot_eager"
        )
        torch.testing.assert_close(compiled(x), model.derivatives(x, hessian=True).hessian)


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


def residual(model, x, hessian=False):
    found = model.derivatives(x, hessian=hessian)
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
@pytest.mark.parametrize("transform", [None, lambda x, u: x * (1 - x) * u], ids=["plain", "transformed"])
def test_a_whole_step_replays_from_a_graph(transform):
    def step(model, optimizer):
        optimizer.zero_grad()
        residual(model, x).backward()
        optimizer.step()

    x, graph, models = (
        points(1000),
        torch.cuda.CUDAGraph(),
        [model := network(output_transform=transform), copy.deepcopy(model)],
    )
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
@pytest.mark.parametrize(("count", "hessian"), [(1000, False), (70_001, False), (70_001, True)])  # each tile
def test_real_sizes_are_accurate_and_deterministic(count, hessian, width):
    model, x = network(frequencies=64, width=width, depth=4), points(count)
    with kernels(*FUSED):
        assert_like_nested_autograd(model, x.clone(), hessian)
        first, second = (
            torch.autograd.grad(residual(model, x, hessian), [*model.parameters()]) for _ in range(2)
        )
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
        (lambda: network(sigma=(1, -1)), "FourierFeatures: sigma must be finite and at least 0"),
        (lambda: network(sigma=(1, 2, 3)), "sigma must be one number, or one for each of the 2 inputs"),
        (lambda: network(frequencies=-1), "FourierMLP: frequencies must be at least 0"),
        (lambda: network(output_transform=2), r"output_transform must be a function of \(x, u\)"),
        (lambda: network(output_transform=lambda x, u: None)(points()), "output_transform must be a tensor"),
        (
            lambda: network(output_transform=lambda x, u: u.sum()).derivatives(points()),
            "the points' dimensions",
        ),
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


@pytest.fixture
def elastography():
    pytest.importorskip("matplotlib")
    found = importlib.util.spec_from_file_location("elastography", ROOT / "examples" / "elastography.py")
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    return module


def test_elastographys_solver_gives_the_plane_wave_in_uniform_tissue(elastography):
    elastography.LUMP_RADIUS = -1.0
    exact = elastography.wave(elastography.square(100), elastography.OBLIQUE).view(100, 100)
    assert (elastography.simulate(100) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.slow
def test_elastography_maps_an_inclusion(elastography, tmp_path):
    solution = elastography.inclusion(4000 if GPU else 3)  # a CPU would take minutes
    elastography.plot({"inclusion": solution}, plot := tmp_path / "stiffness.png")
    assert plot.read_bytes().startswith(b"\x89PNG")
    if GPU:
        error, lump = (solution.predicted / solution.exact - 1).abs(), solution.exact.real > 4.5
        assert error.mean() < 0.1 and error[lump].mean() < 0.1
