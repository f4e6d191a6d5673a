"""A patched model against the same model unpatched, by the installed transformers."""

import contextlib
import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers
from models import FAMILIES, SMALLEST, VOCABULARY, build
from support import DEVICE, DTYPES, GPU, kernels

import fusewright as fw

pytestmark = pytest.mark.kernels

HEAD, NORMS = "linear_cross_entropy_kernel", ("rms_norm_kernel", "rms_norm_backward_kernel")
FUSED = (HEAD, *NORMS, "rope_kernel", "swiglu_backward_kernel")


def pair(settings=SMALLEST, **options):
    plain = build(settings).train()
    fw.patch(patched := copy.deepcopy(plain), **options)
    return patched, plain


def batch(tokens=6, padded=True):
    ids = torch.randint(VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[0, -2:] = not padded
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def results(model, **inputs):
    model.zero_grad()
    (loss := model(**inputs).loss).backward()
    return {"loss": loss, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_matches(patched, plain, *launched, rtol=2e-5, **inputs):
    inputs = inputs or batch()
    with kernels(*launched) as names:
        got = results(patched, **inputs)
    want = results(plain, **inputs)
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name] - want[name]).norm() <= rtol * want[name].norm() + 1e-7, name
    return names


@pytest.fixture(autouse=True)
def triton_in_every_thread(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_BACKEND", "triton")  # checkpointing recomputes in autograd's thread


@pytest.mark.parametrize("family", ["llama-yarn", "llama-biased", "mistral", "qwen2-windowed", "qwen3"])
def test_loss_gradients_logits_and_generated_tokens(family):
    patched, plain = pair(FAMILIES[family])
    assert_matches(
        patched, plain, *FUSED, **batch({"mistral": 22, "qwen2-windowed": 10}.get(family, 4))
    )  # past the window
    prompt, options = batch(padded=False), {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    with kernels("cross_entropy_kernel"), torch.no_grad():
        got, want = (model.eval()(**prompt) for model in (patched, plain))
        tokens = [model.generate(prompt["input_ids"], **options) for model in (patched, plain)]
    torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits), rtol=1e-4, atol=1e-4)
    assert torch.equal(*tokens)


def test_many_tokens_use_one_qkv_gemm():
    patched, plain = pair({**SMALLEST, "attention_bias": True})
    with torch.profiler.profile(record_shapes=True) as profile:
        assert_matches(patched, plain, **batch(32, padded=False))
    assert any([64, 32] in event.input_shapes for event in profile.events() if event.name == "aten::linear")


def test_deepseek_v4():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "head_dim": 16, "q_lora_rank": 8, "o_lora_rank": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "o_groups": 2}
    config = transformers.DeepseekV4Config(
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        hc_mult=3,
        hc_sinkhorn_iters=3,
        initializer_range=0.2,
        **sizes,
        **experts,
    )
    plain = (
        transformers.DeepseekV4ForCausalLM._from_config(config, experts_implementation="eager")
        .to(DEVICE)
        .train()
    )
    report = fw.patch(patched := copy.deepcopy(plain))
    assert "mixture of experts" in report.skipped["model.layers.0.mlp"]
    assert_matches(
        patched, plain, "mhc_post_kernel", "mhc_streams_backward_kernel", *NORMS, rtol=1e-3, **batch()
    )
    patched.gradient_checkpointing_enable()
    assert assert_matches(patched, plain, rtol=1e-3, **batch()).count("mhc_project_kernel") == 4
    patched.model.layers[0].ffn_hc.register_forward_hook(lambda module, args, out: None)
    assert "mhc_post_kernel" not in assert_matches(
        patched, plain, "mhc_coefficients_kernel", rtol=1e-3, **batch()
    )


def test_one_instance_changes_keeps_its_parameters_and_can_be_restored():
    model, other = build().train(), build().train()
    before = list(model.named_parameters()), [set(vars(module)) for module in model.modules()]
    signature, report = inspect.signature(model.forward), fw.patch(model)
    assert fw.patch(model) == report and not report.skipped and len(report.fused) == 7
    assert "fused SwiGLU: model.layers.0.mlp" in str(report)
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in before[0]]
    assert (
        list(model.state_dict()) == list(other.state_dict()) and inspect.signature(model.forward) == signature
    )
    assert model(**batch()).logits is None and other(**batch()).logits is not None
    fw.unpatch(model)
    fw.unpatch(model)
    assert all(
        "forward" not in vars(module) and "_fusewright" not in vars(module) for module in model.modules()
    )
    assert torch.equal(model(**batch()).logits, other(**batch()).logits)


