"""Attention with heads of more than 256 channels."""

import pytest
import torch
import torch.nn.functional as F
from models import FAMILIES, VOCABULARY, build
from support import DEVICE, DTYPES, GPU, kernels

import fusewright as fw
from fusewright.testing import Difference

pytestmark = pytest.mark.kernels

DTYPE = DTYPES[-1]


@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "is_masked"),
    [(19, 19, True), (18, 37, False), pytest.param(1500, 2100, True, marks=pytest.mark.gpu)],
)
def test_it_keeps_the_accuracy_rule(seqlen_q, seqlen_k, is_masked, monkeypatch):
    from fusewright.hf import wide_attention

    if seqlen_q < 100:
        monkeypatch.setattr(wide_attention, "CHUNK_SIZE", 16)
        monkeypatch.setattr(wide_attention, "BLOCK", 1024 if GPU else 32)
    q, upstream = torch.randn(2, 2, seqlen_q, 4, 264, device=DEVICE).to(DTYPE).transpose(2, 3)
    k, v = torch.randn(2, 2, 2, seqlen_k, 264, device=DEVICE).to(DTYPE)
    mask = torch.rand(2, 1, seqlen_q, seqlen_k, device=DEVICE) > 0.5 * is_masked - 1e-6
    mask[0, 0, 1] = not is_masked

    def run(attend, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        return (out := attend(*leaves)).detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))

    def plain(q, k, v):
        visible = mask.tril(seqlen_k - seqlen_q)
        scores = (0.1 * q @ k.repeat_interleave(2, 1).mT).where(visible, -1e4)
        return (F.softmax(scores, -1) * visible) @ v.repeat_interleave(2, 1)

    def ours(q, k, v):
        return wide_attention.wide_attention(q, k, v, mask if is_masked else None, 0.1).transpose(1, 2)

    with kernels("wide_softmax_kernel"):
        got = run(ours, DTYPE)
    for results in zip(
        ("out", "dq", "dk", "dv"), got, run(plain, DTYPE), run(plain, torch.float64), strict=True
    ):
        assert (difference := Difference.between(*results)).ok, difference


@pytest.mark.parametrize("name", ["plain", "position_ids", "attention_mask"])
def test_gemma_4_takes_it_with_packing_and_padding(name, monkeypatch):
    settings = FAMILIES["gemma4"] | {
        "global_head_dim": 272,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 0,
    }
    model = build(settings | {"layer_types": settings["layer_types"][:2]}, DTYPE)
    assert "chunked attention" in fw.patch(model).fused["model.layers.1.self_attn"]
    ids = torch.randint(VOCABULARY, (1, 5), device=DEVICE)
    values = {"position_ids": [0, 1, 0, 1, 2], "attention_mask": [0, 0, 1, 1, 1]}
    inputs = {name: torch.tensor([values[name]], device=DEVICE)} if name in values else {}
    found = []
    for minimum in (5, 6):
        monkeypatch.setattr("fusewright.hf.attention.MIN_WIDE_QUERIES", minimum)
        with kernels() as names, torch.no_grad():
            found.append(model(ids, use_cache=False, **inputs).logits[:, 2:].float())
        assert ("wide_softmax_kernel" in names) == (minimum == 5)
    assert (found[0] - found[1]).norm() < 8 * torch.finfo(DTYPE).eps * found[1].norm()
