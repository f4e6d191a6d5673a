"""The calls that `auto` dispatches to PyTorch's flash attention on a CPU, against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusewright as fw
from fusewright.ops.attention import attention_with_lse, cpu
from fusewright.ops.attention.spec import inputs
from fusewright.runtime.spec import Random


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Records the calls to PyTorch's kernels, with chunks of 7 queries."""
    names = []

    def recorded(name):
        function = getattr(cpu, name)
        return lambda *args, **options: (names.append(name), function(*args, **options))[1]

    monkeypatch.setattr(cpu, "CHUNK_SIZE", 7)
    for name in ("_forward", "_backward"):
        monkeypatch.setattr(cpu, name, recorded(name))
    return names


def qkv(seqlen_q, seqlen_k, batch=1, dtype=torch.float32):
    return [x.requires_grad_() for x in inputs(Random(dtype, "cpu"), batch, 4, 2, seqlen_q, seqlen_k, 12)]


def assert_close(calls, function, *args, **options):
    """PyTorch sums in another order, so float32 gets a fixed tolerance."""
    calls.clear()
    results = []
    for backend in ("auto", "reference"):
        with fw.backend(backend):
            out = function(*args, **options)
            dout = Random(out.dtype, "cpu", seed=9)(*out.shape)
            results.append((out, *torch.autograd.grad(out, [x for x in args if x.requires_grad], dout)))
    assert set(calls) == {"_forward", "_backward"}
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@settings(max_examples=150)
@given(st.data())
def test_any_lengths_window_mask_and_varlen(calls, data):
    varlen, sizes = data.draw(st.booleans()), st.integers(1, 30)
    batch, seqlen_q = 1 if varlen else 2, data.draw(sizes)
    seqlen_k = seqlen_q if varlen else data.draw(st.just(seqlen_q) | sizes)
    options = {"causal": data.draw(st.booleans()), "window": data.draw(st.none() | sizes)}
    if varlen:
        inner = data.draw(st.lists(st.integers(0, seqlen_k), max_size=4))
        options["cu_seqlens"] = torch.tensor([0, *sorted(inner), seqlen_k])
    if data.draw(st.booleans()):
        shape = [data.draw(st.sampled_from([1, size])) for size in (batch, 4, seqlen_q, seqlen_k)]
        options["mask"] = Random(torch.float32, "cpu")(*shape) > 0.3
    assert_close(calls, fw.attention, *qkv(seqlen_q, seqlen_k, batch), **options)


LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "strided head_dim": lambda x: x.mT.contiguous().mT,
    "a slice": lambda x: torch.cat([x, x], -1)[..., 3:15],
    "one token repeated": lambda x: x[:, :, :1].expand_as(x),
    "one head repeated": lambda x: x[:1, :1].expand_as(x),
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(calls, layout, window):
    def attend(*args):
        return LAYOUTS[layout](fw.attention(*map(LAYOUTS[layout], args), causal=True, window=window))

    assert_close(calls, attend, *qkv(11, 11, batch=2))
    assert_close(calls, lambda *args: attend(*args).mean(), *qkv(11, 11, batch=2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits_and_autocast(calls, dtype):
    comparison = fw.testing.compare(fw.attention, *qkv(20, 33, dtype=dtype), window=9)
    assert comparison and set(calls) == {"_forward", "_backward"}, str(comparison)
    args = qkv(20, 33)
    with torch.autocast("cpu", dtype):
        out = fw.attention(*args)
    assert torch.equal(out, fw.attention(*[x.to(dtype) for x in args]))


def test_second_derivatives_and_compiled_code(calls):
    def first_derivative(*args):
        loss = fw.attention(*args, window=4).square().mean()
        return torch.autograd.grad(loss, args[0], create_graph=True)[0]

    assert_close(calls, first_derivative, *qkv(9, 9))
    torch.compiler.reset()
    compiled = torch.compile(fw.attention, backend="aot_eager", fullgraph=True)
    assert_close(calls, compiled, *qkv(20, 9), causal=True)


def test_the_backward_pass_follows_the_forward_pass(calls):
    loss = fw.attention(*qkv(9, 9)).sum()
    with fw.backend("reference"):
        loss.backward()
    assert calls == ["_forward", "_backward"]


def test_keys_far_outside_the_window_or_sequence_are_never_read():
    q, k, v = (x.detach() for x in qkv(70, 70))
    poisoned = v.clone()
    poisoned[:, :, :10] = poisoned[:, :, 60:] = torch.nan
    for options in ({"window": 9}, {"cu_seqlens": torch.tensor([0, 20, 50, 70])}):
        got, want = (fw.attention(q, k, x, **options)[:, :, 28:42] for x in (poisoned, v))
        assert torch.equal(got, want)


def test_nan_propagates():
    q, k, v = (x.detach() for x in qkv(9, 9))
    cu_seqlens = torch.tensor([0, 6, 3, 9])
    out = attention_with_lse(q, k, v, None, cu_seqlens, None, True, None, 1.0, None, 0.0, "")[0]
    assert out.isnan().all()
    q[0, 1, 4, 0] = torch.nan
    for window in (None, 3):
        assert fw.attention(q, k, v, window=window).isnan().any(-1).nonzero().tolist() == [[0, 1, 4]]


@pytest.mark.parametrize("seqlen_k", [1, 3, 15, 16, 17])
def test_nan_propagates_with_fewer_keys_than_simd_lanes(seqlen_k):
    q, k, v = (x.detach() for x in qkv(2, seqlen_k))
    assert fw.attention(q, torch.full_like(k, torch.nan), v).isnan().all()
    q[0, 1, 1, 0] = torch.nan
    assert fw.attention(q, k, v).isnan().any(-1).nonzero().tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(
    "options",
    [{"softcap": 2.0}, {"dropout_p": 0.5}, {"scale": -1.0}, {"mask": torch.zeros(9)}],
    ids=lambda options: next(iter(options)),
)
def test_unsupported_options_use_the_reference(calls, options):
    fw.attention(*qkv(9, 9), **options).sum().backward()
    fw.attention(*qkv(9, 9, dtype=torch.float64)).sum().backward()
    assert calls == []
