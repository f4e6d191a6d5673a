"""Tensors of more than 2³¹ elements, where a 32-bit offset would wrap. The last rows show it."""

from functools import partial

import pytest
import torch
from support import DEVICE, kernels

import fusewright as fw
from fusewright.ops.dropout_add import dropout_add
from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.ops.qk_norm_rope import qk_norm_rope
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.rope import rope
from fusewright.ops.swiglu import swiglu
from fusewright.ops.swiglu_mlp import swiglu_mlp
from fusewright.testing import Difference

pytestmark = pytest.mark.gpu


def small(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) / 64


def narrow_ffn(x, w):
    return fw.ffn(x, w[:, :128], None, w[:, 128:256].T, None, residual=x)


def ffn_gradients(x, w):
    """Only the last rows get a gradient, so all of the weights' comes from beyond 2³¹."""
    leaves = x.detach().view(-1, 128).requires_grad_(), w.detach().requires_grad_()
    return torch.autograd.grad(narrow_ffn(*leaves)[-256:].square().sum(), leaves)


def hyper_connection(x, w):
    """The result, and the gradients of the streams and of fn from its last rows."""
    x, fn = x.detach().view(-1, 4, 1024).requires_grad_(), w[:24].detach().requires_grad_()
    post, comb, collapsed, streams = fw.mhc_pre(x, fn, 64 * w[24, :3], 64 * w[25, :24])
    out = fw.mhc_post(streams, collapsed, post, comb)
    return out.detach(), *torch.autograd.grad(out[-8:].square().sum(), (x, fn))


def varlen_attention(x, w):
    """The result and the gradient, with the last 8 tokens as a sequence of their own."""
    tokens, x = len(x), x.detach().requires_grad_()
    heads = x.view(1, tokens, 32, 128).transpose(1, 2)
    cu_seqlens = torch.tensor([0, tokens - 8, tokens], device=DEVICE)
    out = fw.attention(heads, heads[:, :8], heads[:, 8:16], window=4, scale=0.02, cu_seqlens=cu_seqlens)
    out = out[0].transpose(0, 1)
    return out.detach(), *torch.autograd.grad(out[-8:].square().sum(), x)


def static_mix(x, w):
    x, matrix = x.detach().view(-1, 4, 1024).requires_grad_(), (64 * w[:4, :4]).requires_grad_()
    out = fw.stream_mix(x, x.detach(), matrix, matrix, matrix)
    return out.detach(), *torch.autograd.grad(out[-8:].square().sum(), (x, matrix))


def gradient(op, x, *others):
    """The gradient of the output's sum with respect to x."""
    out = op(x := x.detach().requires_grad_(), *others)
    return torch.autograd.grad(out, x, torch.ones_like(out))[0]


def pinn(x, w):
    """Second derivatives of 1,024 outputs in 4 inputs."""
    layers = w[4:20, :32], w[20, :16], w[:0, :256].view(0, 16, 16), w[:0, :16], w[:16, :1024].T, w[21, :1024]
    return fourier_derivatives(x[:, :4], w[:4, :16], *[16 * layer for layer in layers])[2]


def with_rope(op, x, w, *norm_weights):
    heads = x.view(-1, 32, 1, 128)
    return op(heads, heads[:, :1], *norm_weights, 64 * w[:1, None, :128], 64 * w[1:2, None, :128])[0]


def with_norm_and_rope(x, w):
    return with_rope(qk_norm_rope, x, w, 64 * w[2, :128], 64 * w[3, :128])


def mlp(x, w):
    return swiglu_mlp(x[:, :32], 8 * w.T, 8 * w.flip(0).T, w)


def head_loss(x, w):
    return fw.linear_cross_entropy(x, w, labels(x), reduction="none")


def delta_rule(x, w):
    """Every eighth token forgets all before it."""
    heads = x.view(1, -1, 32, 128)
    g = -heads[..., 0].abs()
    g[:, ::8] = -torch.inf
    return fw.gated_delta_rule(heads, heads, heads, g, heads[..., 1].sigmoid())[0].view_as(x)


def large_weight(x):
    """Its 8-bit codes alone pass 2³¹ bytes."""
    return fw.quantize(x.bfloat16(), "int8")


def labels(x):
    return x[:, 0].abs().long()


