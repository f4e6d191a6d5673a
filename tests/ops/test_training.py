"""The norms, RoPE and SwiGLU, beyond what their specs test."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, GPU, assert_right, kernels

import fusewright as fw
from fusewright.ops import specs
from fusewright.ops.rms_norm import rms_norm_and_input
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.kernels

NAMES = ["rms_norm", "add_rms_norm", "rope", "qk_norm_rope", "swiglu", "swiglu_mlp"]
NAMES += ["cross_entropy", "linear_cross_entropy"]
every_op = pytest.mark.parametrize("spec", [specs()[name] for name in NAMES], ids=NAMES)


def inputs(spec, dtype=torch.float32, shape=None):
    args = list(spec.inputs(Random(dtype, DEVICE), *(shape or spec.cases[2])))
    return args, spec.leaves(args)


def each(result):
    return result if isinstance(result, tuple) else (result,)


@every_op
def test_the_reference_is_what_pytorch_computes(spec):
    args, _ = inputs(spec, torch.float64)
    torch.testing.assert_close(spec.op(*args), spec.eager(*args), check_dtype=False, rtol=1e-6, atol=1e-6)


@every_op
def test_frozen_inputs_and_expanded_gradients(spec):
    args, leaves = inputs(spec)
    for wanted in torch.eye(len(leaves) + 1, dtype=torch.bool).tolist():
        for leaf, flag in zip(leaves, wanted, strict=False):
            leaf.requires_grad_(flag)
        assert_right(
            lambda *a: sum(out.sum() for out in each(spec.op(*a))) * 1e-3 + each(spec.op(*a))[0], *args
        )
    with kernels(), torch.inference_mode():
        assert not each(spec.op(*args))[0].requires_grad


@every_op
def test_second_derivatives(spec):
    def penalty(*args):
        loss = sum(out.sin().sum() for out in each(spec.op(*args)))
        return torch.autograd.grad(loss, args[0], create_graph=True)[0]

    args, leaves = inputs(spec)
    with kernels():
        ours = torch.autograd.grad(penalty(*args).square().sum(), leaves, materialize_grads=True)
    with fw.backend("reference"):
        plain = torch.autograd.grad(penalty(*args).square().sum(), leaves, materialize_grads=True)
    assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, plain, strict=True))


@every_op
def test_the_backward_changes_neither_inputs_nor_gradients_and_can_be_repeated(spec):
    args, leaves = inputs(spec)
    with kernels():
        outs = each(spec.op(*args))
        upstream = [torch.randn_like(out) for out in outs]
        before = [t.clone() for t in (*leaves, *outs, *upstream)]
        first, second = (torch.autograd.grad(outs, leaves, upstream, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(([*leaves, *outs, *upstream], first), (before, second), rtol=0, atol=0)


@every_op
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_float32_weights_under_autocast(spec, dtype):
    def lowered(first, *args):
        with torch.autocast(DEVICE.type, dtype=dtype):
            return spec.op(first, *args)

    args, _ = inputs(spec)
    args[0] = args[0].detach().to(dtype).requires_grad_()
    assert_right(lowered, *args)


@pytest.mark.parametrize("width", [64, 262_144])
def test_norms_without_a_weight(width):
    x, residual = (torch.randn(2, width, device=DEVICE, requires_grad=True) for _ in range(2))
    assert_right(fw.rms_norm, x)
    assert_right(fw.add_rms_norm, x, residual, eps=0.0)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_either_result_of_a_norm_with_its_residual_may_be_used_alone(used):
    args, _ = inputs(specs()["add_rms_norm"])
    assert_right(lambda *a: [2 * fw.add_rms_norm(*a)[i] for i in used], *args)
    assert_right(lambda x, _, *a: [2 * rms_norm_and_input(x, *a)[i] for i in used], *args)


def test_rope_is_that_of_transformers_and_its_angles_get_no_gradient(path):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    q, k, cos, sin = (
        torch.randn(shape, device=DEVICE, requires_grad=True)
        for shape in ((2, 4, 3, 8), (2, 2, 3, 8), *[(2, 3, 8)] * 2)
    )
    ours, theirs = fw.rope(q, k, cos, sin), apply_rotary_pos_emb(q, k, cos, sin)
    grads = [
        torch.autograd.grad(a.sin().sum() + b.sin().sum(), (q, k, cos), allow_unused=True)
        for a, b in (ours, theirs)
    ]
    torch.testing.assert_close((ours, grads[0][:2]), (theirs, grads[1][:2]))
    assert grads[0][2] is None


def test_the_mlp_saves_two_tensors_of_the_intermediate_size():
    spec, saved = specs()["swiglu_mlp"], []
    args, _ = inputs(spec, shape=(5, 8, 24))
    with (
        kernels(),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t),
    ):
        spec.op(*args)
    assert saved.count((5, 24)) == 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["swiglu", "swiglu_mlp"])
def test_geglu(name, dtype):
    spec = specs()[name]
    args, _ = inputs(spec, dtype, spec.cases[1])
    geglu = functools.partial(spec.op, activation="gelu_tanh")
    with kernels("swiglu_kernel"):
        assert_right(geglu, *args)
    if name == "swiglu" and dtype == torch.float32:
        torch.testing.assert_close(geglu(*args), F.gelu(args[0], approximate="tanh") * args[1])
    with pytest.raises(ValueError, match="activation must be one of silu, gelu_tanh"):
        spec.op(*args, activation="relu")


@pytest.mark.parametrize("layout", ["plain", "frozen w_down", "transposed", "misaligned"])
def test_the_mlps_large_tile(layout, monkeypatch):
    """A GPU selects it by the shape. In the interpreter it is forced."""
    from fusewright.ops.swiglu_mlp import backward

    if not GPU:
        monkeypatch.setattr(backward, "config", lambda *args: backward.LARGE_TILE._replace(stagger=1))
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    spec = specs()["swiglu_mlp"]
    args, _ = inputs(spec, torch.float16, (6300, 136, 8192) if GPU else (131, 136, 768))
    w_down = args[3].detach()
    if layout == "transposed":
        w_down = w_down.T.contiguous().T
    elif layout == "misaligned":
        w_down = F.pad(w_down.flatten(), (1, 0))[1:].view_as(w_down)
    args[3] = w_down.requires_grad_(layout != "frozen w_down")
    with kernels() as names:
        spec.op(*args).sum().backward()
    assert names[-1] == ("swiglu_backward_kernel" if layout == "misaligned" else "swiglu_mlp_backward_kernel")
    assert_right(spec.op, *args)


@pytest.mark.gpu
def test_a_pdl_kernel_waits_for_its_inputs():
    """Each kernel reads what the previous one wrote last. A CUDA graph leaves no gap between them."""
    start, graph = torch.randn(2048, 4096, device=DEVICE), torch.cuda.CUDAGraph()

    def layers(between):
        x = start
        for _ in range(3):
            x = between(fw.swiglu(start, x))
            x = between(fw.rms_norm(x, x[-1]))
        return x

    with kernels("rms_norm_kernel", "swiglu_kernel"):
        want = layers(lambda x: torch.cuda.synchronize() or x)
    with torch.cuda.graph(graph):  # outside `kernels`, whose NaN fills would run between them
        got = layers(lambda x: x)
    graph.replay()
    assert want.isfinite().all() and torch.equal(got, want)


@pytest.mark.parametrize("shape", [8, (3, 8)], ids=str)
@pytest.mark.parametrize("options", [{}, {"eps": 0.1, "elementwise_affine": False}], ids=str)
def test_the_norm_module_is_pytorchs(shape, options):
    ours, theirs = (kind(shape, **options, device=DEVICE) for kind in (fw.nn.RMSNorm, torch.nn.RMSNorm))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    x = 1e-3 * torch.randn(2, 3, 8, device=DEVICE)
    with kernels("rms_norm_kernel"):
        torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match=r"RMSNorm: x must have shape \[..., .*8\], got \[2, 3, 7\]"):
        ours(x[..., 1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fw.rms_norm(x, x[0, 1:]), r"rms_norm: weight must have shape \[4\]"),
        (lambda x: fw.rms_norm(x, eps=-1), "rms_norm: eps must"),
        (lambda x: fw.add_rms_norm(x, x[:1]), r"add_rms_norm: residual must have shape \[3, 4\]"),
        (lambda x: fw.add_rms_norm(x, x.half()), "add_rms_norm: residual must have the input's dtype"),
        (lambda x: fw.swiglu(x, F.pad(x, (0, 1))), r"swiglu: up must have shape \[3, 4\]"),
        (lambda x: fw.rope(x, x, x, x), r"rope: q must have shape \[batch, heads, tokens, channels\]"),
        (
            lambda x: fw.rope(x[None, None], x[None, None], *[x[None, :, :3]] * 2),
            "rope: cos must have an even",
        ),
    ],
)
def test_bad_arguments_are_named(call, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3, 4, device=DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("rms_norm", (32_768, 128)),
        ("add_rms_norm", (5000, 4096)),
        ("qk_norm_rope", (2, 16, 8, 1000, 128, 128)),
        ("swiglu_mlp", (5000, 1536, 8960)),
        ("cross_entropy", (1000, 151_936)),
        ("cross_entropy", (100_000, 1001)),
        ("linear_cross_entropy", (4500, 256, 50_257)),
    ],
    ids=str,
)
def test_real_sizes(name, shape):
    assert_right(specs()[name].op, *inputs(specs()[name], torch.bfloat16, shape)[0])
