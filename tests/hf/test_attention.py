"""A patched model's attention, against transformers' own with a dense mask."""

import copy
import pickle

import pytest
import torch
import transformers
from models import SMALLEST, VOCABULARY, build
from support import DEVICE, kernels, python

import fusewright as fw

pytestmark = pytest.mark.kernels

WINDOWED = {**SMALLEST, "model_type": "mistral", "sliding_window": 4}
IDS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0, 1], [0, 1, 0, 1, 2, 3, 4, 5, 6]], device=DEVICE)
PADDING = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1] * 9], device=DEVICE)
INPUTS = {
    "plain": {},
    "padded": {"attention_mask": PADDING},
    "packed": {"position_ids": POSITIONS},
    "packed alike": {"position_ids": POSITIONS[:1]},
}


def logits_and_grad(model, **inputs):
    logits = model(IDS, use_cache=False, **inputs).logits[:, 3:]
    return logits, *torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)


@pytest.mark.parametrize("settings", [SMALLEST, WINDOWED], ids=["full", "window"])
@pytest.mark.parametrize("name", INPUTS)
def test_padding_windows_and_packing(settings, name):
    model = build(settings)
    twin = type(model)(model.config).to(DEVICE)  # which shares the config, and is not patched
    twin.load_state_dict(model.state_dict())
    want = logits_and_grad(model, **INPUTS[name])
    assert "flash attention" in fw.patch(model).fused["model.layers.0.self_attn"]
    with kernels("attention_kernel", "attention_dkdv_kernel") as names:
        torch.testing.assert_close(logits_and_grad(model, **INPUTS[name]), want, rtol=1e-4, atol=1e-5)
        assert ("seq_bounds_kernel" in names) == name.startswith("packed")
        count = len(names)
        torch.testing.assert_close(logits_and_grad(twin, **INPUTS[name]), want)
        assert len(names) == count


@pytest.mark.parametrize("name", ["padded", "packed"])
def test_an_unpatched_model_that_is_given_our_name_stays_right(name):
    model = build(WINDOWED)
    want = logits_and_grad(model, **INPUTS[name])
    fw.patch(build())  # which registers the name
    model.config._attn_implementation = "fusewright"  # as in a pickle of version 0.1.0
    with fw.backend("triton"):
        torch.testing.assert_close(logits_and_grad(model, **INPUTS[name]), want)
    fw.patch(model)
    assert model.config._attn_implementation == "sdpa"


def test_packed_sequences_do_not_attend_to_each_other():
    fw.patch(model := build())
    with kernels("seq_bounds_kernel"), torch.no_grad():
        packed = model(IDS, position_ids=POSITIONS, use_cache=False).logits
        torch.testing.assert_close(packed[1, 2:], model(IDS[1:, 2:]).logits[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("settings", [SMALLEST, WINDOWED], ids=["full", "window"])
def test_generating_from_a_left_padded_batch(settings, cache):
    fw.patch(patched := copy.deepcopy(plain := build(settings)))
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    with kernels(*["attention_kernel"] * (cache == "dynamic")):
        got, want = (
            model.generate(IDS, attention_mask=PADDING, **options).logits for model in (patched, plain)
        )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_custom_4d_mask_is_kept():
    fw.patch(patched := copy.deepcopy(plain := build()))
    mask = torch.ones(2, 1, 9, 9, dtype=torch.bool, device=DEVICE)  # not causal
    with kernels():
        got = logits_and_grad(patched, attention_mask=mask)
    torch.testing.assert_close(got, logits_and_grad(plain, attention_mask=mask), rtol=1e-4, atol=1e-5)


def test_only_sdpa_is_replaced_and_the_config_keeps_its_name(tmp_path):
    fw.patch(model := build())
    model.save_pretrained(tmp_path)
    assert "fusewright" not in (tmp_path / "config.json").read_text()
    (tmp_path / "model").write_bytes(pickle.dumps(copy.deepcopy(model).cpu()))
    with kernels("attention_kernel"):
        model(IDS)
    with pytest.raises(ValueError, match="exactly one of input_ids"):
        model()
    assert model.config._attn_implementation == "sdpa"  # which trainers copy to other models
    fw.unpatch(model)
    script = "import pickle, sys, torch; pickle.load(open(sys.argv[1], 'rb'))(torch.ones(1, 3).long())"
    assert (done := python("-c", script, tmp_path / "model")).returncode == 0, done.stderr

    eager = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").to(
        DEVICE
    )
    assert "stays eager" in fw.patch(eager).skipped["model.layers.0.self_attn"]
    assert eager(IDS, output_attentions=True).attentions[0].shape == (2, 2, 9, 9)