def test_logits_are_skipped_only_when_training_with_labels():
    (patched, plain), inputs = pair(), batch()
    want = plain(**inputs)
    assert (
        patched(inputs["input_ids"], inputs["attention_mask"], None, None, None, inputs["labels"]).logits
        is None
    )
    loss, logits, *_ = patched(**inputs, return_dict=False)
    assert logits is None and loss.item() == pytest.approx(want.loss.item())
    for out in (
        patched(**{**inputs, "labels": None}),
        pair(skip_logits=False)[0](**inputs),
        patched.eval()(**inputs),
    ):
        torch.testing.assert_close(out.logits, want.logits, rtol=1e-4, atol=1e-4)


def test_labels_of_another_shape_are_named():
    with pytest.raises(ValueError, match=r"LlamaForCausalLM: labels must have shape \[2, 6\], got \[2, 4\]"):
        pair()[0](batch()["input_ids"], labels=batch(4)["labels"])


def test_hidden_states_and_attention_weights_are_still_returned():
    patched, plain = pair()
    for model in (patched, plain):
        model.set_attn_implementation("eager")
    got, want = (m(**batch(), output_hidden_states=True, output_attentions=True) for m in (patched, plain))
    torch.testing.assert_close((got.hidden_states, got.attentions), (want.hidden_states, want.attentions))


def test_accumulated_batches_equal_one_joint_batch():
    (patched, plain), inputs = pair(), batch(14, padded=False)
    inputs["labels"][0, 4:] = -100
    with kernels(HEAD):
        for row in range(2):
            patched(
                **{k: v[row, None] for k, v in inputs.items()}, num_items_in_batch=torch.tensor(16)
            ).loss.backward()
    want = results(plain, **inputs)
    torch.testing.assert_close(
        {name: p.grad for name, p in patched.named_parameters()} | {"loss": want["loss"]}, want
    )


@pytest.mark.parametrize(
    "name",
    [
        "lm_head",
        "input_layernorm",
        "post_attention_layernorm",
        "k_norm",
        "v_proj",
        "up_proj",
        "act_fn",
        "mlp",
    ],
)
def test_a_hook_is_never_bypassed(name):
    models = pair({**FAMILIES["qwen3"], "num_hidden_layers": 1})
    for model in models:
        module = next(module for path, module in model.named_modules() if path.endswith(name))
        module.register_forward_hook(lambda module, args, out: out * 2 + 0.1)
    assert_matches(*models, **batch(48 if name == "v_proj" else 6))


def test_the_report_names_a_hooked_activation():
    model = pair()[0]
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    skipped = fw.patch(model).skipped
    assert "activation is hooked" in skipped["model.layers.0.mlp"] and "model.layers.1.mlp" not in skipped


@pytest.mark.parametrize("replaces_module", [False, True])
def test_an_activation_that_is_changed_after_patching_is_called(replaces_module):
    mlps, x = [model.model.layers[0].mlp for model in pair()], torch.randn(3, 32, device=DEVICE)
    for mlp in mlps:
        if replaces_module:
            del mlp.act_fn
            mlp.act_fn = torch.tanh
        else:
            mlp.act_fn.forward = torch.tanh
    torch.testing.assert_close(mlps[0](x), mlps[1](x))


@pytest.mark.parametrize(
    ("family", "path", "keyword"),
    [("gemma3", "model.norm", "x"), ("phi3", "model.layers.0.mlp", "hidden_states")],
)
def test_a_norm_or_an_mlp_takes_its_input_by_name(family, path, keyword):
    inputs = {keyword: torch.randn(3, 48, device=DEVICE)}
    with kernels():
        got, want = (model.get_submodule(path)(**inputs) for model in pair(FAMILIES[family]))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["gate_proj", "lm_head"]], ids=str)
def test_lora_before_or_after(patch_first, targets):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        )

    patched, plain = adapted(pair()[0] if patch_first else build().train()), adapted(build().train())
    report = fw.patch(copy.deepcopy(patched) if patch_first else patched)
    assert (HEAD in assert_matches(patched, plain, *NORMS)) == ("lm_head" not in targets)
    assert len(report.skipped) == ("lm_head" in targets)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    patched, plain = pair()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_matches(patched, plain, *FUSED).count("swiglu_kernel") == 2


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_are_no_further_from_float32_than_without_the_patch(dtype, autocast):
    patched, plain = pair(FAMILIES["qwen3"])
    exact, errors = results(plain, **batch(16)), []
    for model in (patched, plain):
        model.zero_grad()
        with torch.autocast(DEVICE.type, dtype, enabled=autocast):
            loss = (model if autocast else model.to(dtype))(**batch(16)).loss
        with kernels("swiglu_mlp_backward_kernel") if model is patched else contextlib.nullcontext():
            loss.backward()
        assert all(p.grad.dtype == p.dtype for p in model.parameters())
        errors.append(
            sum((p.grad - exact[name]).norm() / exact[name].norm() for name, p in model.named_parameters())
        )
    assert 0 < errors[0] < 1.2 * errors[1]


