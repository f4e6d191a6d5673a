"""Every family that the generator runs, patched against unpatched.

The reference path checks how each is wired. The kernels run all of them on a GPU, and the oddest elsewhere.
"""

import copy

import pytest
import torch
from models import MOE_FAMILIES, ONE_OF_EACH, VOCABULARY, build
from published import wrapped, wrapper_of
from support import DEVICE, GPU, kernels

import fusewright as fw
from fusewright.hf import families
from fusewright.llm.models import registry

RELEASED = ("llama", "mistral", "qwen2", "qwen3")  # which test_patch.py covers
MODELS = {name: s for name, s in (ONE_OF_EACH | MOE_FAMILIES).items() if name not in RELEASED}
MULTIMODAL = [name for name, settings in MODELS.items() if wrapper_of(settings)]
HEAD = "linear_cross_entropy_kernel"


def pair(name, multimodal=False, **changes):
    settings = MODELS[name] | changes
    plain = wrapped(build(settings), settings) if multimodal else build(settings)
    if name in MOE_FAMILIES:
        plain.set_experts_implementation("eager")  # the grouped GEMM has no float32
    report = fw.patch(patched := copy.deepcopy(plain.train()))
    return patched, plain, report


def batch(tokens=23):
    """By default it is longer than the windows, and than Ministral's original context."""
    ids = torch.randint(VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def results(model, **inputs):
    model.zero_grad()
    (out := model(**inputs)).loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return out, {"loss": out.loss, **grads}


def assert_same_step(patched, plain, **inputs):
    (ours, got), (theirs, want) = (results(model, **inputs) for model in (patched, plain))
    assert got.keys() == want.keys()
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys() - {"logits"}
    assert got["loss"].item() == pytest.approx(want["loss"].item(), rel=1e-5)
    for name in want:
        assert (got[name] - want[name]).norm() <= 1e-3 * want[name].norm() + 1e-6, name
    return ours, theirs


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # which would take TF32


def test_the_families_are_the_generators():
    assert {*families.FAMILIES} == {*registry.FAMILIES, "deepseek_v4"}
    assert {*families.WRAPPERS} == {*registry.MULTIMODAL_TYPES}


@pytest.mark.parametrize(
    ("name", "multimodal"), [(name, False) for name in MODELS] + [(name, True) for name in MULTIMODAL]
)
def test_loss_gradients_and_logits(name, multimodal):
    patched, plain, report = pair(name, multimodal)
    expected = ("left to", "adds its residuals apart", "stays eager", "has a bias")
    assert all(any(words in reason for words in expected) for reason in report.skipped.values()), str(report)
    assert report.fused[type(patched).__name__].startswith("head + cross-entropy")
    assert_same_step(patched, plain, **batch())
    patched.gradient_checkpointing_enable()
    assert_same_step(patched, plain, **batch(), use_cache=False)

    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with torch.no_grad():
        got, want = (model.eval()(**batch()) for model in (patched, plain))
        torch.testing.assert_close(
            (got.loss, got.logits[1]), (want.loss, want.logits[1]), rtol=1e-3, atol=1e-3
        )
        got, want = (model.generate(batch()["input_ids"][1:], **options).logits for model in (patched, plain))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in MODELS if name in ONE_OF_EACH])
def test_with_fused_lora(name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    plain = peft.get_peft_model(build(MODELS[name]), config).train()
    report = fw.patch(patched := copy.deepcopy(plain))
    assert all("+ LoRA" in fusion for path, fusion in report.fused.items() if path.endswith("self_attn"))
    assert any(path.endswith("self_attn") for path in report.fused)
    assert_same_step(patched, plain, **batch())


@pytest.mark.kernels
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("gemma4", "qwen3_5") else pytest.mark.gpu) for name in MODELS],
)
def test_the_kernels_run(name):
    patched, plain, report = pair(name, name in MULTIMODAL)
    expected = [HEAD, "rope_kernel", "rms_norm_backward_kernel"] + ["attention_kernel"] * (name != "gpt_oss")
    if name not in ("gpt_oss", "qwen3_moe"):
        assert ("GeGLU" if "gemma" in name else "SwiGLU") in report.fused.values()
        expected.append("swiglu_kernel")
    with kernels(*expected):
        assert_same_step(patched, plain, **batch(23 if GPU else 5))


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "phi3", "olmo2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_about_as_close_to_float32_as_without_the_patch(name, autocast):
    patched, plain, _ = pair(name)
    exact, errors = results(plain, **batch())[1], []
    for model in (patched, plain):
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = (model if autocast else model.bfloat16())(**batch()).loss
        loss.backward()
        gaps = [(p.grad - exact[path]).flatten() for path, p in model.named_parameters() if path in exact]
        errors.append(torch.cat(gaps).norm())
    assert 0 < errors[0] < 2 * errors[1]


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe", "gpt_oss"])
def test_the_routers_auxiliary_loss_survives(name):
    patched, plain, _ = pair(name, router_aux_loss_coef=0.5, output_router_logits=True)
    ours, theirs = assert_same_step(patched, plain, **batch(), num_items_in_batch=50)
    torch.testing.assert_close(ours.aux_loss, theirs.aux_loss)
    without, _ = assert_same_step(
        patched, plain, **batch(), num_items_in_batch=50, output_router_logits=False
    )
    assert ours.aux_loss > 1 and (ours.loss - without.loss).item() == pytest.approx(
        ours.aux_loss.item() / 2, 1e-4
    )
    if name in MULTIMODAL:
        patched, plain, _ = pair(name, True, router_aux_loss_coef=0.5)
        assert assert_same_step(patched, plain, **batch(), output_router_logits=True)[0].aux_loss > 1


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "argument", "changes"),
    [
        ("gemma3", "token_type_ids", {}),
        ("gemma4", "mm_token_type_ids", {"use_bidirectional_attention": "vision"}),
    ],
)
def test_an_images_tokens_still_see_each_other(name, argument, changes):
    patched, plain, _ = pair(name, True, **changes)
    ids = batch(4)["input_ids"][:1]
    types = {argument: torch.tensor([[0, 1, 1, 1]], device=DEVICE)}
    with kernels() as names, torch.no_grad():
        got, want = (model(ids, **types).logits for model in (patched, plain))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    assert "attention_kernel" not in names and not torch.allclose(want, plain(ids).logits, atol=1e-2)


@pytest.mark.kernels
def test_heads_too_wide_for_our_attention_share_its_masks():
    patched, plain, report = pair("gemma4", global_head_dim=512)
    assert "flash attention" in report.fused["model.layers.0.self_attn"]
    assert "chunked attention" in report.fused["model.layers.1.self_attn"]
    inputs = {"position_ids": torch.tensor([[0, 1, 0, 1, 2]], device=DEVICE), "use_cache": False}
    with kernels("seq_bounds_kernel"), torch.no_grad():
        got, want = (
            m(batch(5)["input_ids"][:1], **inputs, logits_to_keep=4).logits for m in (patched, plain)
        )
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("installed", [False, True])
def test_the_report_says_when_flash_linear_attention_would_help(installed, monkeypatch):
    monkeypatch.setattr("fusewright.hf.rules.is_flash_linear_attention_available", lambda: installed)
    skipped = pair("qwen3_5_moe")[2].skipped
    assert ("install it" in skipped["model.layers.0.linear_attn"]) != installed
    assert skipped["model.layers.0.mlp.experts"] == "experts are left to transformers"
