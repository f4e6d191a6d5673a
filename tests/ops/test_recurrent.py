"""`gated_delta_rule` and `short_conv`, against their plain definitions and on hard inputs."""

import pytest
import torch
from support import DEVICE, assert_right, kernels, round_bfloat16_as_a_gpu_does

import fusewright as fw
from fusewright.ops import specs
from fusewright.runtime.spec import Random

DELTA, CONV = specs()["gated_delta_rule"], specs()["short_conv"]
HEADS = (1, 2, 32, 16)  # one set, so that a GPU compiles few kernels
HARD = ["one key", "one key, reflected", "no decay", "strong decay", "a reset", "no keys", "huge values"]


def recurrence(q, k, v, g, beta, state):
    q, k, v, g, beta, state = (x.double() for x in (q, k, v, g, beta, state))
    q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    out = torch.empty_like(v)
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        out[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], state) / q.shape[-1] ** 0.5
    return out, state


def hard_inputs(kind, dtype, tokens=130):
    q, k, v, g, beta, state = DELTA.inputs(Random(dtype, DEVICE), 1, tokens, *HEADS)
    if kind.startswith("one key"):
        k, g = k[:, :1].repeat(1, tokens, 1, 1), g * 0
        beta = (1.9 if kind.endswith("reflected") else 1) - beta / 64
    elif kind == "no decay":
        g = g * 0
    elif kind == "strong decay":
        g = g * 1000
    elif kind == "a reset":
        g[:, 3::37] = -torch.inf
    elif kind == "no keys":
        k[:, ::2] = 0
    elif kind == "huge values":
        q, k, v, state = q * 1e4, k * 1e4, v * 1e6, state * 1e6
    return q, k, v, g, beta, state


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize("kind", HARD)
def test_the_reference_is_the_recurrence(kind):
    args = hard_inputs(kind, torch.float64)
    torch.testing.assert_close(fw.gated_delta_rule(*args), recurrence(*args))


@pytest.mark.kernels
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 40), (torch.bfloat16, 130)], ids=str)
def test_hard_inputs(kind, dtype, tokens, monkeypatch):
    round_bfloat16_as_a_gpu_does(monkeypatch)
    args = hard_inputs(kind, dtype, tokens)
    with kernels("delta_prepare_kernel", "delta_scan_kernel"):
        results = fw.gated_delta_rule(*args)
    ulps = 4 if dtype == torch.float32 else 1
    if kind.endswith("reflected"):  # a reflection keeps most of the state, and so of each error
        ulps = 64 if dtype == torch.float32 else 2
    for got, want in zip(results, recurrence(*args), strict=True):
        assert relative_error(got, want) < ulps * torch.finfo(dtype).eps


@pytest.mark.kernels
@pytest.mark.parametrize("tokens", [1, 63, 64, 65])
def test_lengths_around_a_chunk(tokens, monkeypatch):
    round_bfloat16_as_a_gpu_does(monkeypatch)
    args = DELTA.inputs(Random(torch.bfloat16, DEVICE), 2, tokens, *HEADS)
    assert_right(fw.gated_delta_rule, *args[:5])


def test_a_sequence_goes_on_from_its_state(path):
    *args, state = DELTA.inputs(Random(torch.float32, DEVICE), 1, 21, *HEADS)
    want, outputs = recurrence(*args, state), []
    for part in (slice(3), slice(3, 3), slice(3, 21)):
        out, state = fw.gated_delta_rule(*[x[:, part] for x in args], state)
        outputs.append(out)
    torch.testing.assert_close((torch.cat(outputs, 1).double(), state.double()), want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_convolution_is_pytorchs(path, activation):
    x, weight, bias, pre, post = CONV.inputs(Random(torch.float32, DEVICE), 2, 35, 20, 4)
    ones = torch.ones_like(x)
    for ours, theirs in (((bias, pre, post),) * 2, ((), (None, ones, ones))):
        want = CONV.eager(*[t if t is None else t.cpu() for t in (x, weight, *theirs)], activation)
        torch.testing.assert_close(fw.short_conv(x, weight, *ours, activation=activation).cpu(), want)


@pytest.mark.parametrize(("spec", "shape"), [(DELTA, (1, 5, *HEADS)), (CONV, (2, 35, 20, 4))])
@pytest.mark.kernels
def test_gradients_come_from_the_reference(spec, shape):
    args = spec.inputs(Random(torch.float32, DEVICE), *shape)
    assert torch.autograd.gradcheck(spec.op, [x.double().requires_grad_() for x in args], fast_mode=True)
    for x in args[::2]:
        x.requires_grad_()
    assert_right(spec.op, *args)
    assert fw.testing.compare(torch.compile(spec.op, fullgraph=True, backend="aot_eager"), *args)


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        (DELTA, (1, 2, 2, 3, 4, 4), "v must have a multiple of the 2 heads"),
        (DELTA, (1, 2, 1, 1, 129, 4), "head size of q"),
        (CONV, (1, 2, 3, 9), "width of weight"),
    ],
)
def test_sizes_past_a_limit_are_named(spec, shape, message):
    with pytest.raises(ValueError, match=message):
        spec.op(*spec.inputs(Random(torch.float32, DEVICE), *shape))
