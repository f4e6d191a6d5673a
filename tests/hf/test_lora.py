"""Fused LoRA against PEFT's own layers."""

import copy
import functools

import pytest
import torch
from models import FAMILIES, SMALLEST, VOCABULARY, build
from support import DEVICE, DTYPES, GPU, kernels
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusewright as fw
from fusewright.bench.shapes import shape
from fusewright.hf.lora import lora_linears
from fusewright.hf.lora_layers import read
from fusewright.hf.projections import project
from fusewright.testing import Difference

peft = pytest.importorskip("peft")

BIASED = {**SMALLEST, "attention_bias": True, "mlp_bias": True}
CLOSE = {"rtol": 0, "atol": 1e-4}
FUSED = {"LoraLinearsBackward": 2, "LoraMLPBackward": 1}


def adapt(model, **options):
    options = {"target_modules": "all-linear", "lora_alpha": 6, "init_lora_weights": False, **options}
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def pair(settings=SMALLEST, dtype=torch.float32, **options):
    plain = adapt(build(settings, dtype), **options)
    fw.patch(patched := copy.deepcopy(plain))
    return patched, plain


def loss_of(model, tokens=6):
    ids = torch.randint(VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    torch.manual_seed(1)  # for dropout
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def fused_nodes(out):
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
    names = [type(node).__name__ for node in seen]
    names += ["LoraLinearsBackward"] * 2 * names.count("LoraAttentionBackward")  # it has QKV and the output
    return {name: names.count(name) for name in FUSED if name in names}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_close(got, want):
    assert got.keys() == want.keys() and len(want) > 1
    for name in want:
        assert (got[name] - want[name]).norm() <= 1e-4 * want[name].norm() + 1e-6, name


def assert_matches(patched, plain, nodes=FUSED, tokens=6):
    loss = loss_of(patched, tokens)
    assert fused_nodes(loss) == nodes
    assert_close(gradients(patched, loss), gradients(plain, loss_of(plain, tokens)))


class Calls(TorchDispatchMode):
    """The name and the result of each operator."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.overloadpacket.__name__, out := func(*args, **(kwargs or {}))))
        return out

    def products(self):
        return [tuple(out.shape) for name, out in self.seen if name in ("mm", "addmm", "addmm_")]


@pytest.mark.parametrize("tokens", [6, 40])  # the longer joins the down projection's two products
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"k_proj": 3, "up_proj": 70}, "alpha_pattern": {"v_proj": 1}},
        {"target_modules": ["k_proj", "o_proj", "up_proj"]},
        {"target_modules": ["q_proj", "v_proj", "o_proj", "down_proj"], "lora_dropout": 0.3},
        {"lora_dropout": 0.3},
        {"bias": "all", "lora_bias": True},
    ],
    ids=["all", "ranks", "some", "some with dropout", "dropout", "trained biases"],
)
def test_loss_and_gradients_are_pefts(options, tokens):
    patched, plain = pair(BIASED if tokens == 6 or "bias" in options else SMALLEST, **options)
    assert_matches(patched, plain, tokens=tokens)
    with torch.inference_mode():
        torch.testing.assert_close(loss_of(patched.eval(), tokens), loss_of(plain.eval(), tokens), **CLOSE)


def test_patching_first_and_the_report():
    fw.patch(model := build())
    patched, plain = adapt(model), adapt(build())
    assert_matches(patched, plain)
    assert list(patched.state_dict()) == list(plain.state_dict())
    report = fw.patch(patched)
    assert not report.skipped and sum("+ LoRA" in text for text in report.fused.values()) == 2


def test_gemma_with_its_geglu():
    patched, plain = pair(FAMILIES["gemma3"])
    assert_matches(patched, plain, {"LoraLinearsBackward": 4, "LoraMLPBackward": 2})


def test_frozen_parts_of_adapters_and_layers_with_other_dropout():
    models = pair(lora_dropout=0.2)
    for model in models:
        layer = model.base_model.model.model.layers[0]
        layer.self_attn.k_proj.lora_dropout.eval()
        for part in (layer.self_attn.q_proj.lora_B, layer.mlp.down_proj.lora_A, layer.mlp.up_proj.lora_A):
            part.requires_grad_(False)
    assert_matches(*models)


def test_disabled_merged_and_switched_adapters(monkeypatch):
    patched, plain = pair(BIASED)
    other = peft.LoraConfig(r=2, target_modules=["v_proj", "gate_proj"], init_lora_weights=False)

    def losses(model):
        with model.disable_adapter():
            found = [loss_of(model)]
        model.merge_adapter()
        found.append(loss_of(model))
        model.unmerge_adapter()
        torch.manual_seed(0)
        model.add_adapter("other", other)
        model.set_adapter("other")
        return torch.stack([*found, loss_of(model)])

    want = losses(plain)
    with monkeypatch.context() as patch:
        patch.delattr(peft.tuners.lora.Linear, "forward")
        torch.testing.assert_close(losses(patched), want, **CLOSE)
    assert want.sort().values.diff().min() > 1e-3
    patched.merge_adapter()
    with patched.disable_adapter():  # PEFT unmerges when it is called
        torch.testing.assert_close(loss_of(patched), want[0], **CLOSE)


class Doubled(nn.Linear):
    """As bitsandbytes' layers do, it subclasses `Linear` and computes something else."""

    def forward(self, x):
        return 2 * super().forward(x)


def double(module, args, out):
    return 2 * out


def activate_two(model, layer):
    torch.manual_seed(0)
    model.add_adapter("other", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("DoRA", lambda model, layer: None),
        ("several adapters", activate_two),
        ("a layer is hooked", lambda model, layer: layer.register_forward_hook(double)),
        (
            "adapter is sharded, hooked",
            lambda model, layer: layer.lora_B.default.register_forward_hook(double),
        ),
        ("quantised", lambda model, layer: setattr(layer.base_layer, "__class__", Doubled)),
        ("trained too", lambda model, layer: layer.base_layer.requires_grad_()),
        ("dropout is Tanh", lambda model, layer: layer.lora_dropout.update({"default": nn.Tanh()})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_fused_stays_right_and_is_reported(reason, change):
    models = pair(use_dora=reason == "DoRA")
    for model in models:
        change(model, model.base_model.model.model.layers[0].mlp.up_proj)
    assert reason in fw.patch(models[0]).skipped["base_model.model.model.layers.0.mlp"]
    loss = loss_of(models[0])
    assert "LoraMLPBackward" not in fused_nodes(loss)
    assert_close(gradients(models[0], loss), gradients(models[1], loss_of(models[1])))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant):
    patched, plain = pair(lora_dropout=0.2)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    assert_matches(patched, plain, {} if reentrant else FUSED)


def mlp_of(model):
    return model.base_model.model.model.layers[0].mlp


def test_checkpointing_does_not_repeat_the_down_projection():
    mlp, x = mlp_of(pair()[0]), torch.randn(5, 32, device=DEVICE, requires_grad=True)
    counts = []
    for out in (mlp(x), torch.utils.checkpoint.checkpoint(mlp, x, use_reentrant=False)):
        with Calls() as calls:
            out.sum().backward()
        counts.append(len(calls.products()))
    with Calls() as calls:
        mlp(x)
    assert counts[1] - counts[0] == len(calls.products()) - 1


def test_second_derivatives():
    found = []
    for model in pair(BIASED, lora_dropout=0.2):
        parameters = [p for p in model.parameters() if p.requires_grad]
        layer, x = model.base_model.model.model.layers[0], torch.ones(5, 32, device=DEVICE).cumsum(0).sin()
        torch.manual_seed(1)
        loss = layer.mlp(x).square().sum()
        first = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
        found.append(gradients(model, sum(grad.square().sum() for grad in first if grad is not None)))
    assert_close(*found)


def test_create_graph_counts_the_gradient_of_a_layer_that_runs_twice_once():
    found, x = [], torch.randn(5, 32, device=DEVICE)
    for mlp in map(mlp_of, pair()):
        leaves = [p for p in mlp.parameters() if p.requires_grad]
        found.append(dict(enumerate(torch.autograd.grad(mlp(mlp(x)).sum(), leaves, create_graph=True))))
    assert_close(*found)


def test_batched_gradients():
    found, upstream = [], torch.randn(2, 5, 32, device=DEVICE)
    for model in pair(BIASED):
        x, layer = upstream[0].clone().requires_grad_(), model.base_model.model.model.layers[0]
        out = layer.mlp(project([layer.self_attn.o_proj], x)[0] if not found else layer.self_attn.o_proj(x))
        leaves = [x, *[p for p in layer.mlp.parameters() if p.requires_grad]]
        found.append(dict(enumerate(torch.autograd.grad(out, leaves, upstream, is_grads_batched=True))))
        assert len(fused_nodes(out)) == (2 if len(found) == 1 else 0)
    assert_close(*found)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "autocast"), [(9, False), (70, False), (70, True)])
