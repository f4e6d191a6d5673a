"""Layers need not be alike: each back end reads every size from the layer's own spec."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import FAMILIES, build, token_ids
from support import DEVICE

import fusewright as fw
from fusewright.llm.models import registry
from fusewright.llm.models.build import build_model, weight_slots
from fusewright.llm.models.spec import AttentionSpec, LayerSpec, MLPSpec, RopeSpec

ODD_LAYER = LayerSpec(
    AttentionSpec(4, 1, 12, 0.4, RopeSpec((1.0, 0.5, 0.2, 0.1, 0.03, 0.01), 1.1), window=5, qkv_bias=True),
    MLPSpec(40, bias=True),
    norm_eps=0.1,
)


def by_the_formula(model, ids):
    def norm(x, module):
        return F.rms_norm(x, x.shape[-1:], module.weight, module.eps)

    def linear(x, module):
        return F.linear(x, module.weight, module.bias)

    x, positions = model.embedding[ids], torch.arange(len(ids))
    for layer in model.layers:
        mixer, mlp, spec = layer.mixer, layer.mlp, layer.mixer.spec
        q, k, v = (
            linear(norm(x, mixer.norm), part).unflatten(1, (-1, spec.head_dim)).transpose(0, 1)
            for part in mixer.inputs
        )
        turn = (
            torch.exp(1j * positions[:, None] * torch.tensor(spec.rope.inv_freq)) * spec.rope.attention_factor
        )
        q, k = (torch.view_as_real(torch.complex(*t.chunk(2, -1)) * turn).flatten(-2) for t in (q, k))
        distance = positions[:, None] - positions
        mask = (distance >= 0) & (distance < spec.window)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale, enable_gqa=True)
        x = x + linear(out.transpose(0, 1).flatten(1), mixer.out)
        normed = norm(x, mlp.norm)
        x = x + linear(F.silu(linear(normed, mlp.gate)) * linear(normed, mlp.up), mlp.down)
    return linear(norm(x, model.norm), model.lm_head)


@pytest.mark.parametrize(
    ("backend", "device", "dtype", "tolerance"),
    [
        ("reference", DEVICE, "float32", 5e-5),
        pytest.param("triton", DEVICE, "float32", 5e-5, marks=pytest.mark.kernels),
        pytest.param("triton", DEVICE, "float16", 2e-2, marks=pytest.mark.kernels),
        pytest.param("auto", "webgpu", "float32", 5e-5, marks=[pytest.mark.webgpu, pytest.mark.slow]),
    ],
    ids=str,
)
def test_layers_of_different_shapes(backend, device, dtype, tolerance, monkeypatch):
    model, llama, ids = build(FAMILIES["llama"]), registry.FAMILIES["llama"], token_ids(12)
    spec = llama.build_spec(model.config)
    spec = replace(spec, layers=(spec.layers[0], ODD_LAYER))
    tensors = {
        name: torch.randn(shape) * shape[-1] ** -0.5 + ("norm" in name)
        for name, (*_, shape) in weight_slots(spec, llama.names).items()
    }
    monkeypatch.setitem(registry.FAMILIES, "llama", replace(llama, build_spec=lambda _: spec))
    monkeypatch.setattr(model, "state_dict", lambda: tensors)
    with fw.backend(backend):
        ours = fw.load(model, device=device, dtype=dtype).logits(ids, prefill=10)
    expected = by_the_formula(build_model(spec, llama.names, lambda name, _: tensors[name], {}), ids)
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance)
