"""Attention: the reference against a dense formula, and the kernels against the reference."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, GPU, assert_right, kernels

import fusewright as fw
from fusewright.ops.attention import attention_with_lse, gradients, reference
from fusewright.ops.attention.spec import inputs
from fusewright.runtime.spec import Random
from fusewright.runtime.target import Target

KERNELS = ("attention_kernel", "attention_dq_kernel", "attention_dkdv_kernel")


def qkv(seqlen_q, seqlen_k=None, *, batch=1, num_heads=2, num_kv_heads=1, head_dim=16, dtype=torch.float32):
    tensors = inputs(
        Random(dtype, DEVICE),
        batch,
        num_heads,
        num_kv_heads,
        seqlen_q,
        seqlen_q if seqlen_k is None else seqlen_k,
        head_dim,
    )
    return [x.requires_grad_() for x in tensors]


def cumulative(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def seeded(*args, **options):
    torch.manual_seed(3)
    return fw.attention(*args, **options)


def with_gradients(function, *args, **options):
    out = function(*args, **options)
    leaves = [x for x in (*args, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    dout = Random(out.dtype, DEVICE, seed=9)(*out.shape)
    return out, *torch.autograd.grad(out, leaves, dout)


def dense(q, k, v, causal=False, window=None, mask=None, scale=None, softcap=None, cu_seqlens=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    visible = torch.zeros(scores.shape[2:], dtype=torch.bool)
    for i, j in itertools.product(*map(range, visible.shape)):
        distance = i + k.shape[2] - q.shape[2] - j
        other_sequence = cu_seqlens is not None and any(
            min(i, j) < b <= max(i, j) for b in cu_seqlens.tolist()
        )
        visible[i, j] = not (
            other_sequence or (causal and distance < 0) or (window and abs(distance) >= window)
        )
    visible = visible.to(DEVICE)
    if mask is not None:
        scores, visible = (scores, visible & mask) if mask.dtype == torch.bool else (scores + mask, visible)
    has_keys = visible.any(-1, keepdim=True)
    return (scores.masked_fill(~visible & has_keys, -math.inf).softmax(-1) * has_keys) @ v


def patterns(n):
    """Lengths and options that put every kind of mask boundary inside and between tiles of about n / 2."""
    random = Random(torch.float32, DEVICE)
    return {
        "full": (n // 3, n + 1, {}),
        "causal": (n + 3, n + 3, {"causal": True}),
        "queries without keys": (n + 9, n // 3, {"causal": True}),
        "window": (n + 5, 2 * n, {"causal": True, "window": n // 2 + 2}),
        "two-sided": (n + 5, n - 3, {"window": n // 4}),
        "varlen": (n + 9, n + 9, {"causal": True, "cu_seqlens": cumulative(0, 0, 1, 5, 5, n, n + 9, n + 9)}),
        "varlen window": (
            n + 9,
            n + 9,
            {"window": n // 3, "cu_seqlens": cumulative(0, n // 2, n + 9).long()},
        ),
        "padded": (n // 3, n, {"causal": True, "mask": torch.arange(n, device=DEVICE) > 3 * n // 4}),
        "sparse": (n // 3, n, {"mask": random(2, n // 3, n) > 1.8}),
        "softcap": (n // 3, n, {"softcap": 1.5, "scale": 0.7, "mask": random(n // 3, n)}),
        "large softcap": (n // 3, n // 2, {"softcap": 1000.0, "scale": -0.3}),
    }


@pytest.fixture(params=["this card's tiles", "the other kind"])
def tiles(request, monkeypatch):
    """Hopper loads tiles through TMA, and other GPUs through pointers."""
    from fusewright.ops.attention import config, kernels

    on_hopper = GPU and torch.cuda.get_device_capability() == (9, 0)
    if request.param == "the other kind":
        if GPU and not on_hopper:
            pytest.skip("Hopper's tiles do not fit this card")
        other = Target("sm_80" if on_hopper else "sm_90", 4, 227 * 1024)
        monkeypatch.setattr(
            kernels, "config", lambda d, size, _, **more: config.config(d, size, other, **more)
        )
        for op in (attention_with_lse, gradients):
            monkeypatch.setattr(op, "_plans", {})
            monkeypatch.setattr(op, "_fast_path", op._slow_path)


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("name", patterns(32))
def test_the_reference_is_the_formula(name, chunks, monkeypatch):
    monkeypatch.setattr(reference, "MAX_CHUNK_SCORES", 2**30 if chunks == 1 else 1)
    seqlen_q, seqlen_k, options = patterns(32)[name]
    if "mask" in options and options["mask"].is_floating_point():
        options["mask"] = options["mask"].double().requires_grad_()
    args = qkv(seqlen_q, seqlen_k, head_dim=4, dtype=torch.float64)
    want = with_gradients(dense, *args, **options)
    torch.testing.assert_close(with_gradients(fw.attention, *args, **options), want)
    torch.compiler.reset()  # traced code has a backward pass of its own
    if chunks > 1 and name in ("window", "varlen", "sparse", "softcap"):
        traced = torch.compile(fw.attention, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(with_gradients(traced, *args, **options), want)


@pytest.mark.kernels
@pytest.mark.parametrize("name", patterns(32))
def test_every_pattern(name, tiles):
    seqlen_q, seqlen_k, options = patterns(400 if GPU else 128)[name]
    with kernels(*KERNELS):
        assert_right(
            fw.attention, *qkv(seqlen_q, seqlen_k, head_dim=128 if GPU else 24, dtype=DTYPES[-1]), **options
        )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [6, 16, 40, 64, 80, 96, 128, 256] if GPU else [6, 96])
def test_head_dims(head_dim, dtype):
    args = qkv(
        *(200, 333) if GPU else (20, 40),
        batch=2,
        num_heads=6 if GPU else 2,
        num_kv_heads=2,
        head_dim=head_dim,
        dtype=dtype,
    )
    assert_right(fw.attention, *args, causal=True)
    if head_dim in (64, 256):
        mask = Random(dtype, DEVICE)(200, 333).requires_grad_()
        assert_right(seeded, *args, mask=mask, softcap=5.0, dropout_p=0.2)


@pytest.mark.kernels
@given(st.integers(1, 140), st.integers(2, 140), st.booleans(), st.none() | st.integers(2, 150))
def test_any_lengths_and_window(seqlen_q, seqlen_k, causal, window):
    assert_right(fw.attention, *qkv(seqlen_q, seqlen_k, num_heads=1), causal=causal, window=window)


@pytest.mark.kernels
@pytest.mark.xfail(reason="its gradient is all cancellation, and 1.33 times the bound in the interpreter")
def test_a_lone_query_with_two_keys():
    assert_right(fw.attention, *qkv(30, 2, num_heads=1), causal=True)


@pytest.mark.kernels
def test_a_dkdv_program_that_sums_its_whole_gqa_group(tiles):
    args = qkv(5, 13_000 if GPU else 390, num_heads=6, num_kv_heads=2, dtype=torch.float16)
    assert_right(fw.attention, *args, causal=True, window=100)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(21,), (2, 1, 1, 21), (2, 18, 1), (2, 2, 18, 21)], ids=str)
def test_an_additive_mask_broadcasts_and_gets_its_gradient(shape):
    mask = Random(torch.float32, DEVICE)(*shape[::-1]).permute(*reversed(range(len(shape))))
    assert_right(fw.attention, *qkv(18, 21, batch=2), mask=mask.requires_grad_(shape[-1] > 1), causal=True)


@pytest.mark.parametrize("masked", [False, -math.inf])
def test_a_row_without_keys_gives_zeros(path, masked):
    mask = torch.full((20, 30), 0.0 if masked else True, device=DEVICE)
    mask[3], mask[:, 7] = masked, masked
    out, *grads = with_gradients(fw.attention, *qkv(20, 30, dtype=DTYPES[-1]), mask=mask)
    assert all(x.isfinite().all() and x.any() for x in (out, *grads))
    assert not any(x.any() for x in (out[:, :, 3], grads[0][:, :, 3], grads[1][:, :, 7], grads[2][:, :, 7]))


@pytest.mark.kernels
def test_a_row_masked_by_the_lowest_float_is_averaged_as_in_pytorch():
    mask = torch.zeros(20, 30, device=DEVICE)
    mask[3] = mask[:, 7] = torch.finfo(torch.float32).min
    assert_right(fw.attention, *qkv(20, 30), mask=mask)


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty(path, shape):
    args = qkv(*shape[1:], batch=shape[0])
    results = with_gradients(fw.attention, *args, causal=True)
    assert [x.shape for x in results] == [x.shape for x in (args[0], *args)]
    assert not any(x.any() for x in results)


@pytest.mark.kernels
def test_scores_beyond_float16():
    q, k, v = (x.detach() for x in qkv(20, 70, dtype=torch.float16))
    assert_right(fw.attention, 300 * q.sign(), 300 + 8 * k, v, causal=True)


@pytest.mark.kernels
def test_excluded_tiles_are_never_read(tiles):
    q, k, v = (x.detach() for x in qkv(400, num_heads=1, dtype=torch.float16))
    poisoned = v.clone()
    poisoned[:, :, :64] = poisoned[:, :, 384:] = torch.nan
    for options in ({"causal": True, "window": 30}, {"cu_seqlens": cumulative(0, 150, 260, 400)}):
        with kernels():
            got, want = (fw.attention(q, k, x, **options)[:, :, 192:256] for x in (poisoned, v))
        assert torch.equal(got, want)


@pytest.mark.kernels
def test_dropout_is_the_same_on_both_paths_and_in_the_backward_pass(tiles):
    assert_right(seeded, *qkv(70, 80, batch=2, dtype=DTYPES[-1]), dropout_p=0.3, window=50)


def test_dropout_has_the_right_rate_and_a_new_mask_for_every_head_and_call(path):
    q = torch.zeros(2, 2, 64, 64, device=DEVICE)
    v = torch.eye(64, device=DEVICE).expand(2, 2, -1, -1)  # so that the output is P
    first, second = (fw.attention(q, q, v, dropout_p=0.25) for _ in range(2))
    torch.testing.assert_close(first.unique(), q.new_tensor([0, 1 / 48]))
    assert abs((first == 0).float().mean() - 0.25) < 0.015
    assert len(torch.cat([first, second]).flatten(0, 1).unique(dim=0)) == 8
    assert not fw.attention(q, q, v, dropout_p=1.0).any()


@pytest.mark.kernels
@pytest.mark.parametrize("needs", [(True, False, False), (False, True, False), (False, False, True)], ids=str)
def test_frozen_inputs_and_an_expanded_gradient(needs):
    args = [x.detach().requires_grad_(need) for x, need in zip(qkv(9), needs, strict=True)]
    assert_right(lambda *args: fw.attention(*args, causal=True).sum(), *args)


@pytest.mark.kernels
def test_second_derivatives():
    def first_derivative(*args):
        (dq,) = torch.autograd.grad(fw.attention(*args, window=4).square().sum(), args[0], create_graph=True)
        return dq

    assert_right(first_derivative, *qkv(9))


def test_autocast_and_layout(path):
    args = qkv(9)
    with torch.autocast(DEVICE.type, torch.float16):
        out, *grads = with_gradients(fw.attention, *args, mask=torch.zeros(9, 9, device=DEVICE))
    assert out.dtype == torch.float16 and all(grad.dtype == torch.float32 for grad in grads)
    assert path == "reference" or out.transpose(1, 2).is_contiguous()


@pytest.mark.kernels
@pytest.mark.parametrize("values", [(1, 9), (0, 8), (0, 6, 3, 9), (0, 10**6), (0,)], ids=str)
def test_bad_cu_seqlens_give_nan_where_they_cannot_be_checked(values, path):
    q, k, v = qkv(9)
    out = attention_with_lse(q, k, v, None, cumulative(*values), None, True, None, 1.0, None, 0.0, "")[0]
    assert out.isnan().all()
    with pytest.raises(ValueError, match="attention: cu_seqlens must go from 0 to 9 and never fall, got"):
        fw.attention(q.cpu(), k.cpu(), v.cpu(), cu_seqlens=cumulative(*values).cpu())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(2, 9, 16)}, r"q must have shape \[batch, heads"),
        ({"k": torch.ones(1, 3, 9, 16), "v": torch.ones(1, 3, 9, 16)}, "k must .* divides q's 2, got 3"),
        ({"v": torch.ones(1, 1, 8, 16)}, "v must have shape"),
        ({"k": torch.ones(1, 1, 9, 16).half()}, "k must have the input's dtype"),
        (dict.fromkeys("qkv", torch.ones(1, 1, 1, 264)), "q must have from 1 to 256 channels"),
        (dict.fromkeys("qkv", torch.ones(1, 1, 1, 8).expand(1, 1, 2**29, 8)), "q must have at most"),
        ({"mask": torch.ones(9, 8)}, r"mask must broadcast to \[1, 2, 9, 9\]"),
        ({"mask": torch.ones(9, 9).long()}, "mask must be boolean or floating-point"),
        ({"mask": [True]}, "mask must be a tensor"),
        ({"window": 0}, "window must be at least 1"),
        ({"causal": "yes"}, "causal must be True or False"),
        ({"softcap": 0}, "softcap must"),
        ({"scale": math.nan}, "scale must"),
        ({"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
        ({"cu_seqlens": torch.tensor([0.0, 9])}, "cu_seqlens must be int32 or int64"),
        ({"q": torch.ones(1, 2, 5, 16), "cu_seqlens": torch.tensor([0, 9])}, "as many queries as keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(change, message):
    good = {"q": torch.ones(1, 2, 9, 16), "k": torch.ones(1, 1, 9, 16), "v": torch.ones(1, 1, 9, 16)}
    with pytest.raises((TypeError, ValueError), match=f"attention: .*{message}"):
        fw.attention(**good | change)


@pytest.mark.gpu
def test_bitwise_determinism():
    args = qkv(3000, batch=2, num_heads=16, num_kv_heads=4, head_dim=128, dtype=torch.bfloat16)
    with kernels(*KERNELS):
        first, *others = [with_gradients(fw.attention, *args, causal=True) for _ in range(8)]
    torch.testing.assert_close(others, [first] * 7, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_warm_launch_reads_whichever_tensors_it_is_given():
    """TMA descriptors are cached by address. These are more tensors than that cache holds."""
    q, k, v = qkv(70, head_dim=64, dtype=torch.bfloat16)
    others = [(q.detach() * (1 + i / 64)).requires_grad_() for i in range(150)]
    with fw.backend("triton"):
        got = [with_gradients(fw.attention, other, k, v) for other in others + others[::-1]]
        for i in (0, 1, 127, 149):
            want = with_gradients(fw.attention, q.detach().copy_(others[i].detach()).requires_grad_(), k, v)
            torch.testing.assert_close([got[i], got[-1 - i]], [want, want], rtol=0, atol=0)
    assert not torch.equal(got[0][0], got[1][0])
    assert_right(fw.attention, others[-1], k, v)


@pytest.mark.gpu
@pytest.mark.parametrize(("seqlen", "head_dim"), [(19, 64), (128, 128), (129, 128), (70, 256)])
def test_auto_is_right_on_both_sides_of_the_tiny_backward_threshold(seqlen, head_dim):
    args = qkv(seqlen, num_heads=4, num_kv_heads=2, head_dim=head_dim, dtype=torch.bfloat16)
    with kernels(*KERNELS), fw.backend("auto"):
        comparison = fw.testing.compare(fw.attention, *args, causal=True)
    assert comparison, str(comparison)