def test_the_mlp_keeps_the_accuracy_rule(tokens, autocast, dtype):
    """Under autocast the base stays in float32. Otherwise it has the dtype, as the adapters never do."""
    autocast &= dtype != torch.float32
    models = pair(BIASED, torch.float32 if autocast else dtype, rank_pattern={"gate_proj": 3})
    x, upstream = torch.randn(2, tokens, 32, device=DEVICE).to(dtype)
    with kernels("swiglu_kernel") as names:
        ours = run_mlp(mlp_of(models[0]), x, upstream, autocast)
    assert ("swiglu_mlp_backward_kernel" in names) == (tokens == 70 and dtype != torch.float32)
    assert ("lora_shrink_kernel" in names) == (dtype != torch.float32)
    assert_within_rule(ours, mlp_of(models[1]), x, upstream)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "options",
    [
        {"r": 16, "rank_pattern": {"k_proj": 1, "v_proj": 20}, "alpha_pattern": {"q_proj": 1}},
        {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.3},
    ],
    ids=["ranks", "some with dropout"],
)
def test_the_kernels_of_adapters_that_share_an_input(options):
    """Against the same node on PyTorch's products, with one bias missing and one matrix frozen."""
    settings = shape("llama", 136, 16, 1, 2, 1, VOCABULARY, attention_bias=True)
    attention = pair(settings, DTYPES[-1], **options)[0].base_model.model.model.layers[0].self_attn
    attention.q_proj.base_layer.bias = None
    attention.v_proj.lora_A.requires_grad_(False)
    x = torch.randn(136, 2, 70, device=DEVICE).to(DTYPES[-1]).movedim(0, 2).requires_grad_()
    leaves = [x, *[p for name, p in attention.named_parameters() if p.requires_grad and "o_proj" not in name]]

    def run():
        torch.manual_seed(0)
        outs = lora_linears(x, [read(getattr(attention, f"{name}_proj")) for name in "qkv"])
        return *outs, *torch.autograd.grad(outs, leaves, [torch.randn_like(out) for out in outs])

    with fw.backend("reference"):
        want = run()
    with kernels() as names:
        got = run()
    assert len(names) == 5 and len(set(names)) == 4
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).float().norm() <= 2 * torch.finfo(x.dtype).eps * theirs.float().norm()


