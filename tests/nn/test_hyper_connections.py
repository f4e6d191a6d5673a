import warnings

import pytest
import torch
from support import DEVICE, DTYPES, GPU, ROOT, kernels, python
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusewright as fw


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [3, 4])
def test_deepseek_parameters_load_and_give_the_same_results(n, dtype):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

    config = deepseek.DeepseekV4Config(hidden_size=24, hc_mult=n)
    theirs = deepseek.DeepseekV4HyperConnection(config).to(DEVICE)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.1 if parameter.ndim == 2 else 1.0)
    ours = fw.nn.HyperConnection(nn.Tanh(), 24, n, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    x, grad_out = torch.randn(2, 2, 5, n, 24, device=DEVICE, dtype=dtype)
    x_float32, x = x.float().requires_grad_(), x.clone().requires_grad_()

    post, comb, collapsed = theirs(x_float32)
    want = post[..., None] * collapsed.tanh()[..., None, :] + comb.mT @ x_float32
    wanted = torch.autograd.grad(want, [x_float32, *theirs.parameters()], grad_out.float())
    with kernels("mhc_coefficients_kernel", "mhc_post_kernel", "mhc_streams_backward_kernel"):
        got = ours(x)
        grads = torch.autograd.grad(
            got, [x, *[getattr(ours, name) for name in theirs.state_dict()]], grad_out
        )
    for found, expected in zip((got, *grads), (want, *wanted), strict=True):
        assert (found - expected).norm() < max(3 * torch.finfo(dtype).eps, 3e-6) * expected.norm()


@pytest.mark.parametrize("n", [1, 4, 16])
def test_fresh_modules_are_nearly_a_residual_connection(n, path):
    x, branch = torch.randn(6, 16, device=DEVICE), nn.Linear(16, 16, device=DEVICE)
    streams = fw.expand_streams(x, n)
    assert streams.shape == (6, n, 16) and torch.allclose(fw.reduce_streams(streams), x)
    streams = streams + 0.3 * torch.randn_like(streams)
    added = branch(fw.reduce_streams(streams))[:, None].expand_as(streams)
    for out in (
        fw.nn.HyperConnection(branch, 16, n, device=DEVICE)(streams),
        fw.nn.StreamMix(n, device=DEVICE)(streams, added),
    ):
        assert (out - (streams + added)).norm() < 0.02 * streams.norm()


@pytest.mark.kernels
def test_stream_mix_takes_four_launches_and_learns_all_three_matrices():
    module, work = fw.nn.StreamMix(3, device=DEVICE), []
    x, transformed = torch.randn(2, 5, 3, 8, device=DEVICE)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view and not function.__name__.startswith(("empty", "new_empty")):
                work.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with kernels() as names:
        module(x, transformed).square().sum().backward()
        names.clear()
        with Watch():
            module(x, transformed)
    assert names == ["sinkhorn_kernel", "stream_mix_kernel"]
    assert not GPU or work == ["_softmax.default"] * 2  # the interpreter copies its arguments
    assert [bool(p.grad.abs().min() > 0) for p in module.parameters()] == [True] * 3
    torch.testing.assert_close([m.sum(0).cpu() for m in module.matrices()], [torch.ones(3)] * 3)


@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["StreamMix", "HyperConnection", "FusedFFN", "add_rms_norm"])
def test_autocast_never_rounds_a_float32_residual_stream(name, parameter_dtype, path):
    options = {"device": DEVICE, "dtype": parameter_dtype}
    x = torch.randn(5, 2, 8, device=DEVICE, requires_grad=True)
    mix, ffn = fw.nn.StreamMix(2, iters=3, **options), fw.nn.FusedFFN(8, 16, **options)
    nn.init.zeros_(ffn.fc2.weight)
    connection = fw.nn.HyperConnection(lambda t: t.to(update_dtype) * 0, 8, 2, iters=3, **options)
    layer = {  # each with a branch that adds zeros, so that only the stream's own precision shows
        "StreamMix": lambda: mix(x, torch.zeros_like(x, dtype=update_dtype)),
        "HyperConnection": lambda: connection(x),
        "FusedFFN": lambda: ffn(x),
        "add_rms_norm": lambda: fw.add_rms_norm(torch.zeros_like(x, dtype=update_dtype), x)[1],
    }[name]
    update_dtype = torch.bfloat16
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, h_res = layer(), mix.matrices()[0].float()
    got_grad = torch.autograd.grad(got, x, x.detach())

    update_dtype = torch.float32
    connection.float()
    want = {"StreamMix": h_res.T @ x, "HyperConnection": connection(x)}.get(name, x * 1)
    torch.testing.assert_close((got, got_grad), (want, torch.autograd.grad(want, x, x.detach())))


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda: fw.nn.FusedFFN(8, 16), "branch, a FusedFFN, .* added twice. .* residual=False"),
        (lambda: nn.Sequential(nn.RMSNorm(8), fw.nn.FusedFFN(8, 16)), r"branch\.1, a FusedFFN"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), "a TransformerEncoderLayer, .* added twice"),
    ],
)
def test_a_branch_with_its_own_residual_gets_a_warning(branch, message):
    with pytest.warns(UserWarning, match=message) as caught:
        fw.nn.HyperConnection(branch(), 8)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_branch_without_a_residual_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        fw.nn.HyperConnection(fw.nn.FusedFFN(8, 16, residual=False), 8)
        fw.nn.HyperConnection(torch.tanh, 8)