CALLS = {
    "rms_norm gradient": lambda x, w: gradient(rms_norm, x, 64 * w[0]),
    "add_rms_norm gradient": lambda x, w: gradient(lambda x: fw.add_rms_norm(x, x, 64 * w[0])[0], x),
    "rope gradient": lambda x, w: gradient(partial(with_rope, rope), x, w),
    "qk_norm_rope": with_norm_and_rope,
    "qk_norm_rope gradient": lambda x, w: gradient(with_norm_and_rope, x, w),
    "swiglu_mlp": mlp,
    "swiglu_mlp gradient": lambda x, w: gradient(mlp, x, w),
    "linear_cross_entropy": head_loss,
    "linear_cross_entropy gradient": lambda x, w: gradient(head_loss, x, w),
    "linear_gelu gradient": lambda x, w: gradient(fw.linear_gelu, x, w),
    "sinkhorn": lambda x, w: fw.sinkhorn(x.view(-1, 4, 4), iters=2),
    "sinkhorn gradient": lambda x, w: gradient(lambda m: fw.sinkhorn(m, iters=2)[:, 0], x.view(-1, 4, 4)),
    "fourier_derivatives": pinn,
    "quantized_linear": lambda x, w: fw.quantized_linear(w[:1], large_weight(x)).T,
    "dequantize": lambda x, w: fw.dequantize(large_weight(x), x.dtype),
    "add_rms_norm": lambda x, w: fw.add_rms_norm(x, x)[0],
    "swiglu gradient": lambda x, w: gradient(swiglu, x, x),
    "cross_entropy": lambda x, w: fw.cross_entropy(x, labels(x), reduction="none"),
    "cross_entropy gradient": lambda x, w: gradient(
        partial(fw.cross_entropy, reduction="none"), x, labels(x)
    ),
    **{f"mHC {i}": lambda x, w, i=i: hyper_connection(x, w)[i] for i in range(3)},
    **{f"stream_mix {i}": lambda x, w, i=i: static_mix(x, w)[i] for i in range(3)},
    **{f"attention {i}": lambda x, w, i=i: varlen_attention(x, w)[i] for i in range(2)},
    "fourier_features": lambda x, w: fw.fourier_features(x[:, :2], w[:2, :2048]),
    "qkv rows": lambda x, w: fw.qkv_projection(x, w, w, w)[2],
    "qkv weights, one row": lambda x, w: fw.qkv_projection(w[:1], w, w, x)[2].T,
    "gate-up rows": lambda x, w: fw.gate_up_swiglu(x, w, w),
    "gate-up weights, few rows": lambda x, w: fw.gate_up_swiglu(w[:8], x, x).T,
    "linear_gelu": lambda x, w: fw.linear_gelu(x, w),
    "dropout_add": lambda x, w: dropout_add(x, x, None, 0.0),
    "ffn": lambda x, w: narrow_ffn(x.view(-1, 128), w),
    "ffn input gradient": lambda x, w: ffn_gradients(x, w)[0],
    "ffn weight gradient": lambda x, w: ffn_gradients(x, w)[1],
    "top_k": lambda x, w: fw.top_k(x, 3)[1],
    "sample": lambda x, w: fw.sample(x, temperature=0),
    "rms_norm": lambda x, w: rms_norm(x),
    "short_conv": lambda x, w: fw.short_conv(x.view(-1, 8, 4096), w[:4].T, None, x.view(-1, 8, 4096)).view_as(
        x
    ),
    "gated_delta_rule": delta_rule,
    "swiglu": lambda x, w: swiglu(x, x),
    "rope": lambda x, w: rope(*[x.view(-1, 32, 1, 128)] * 2, w[:1, None, :128], w[1:2, None, :128])[1],
}


def test_the_last_rows_are_right():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    x, w = torch.randn(524_296, 4096, device=DEVICE, dtype=torch.bfloat16), small(32, 4096)
    wrong = []
    for name, call in CALLS.items():
        with kernels():
            ours = call(x, w)[-8:].clone()
        with fw.backend("reference"):
            plain, exact = call(x[-8:], w)[-8:], call(x[-8:].double(), w.double())[-8:]
        if not (difference := Difference.between(name, ours, plain, exact)).ok:
            wrong.append(str(difference))
    assert not wrong
    x.grad, before = torch.zeros_like(x), x[-2:].clone()
    x.grad[-1] = 1
    with kernels("adamw_update_kernel"):
        fw.optim.AdamW([x], lr=1.0, weight_decay=0).step()
    torch.testing.assert_close(before - x[-2:], x.grad[-2:], rtol=0, atol=0.04)
    del x
    torch.cuda.empty_cache()