def run_mlp(mlp, x, upstream, autocast):
    mlp.zero_grad()
    with torch.autocast(DEVICE.type, x.dtype if autocast else None, enabled=autocast):
        out = mlp(x := x.detach().requires_grad_())
    out.backward(upstream)
    return [out.detach(), x.grad, *[p.grad for p in mlp.parameters() if p.requires_grad]]


def assert_within_rule(ours, mlp, x, upstream):
    """The floor is that of the activations' dtype."""
    plain = run_mlp(mlp, x, upstream, x.dtype != torch.float32)
    assert [t.dtype for t in ours] == [x.dtype] * 2 + [torch.float32] * 6
    exact = run_mlp(copy.deepcopy(mlp).double(), x.double(), upstream.double(), False)
    for i, (a, b, c) in enumerate(zip(ours, plain, exact, strict=True)):
        assert (difference := Difference.between(str(i), a.to(x.dtype), b.to(x.dtype), c, 8)).ok, difference


@pytest.mark.gpu
def test_a_large_mlp_keeps_the_accuracy_rule():
    models = pair(shape("llama", 256, 8192, 1, 2, 1, VOCABULARY), torch.bfloat16, r=16)
    x, upstream = torch.randn(2, 6300, 256, device=DEVICE).bfloat16()
    with kernels() as names:
        ours = run_mlp(mlp_of(models[0]), x, upstream, True)
    assert "swiglu_mlp_backward_kernel" in names or torch.cuda.get_device_capability() != (9, 0)
    assert_within_rule(ours, mlp_of(models[1]), x, upstream)


def test_the_work_and_the_memory_of_a_16_bit_mlp():
    patched, plain = pair(dtype=torch.bfloat16, r=4)
    x, saved, counts = torch.randn(100, 32, device=DEVICE).bfloat16().requires_grad_(), [], []
    for model in (plain, patched):
        saved.clear()
        keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        with Calls() as calls, keep, torch.autocast(DEVICE.type, torch.bfloat16):
            out = mlp_of(model)(x)
        wide = [t for _, t in calls.seen if isinstance(t, torch.Tensor) and t.shape[:1] == (100,)]
        counts.append(sum(t.dtype == torch.float32 and not t.is_meta for t in wide))  # plans use meta tensors
    assert counts[0] > 0 == counts[1]
    rank = 16 if GPU else 4  # the kernels pad it
    assert sorted(t.shape[1] for t in saved if len(t) == 100) == sorted([rank, 2 * rank, 32, 48, 48])
    assert calls.products().count((100, 8)) == (not GPU)  # for gate and up together
    with Calls() as calls:
        out.sum().backward()
    assert calls.products() and not {(32, 48), (48, 32)} & set(calls.products())


def test_it_compiles_through_peft():
    patched, plain = pair()
    x = torch.randn(5, 32, device=DEVICE)
    out = torch.compile(mlp_of(patched), backend="aot_eager", fullgraph=True)(x)
    assert_close(gradients(patched, out.square().sum()), gradients(plain, mlp_of(plain)(x).square().sum()))


def test_the_report_of_a_model_whose_forward_trl_has_wrapped():
    pytest.importorskip("trl.trainer.utils", exc_type=ImportError)
    model = build()
    model.forward = functools.partial(model.forward)
    assert fw.patch(model).fused["LlamaForCausalLM"] == "a frozen head under TRL"
    assert "LlamaForCausalLM" not in fw.patch(model, skip_logits=False).fused
