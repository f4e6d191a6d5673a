"""An attention module with LoRA as one autograd node, against PEFT and against the separate ops."""

import copy

import pytest
import torch
from adapters import adapt
from models import FAMILIES, SMALLEST, VOCABULARY, build
from support import DEVICE, DTYPES, kernels

import fusewright as fw
from fusewright.hf import attention, self_attention

QWEN3 = {**SMALLEST, "model_type": "qwen3", "head_dim": 16, "attention_bias": True}
WINDOWED = {**SMALLEST, "model_type": "mistral", "sliding_window": 3}
IDS = torch.randint(VOCABULARY, (2, 23), generator=torch.Generator().manual_seed(0)).to(DEVICE)
SHORT = {"input_ids": IDS[:, :5]}
PADDED = SHORT | {"attention_mask": torch.tensor([[1, 1, 0, 1, 1], [1] * 5], device=DEVICE)}
PACKED = {"input_ids": IDS[:1, :5], "position_ids": torch.tensor([[0, 1, 0, 1, 2]], device=DEVICE)}
NODES_PER_MODEL = {"llama": 2, "mistral": 2, "qwen2": 2, "qwen3": 2, "gemma3_text": 2, "granite": 2}
NODES_PER_MODEL |= {"smollm3": 1, "lfm2": 1}


@pytest.fixture
def nodes(monkeypatch):
    """The node's calls. It runs on a CPU too, over the ops' PyTorch paths, which are quick."""
    calls, run = [], self_attention.lora_attention
    monkeypatch.setattr(self_attention, "lora_attention", lambda *args: calls.append(1) or run(*args))
    monkeypatch.setattr(attention, "uses_kernels", lambda *_: True)
    return calls


def pair(settings=QWEN3, dtype=torch.float32, **options):
    plain = adapt(build(settings, dtype), **options).train()
    for name, parameter in plain.named_parameters():  # so that the first layer's input needs a gradient
        parameter.requires_grad |= "norm" in name
    fw.patch(patched := copy.deepcopy(plain))
    return patched, plain


def loss_of(model, inputs):
    torch.manual_seed(1)  # for dropout
    return model(**{"use_cache": False, **inputs}, labels=inputs["input_ids"]).loss


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def step(model, inputs=SHORT):
    model.zero_grad()
    (loss := loss_of(model, inputs)).backward()
    return [loss, *[parameter.grad for parameter in model.parameters() if parameter.grad is not None]]


def assert_close(got, want):
    assert len(want) > 1
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6


def attention_of(model):
    return model.base_model.model.model.layers[0].self_attn


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_takes_the_node_only_if_it_has_no_other_step(name, nodes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # whose convolutions would take TF32
    assert_close(*(step(model, {"input_ids": IDS}) for model in pair(FAMILIES[name])))
    assert len(nodes) == NODES_PER_MODEL.get(FAMILIES[name]["model_type"], 0)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("settings", "inputs", "options"),
    [
        (QWEN3, PADDED, {"bias": "all", "lora_dropout": 0.3}),
        (WINDOWED, PACKED, {"target_modules": ["v_proj", "o_proj"]}),
    ],
    ids=["padded", "packed"],
)
def test_the_kernels_give_pefts_gradients(settings, inputs, options, nodes):
    patched, plain = pair(settings, **options)
    with kernels("rope_kernel", "attention_kernel", "attention_dkdv_kernel"):
        assert_close(step(patched, inputs), step(plain, inputs))
    assert nodes


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("settings", "autocast"), [(QWEN3, True), (WINDOWED, False)], ids=["qwen3", "window"]
)
def test_it_launches_saves_and_returns_what_the_separate_ops_do(settings, autocast, nodes, monkeypatch):
    dtype = DTYPES[-1]
    model = pair(settings, torch.float32 if autocast else dtype, target_modules=r".*attn\.._proj")[0]

    def run():
        saved = []
        keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
        with kernels("lora_shrink_kernel", "attention_dq_kernel") as names:
            with keep, torch.autocast(DEVICE.type, dtype, enabled=autocast):
                loss = loss_of(model, PACKED)
            grads = torch.autograd.grad(loss, trained(model))
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
        return names, sum(storages.values()), grads

    names, saved_bytes, grads = run()
    monkeypatch.setattr(self_attention, "_as_one_node", lambda *_: None)
    their_names, their_bytes, their_grads = run()
    assert len(nodes) == 1 and names == their_names and saved_bytes <= their_bytes
    torch.testing.assert_close(grads, their_grads, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant, nodes):
    patched, plain = pair(lora_dropout=0.2)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(patched, PADDED), step(plain, PADDED))
    assert len(nodes) == (1 if reentrant else 2)


def test_disabled_and_merged_adapters(nodes):
    def steps(model):
        with model.disable_adapter():
            disabled = step(model)
        model.merge_adapter()
        return disabled + step(model)

    assert_close(*map(steps, pair()))
    assert len(nodes) == 2


def hook(name):
    return lambda model: getattr(attention_of(model), name).register_forward_hook(lambda *args: 2 * args[2])


@pytest.mark.parametrize(
    ("change", "inputs"),
    [
        (hook("k_proj"), SHORT),
        (hook("o_proj"), SHORT),
        (hook("q_norm"), SHORT),
        (lambda model: model.base_model.model.model.layers[0].input_layernorm.requires_grad_(False), SHORT),
        (lambda model: None, SHORT | {"use_cache": True}),
        (lambda model: None, PACKED | SHORT),
    ],
    ids=["hooked k", "hooked o", "hooked norm", "constant input", "KV cache", "two packed rows"],
)
def test_what_the_node_lacks_is_left_to_the_separate_ops(change, inputs, nodes):
    for model in (models := pair()):
        change(model)
    assert_close(*(step(model, inputs) for model in models))
    assert not nodes


def test_attention_dropout_is_left_to_the_separate_ops(nodes):
    model = pair(QWEN3 | {"attention_dropout": 0.5})[0]
    dropped = loss_of(model, SHORT)
    assert not nodes
    assert abs(loss_of(model.eval(), SHORT) - dropped) > 1e-4 and nodes


def test_second_derivatives_and_batched_gradients(nodes):
    found, upstream = [], torch.randn(3, 2, 5, VOCABULARY, device=DEVICE)
    for model in pair(lora_dropout=0.2):
        torch.manual_seed(1)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            logits, leaves = model(**PADDED, use_cache=False).logits, trained(model)
        batched = torch.autograd.grad(logits, leaves, upstream, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(logits.square().mean(), leaves, create_graph=True)
        found.append(batched + torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves))
    assert_close(*found)
    assert nodes


def test_it_compiles_as_one_graph(nodes):
    torch.compiler.reset()
    found, x = [], torch.randn(2, 5, 32, device=DEVICE, requires_grad=True)
    angles, mask = torch.randn(1, 5, 16, device=DEVICE), torch.empty(0, 0, 0, 0, device=DEVICE).char()
    module = attention_of(pair()[0])
    for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        out, _ = run(x, (angles.cos(), angles.sin()), mask)
        found.append([out, *torch.autograd.grad(out.square().sum(), [x, *trained(module)])])
    assert_close(*found)
    assert len(nodes) == 1