def test_a_branch_may_take_and_return_more(path):
    class Branch(nn.Module):
        def forward(self, x, factor, *, label):
            return x * factor, label

    module, x = fw.nn.HyperConnection(Branch(), 8, 2, device=DEVICE), torch.randn(3, 2, 8, device=DEVICE)
    (none, label), (some, _) = module(x, 0, label="a"), module(x, 1, label="b")
    assert label == "a"
    torch.testing.assert_close(some - none, x.mean(1, keepdim=True).expand_as(x), rtol=0.1, atol=0.05)


@pytest.mark.kernels
def test_a_stack_compiles_as_one_graph():
    torch.compiler.reset()
    stack = nn.Sequential(*[fw.nn.HyperConnection(nn.Linear(8, 8), 8, 2, iters=2) for _ in range(2)]).to(
        DEVICE
    )
    x, results = torch.randn(3, 2, 8, device=DEVICE, requires_grad=True), []
    for run in (stack, torch.compile(stack, fullgraph=True, backend="aot_eager")):
        with kernels("mhc_post_kernel"):
            out = run(x)
            results.append((out, torch.autograd.grad(out.square().sum(), [x, *stack.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fw.nn.StreamMix(17), "StreamMix: streams must be from 1 to 16"),
        (lambda: fw.nn.HyperConnection(8, 8), "HyperConnection: branch must be a module"),
        (
            lambda: fw.nn.HyperConnection(nn.Tanh(), 8)(torch.ones(3, 8)),
            r"\[..., 4, 8\], as from expand_streams",
        ),
        (lambda: fw.expand_streams(torch.ones(8), 0), "expand_streams: streams must"),
        (lambda: fw.reduce_streams(torch.ones(8)), "reduce_streams: x must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.kernels
@pytest.mark.slow
def test_the_training_example_gives_curves_that_agree():
    if GPU:
        done = python(
            str(ROOT / "examples" / "train_hyper_connections.py"),
            "--steps",
            "15",
            FUSEWRIGHT_BACKEND="triton",
        )
    else:
        example = (
            str(ROOT / "examples" / "train_hyper_connections.py"),
            "--steps",
            "2",
            "--layers",
            "1",
            "--batch",
            "1",
        )
        done = python(*example, FUSEWRIGHT_BACKEND="triton", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    _, first, *_, last, times, difference = done.stdout.strip().splitlines()
    assert float(difference.split()[-1]) < 1e-3 and times.split()[:3] == ["ms", "a", "step"]
    assert not GPU or float(last.split()[-1]) < float(first.split()[-1]) - 0.05