def test_it_compiles_as_one_graph():
    torch.compiler.reset()
    patched, plain = pair({**FAMILIES["qwen3"], "num_hidden_layers": 1})
    patched.compile(fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    assert_matches(patched, plain, *FUSED, rtol=1e-4, **batch(), use_cache=False)


def test_copies_of_every_kind_use_their_own_weights(tmp_path):
    patched, plain = pair()
    patched.save_pretrained(tmp_path)
    copied, unpickled = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train()
    replica = patched.model.norm._replicate_for_data_parallel()
    replica.weight, x = 2 * plain.model.norm.weight, torch.randn(3, 32, device=DEVICE)
    for parameter in patched.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(replica(x), 2 * plain.model.norm(x))
    assert not fw.patch(unpickled).skipped and not fw.patch(loaded).skipped
    for model in (copied, unpickled, loaded):
        assert_matches(model, plain, *FUSED)


def test_changing_modes_keeps_a_loaded_model_patched(tmp_path):
    """With the `kernels` package, transformers then chooses each norm's `forward` anew."""
    (plain := build().train()).save_pretrained(tmp_path)
    fw.patch(loaded := transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE))
    assert not fw.patch(pickle.loads(pickle.dumps(loaded))).skipped
    copied = copy.deepcopy(loaded).train()
    loaded.train().eval().use_kernels = False
    for model in (loaded.train(), copied):
        assert assert_matches(model, plain).count("rms_norm_kernel") == 3


def test_a_wrapper_added_later_survives_unpatching():
    (patched, plain), calls = pair(), []
    inner = patched.forward
    patched.forward = functools.wraps(inner)(lambda **kwargs: calls.append(1) or inner(**kwargs))
    assert not fw.patch(patched).skipped and patched(**batch()).logits is None
    fw.unpatch(patched)
    assert torch.equal(patched(**batch()).logits, plain(**batch()).logits) and len(calls) == 2


def test_unsupported_modules_are_skipped_and_reported(monkeypatch):
    model = build({**SMALLEST, "hidden_act": "gelu"}).train()
    signature = inspect.signature(lambda self, hidden_states, novelty: None)
    monkeypatch.setattr(type(model.model.layers[0]).forward, "__signature__", signature, raising=False)
    attention = type(model.model.layers[0].self_attn)
    original = attention.forward
    monkeypatch.setattr(attention, "forward", functools.wraps(original)(lambda *a, **k: original(*a, **k)))
    model.loss_function = lambda logits, **_: logits.square().mean()
    plain = copy.deepcopy(model)
    model.model.norm.forward = functools.partial(type(model.model.norm).forward, model.model.norm)
    assert fw.patch(model).skipped == {
        "LlamaForCausalLM": "it has a loss function of its own",
        "model.layers.0": "its forward has an unknown signature, (hidden_states, novelty)",
        "model.layers.0.self_attn": f"its class has another forward, from {__name__}",
        "model.layers.0.mlp": "its activation is GELUActivation, and not SiLU or tanh GELU",
        "model.norm": "something else has replaced its forward",
    }
    assert_matches(model, plain, *NORMS)


def test_another_head_and_an_unknown_model():
    classifier = transformers.LlamaForSequenceClassification(build().config)
    assert len(fw.patch(classifier).fused) == 6
    gpt = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_head=1, n_layer=1, vocab_size=8))
    with pytest.raises(
        ValueError, match=r"patch: model must be of one of the types llama, .*got GPT2Model \(gpt2\)"
    ):
        fw.patch(gpt)
    with pytest.raises(TypeError, match="patch: model must be a transformers model, got Linear"):
        fw.patch(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("ignored", "threshold", "rows"), [(0, 0, 40), (15, 0, 10), (15, 2**36, 40 if GPU else 10)]
)
def test_ignored_labels_are_skipped_when_it_pays(ignored, threshold, rows, monkeypatch):
    monkeypatch.setattr("fusewright.hf.loss.MIN_SKIPPED_ON_GPU", threshold)
    inputs = batch(20, padded=False)
    inputs["labels"][:, :ignored] = -100
    patched, plain = pair()
    assert_matches(patched, plain, HEAD, **inputs)
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        patched(**inputs)
    assert [[rows, 32], [32, VOCABULARY]] in [event.input_shapes[:2] for event in run.events()]
