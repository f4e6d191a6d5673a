"""Tensors of more than 2³¹ elements, where a 32-bit offset would wrap. The last rows show it."""

import pytest
import torch
from support import DEVICE, kernels

import fusewright as fw
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.rope import rope
from fusewright.ops.swiglu import swiglu
from fusewright.testing import Difference

pytestmark = pytest.mark.gpu


def small(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) / 64


CALLS = {
    "qkv rows": lambda x, w: fw.qkv_projection(x, w, w, w)[2],
    "qkv weights, one row": lambda x, w: fw.qkv_projection(w[:1], w, w, x)[2].T,
    "gate-up rows": lambda x, w: fw.gate_up_swiglu(x, w, w),
    "gate-up weights, few rows": lambda x, w: fw.gate_up_swiglu(w[:8], x, x).T,
    "top_k": lambda x, w: fw.top_k(x, 3)[1],
    "sample": lambda x, w: fw.sample(x, temperature=0),
    "rms_norm": lambda x, w: rms_norm(x),
    "swiglu": lambda x, w: swiglu(x, x),
    "rope": lambda x, w: rope(*[x.view(-1, 32, 1, 128)] * 2, w[:1, None, :128], w[1:2, None, :128])[1],
}


def test_the_last_rows_are_right():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    x, w = torch.randn(524_296, 4096, device=DEVICE, dtype=torch.bfloat16), small(32, 4096)
    for name, call in CALLS.items():
        with kernels():
            ours = call(x, w)[-8:].clone()
        with fw.backend("reference"):
            difference = Difference.between(name, ours, call(x[-8:], w), call(x[-8:].double(), w.double()))
        assert difference.ok, difference
    del x
    torch.cuda.empty_cache()
