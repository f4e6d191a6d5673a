"""The calls that `auto` dispatches to cuDNN, and the fallbacks from it to our kernels."""

from functools import partial

import pytest
import torch
from support import DEVICE, GPU, kernels
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ops.attention import cudnn
from fusewright.ops.attention.spec import inputs
from fusewright.runtime.spec import Random

pytestmark = pytest.mark.skipif(
    not GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs an H100"
)

KERNELS = ["attention_kernel", "attention_dq_kernel", "attention_dkdv_kernel"]
without_cudnn = partial(sdpa_kernel, SDPBackend.MATH)
deterministic_cudnn = partial(torch.backends.cudnn.flags, enabled=True, deterministic=True)


@pytest.fixture(autouse=True)
def no_shapes_seen(monkeypatch):
    monkeypatch.setattr(cudnn, "_seen_shapes", type(cudnn._seen_shapes)(set))


def qkv(seqlen_q=1024, seqlen_k=None, dtype=torch.bfloat16):
    return [
        x.requires_grad_()
        for x in inputs(Random(dtype, DEVICE), 2, 16, 4, seqlen_q, seqlen_k or seqlen_q, 128)
    ]


def layer(*args):
    """As in a model, so that the gradient comes back in the output's layout."""
    return fw.attention(*args, causal=True, scale=0.07).transpose(1, 2).flatten(2)


def launches_in(function, *args, **options):
    """Checks the result and the gradients, and names every kernel of ours that ran, in order."""
    from fusewright.runtime.launch import recorded_launches

    with recorded_launches() as names:
        assert (comparison := fw.testing.compare(function, *args, **options)), str(comparison)
    return names


def our_kernels_in(function, *args):
    names = launches_in(function, *args)
    return [name for name in KERNELS if name in names]


def test_which_calls_go_to_cudnn(monkeypatch):
    def by_cudnn(seqlen_q, seqlen_k=None, **options):
        names = launches_in(fw.attention, *qkv(seqlen_q, seqlen_k), **options)
        assert names[:3] in ([], KERNELS)
        return not names

    monkeypatch.setattr(cudnn, "MAX_SHAPES", 2)
    assert by_cudnn(1500, causal=True) and by_cudnn(1100, 2000)
    assert not by_cudnn(100, causal=True) and not by_cudnn(1500, causal=True, window=700)
    assert not by_cudnn(2000, 1100, causal=True) and not by_cudnn(1100, 2000, causal=True)
    assert [by_cudnn(seqlen, causal=True) for seqlen in (1501, 1502, 1500)] == [True, False, True]
    with kernels(), fw.backend("auto"):  # which is deterministic
        assert not by_cudnn(1500, causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("needs", [(True, True, True), (True, False, False), (False, False, True)], ids=str)
def test_an_ordinary_call_runs_none_of_our_kernels(needs, dtype):
    args = [x.detach().requires_grad_(need) for x, need in zip(qkv(dtype=dtype), needs, strict=True)]
    assert not our_kernels_in(layer, *args)


def test_keys_of_another_length_run_none_of_our_kernels():
    assert not our_kernels_in(lambda *args: fw.attention(*args).transpose(1, 2), *qkv(1100, 2000))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_in_another_layout(compiled):
    function = torch.compile(fw.attention, fullgraph=True) if compiled else fw.attention
    assert not our_kernels_in(layer, *qkv(1500))  # the layout that cuDNN sees first
    assert not our_kernels_in(lambda *args: function(*args, causal=True).sum(2), *qkv(1500))


def test_a_misaligned_gradient_goes_to_our_kernels():
    def shifted(*args):
        out = layer(*args).flatten()
        return torch.cat([out.new_zeros(1), out])

    assert our_kernels_in(shifted, *qkv()) == KERNELS[1:]


@pytest.mark.parametrize("switch", [without_cudnn, deterministic_cudnn])
def test_a_switch_between_the_passes(switch):
    def only_forward(*args):
        with switch():
            return layer(*args)

    def only_backward(*args):
        out = layer(*args)
        with switch():
            return torch.autograd.grad(out, args, Random(torch.bfloat16, DEVICE)(*out.shape).to(out))

    assert our_kernels_in(only_forward, *qkv()) == KERNELS[:1]
    assert our_kernels_in(only_backward, *qkv()) == KERNELS[1:]


def test_second_derivatives():
    def first_derivative(*args):
        return torch.autograd.grad(layer(*args).square().sum(), args[0], create_graph=True)

    assert "attention_kernel" not in our_kernels_in(first_derivative, *qkv())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def gradients(attend):
        args = qkv()
        attend(*args).square().sum().backward()
        return [x.grad for x in args]

    def first_run_without_cudnn(*args):
        with without_cudnn():
            return checkpoint(layer, *args, use_reentrant=reentrant)

    for attend in (partial(checkpoint, layer, use_reentrant=reentrant), first_run_without_cudnn):
        for got, plain in zip(gradients(attend), gradients(layer), strict=True):
            assert (got - plain).norm() < 0.01 * plain.norm()
