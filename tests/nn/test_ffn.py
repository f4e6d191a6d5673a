import copy
import io
import math

import pytest
import torch
from support import DEVICE, GPU, ROOT, kernels, python
from torch import nn
from torch.nn.utils import prune

import fusewright as fw


def sequence(activation=None, out_features=24, *more):
    layers = nn.Linear(24, 40), activation or nn.GELU(), nn.Linear(40, out_features), *more
    return nn.Sequential(*layers).to(DEVICE)


def tokens():
    return torch.randn(2, 5, 24, device=DEVICE)


def test_a_fresh_module():
    module = fw.nn.FusedFFN()
    assert list(module.state_dict()) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
    for layer, shape in ((module.fc1, (512, 128)), (module.fc2, (128, 512))):
        assert layer.weight.shape == shape and not layer.bias.any()
        assert layer.weight.abs().max().item() == pytest.approx(math.sqrt(6 / 640), rel=0.01)
    assert list(fw.nn.FusedFFN(8, 8, bias=False, dtype=torch.float16).state_dict()) == [
        "fc1.weight",
        "fc2.weight",
    ]


@pytest.mark.kernels
def test_trained_linears_load_unchanged_and_survive_saving():
    plain, module, x, file = sequence(), fw.nn.FusedFFN(24, 40, device=DEVICE), tokens(), io.BytesIO()
    module.fc1.load_state_dict(plain[0].state_dict())
    module.fc2.load_state_dict(plain[2].state_dict())
    module(x)
    torch.save(copy.deepcopy(module), file)
    file.seek(0)
    with kernels("ffn_kernel"):
        torch.testing.assert_close(torch.load(file, weights_only=False)(x), x + plain(x))


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.ReLU(), nn.SiLU()], ids=str)
def test_a_converted_sequence_computes_the_same_with_the_same_parameters(activation, path):
    plain, x = sequence(activation, 7, nn.Dropout(0.5)).eval(), tokens() * 3
    module = fw.nn.FusedFFN.from_sequential(plain)
    assert all(a is b for a, b in zip(module.parameters(), plain.parameters(), strict=True))
    torch.testing.assert_close(module(x), plain(x))
    assert (module.train()(x) == 0).any()


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("last", [[], [0.5]], ids=["one", "two"])
def test_a_dropout_after_the_activation_is_converted(last, is_hooked, path):
    fc1, fc2 = nn.Linear(24, 40), nn.Linear(40, 40, bias=False)
    nn.init.eye_(fc2.weight)
    plain = nn.Sequential(fc1, nn.SiLU(), nn.Dropout(0.2), fc2, *map(nn.Dropout, last)).to(DEVICE)
    module, x = fw.nn.FusedFFN.from_sequential(plain), torch.randn(200, 24, device=DEVICE)
    if is_hooked:
        fc1.register_forward_hook(lambda *args: None)
    trained, expected, kept = module(x), plain.eval()(x), 0.4 if last else 0.8
    torch.testing.assert_close(trained, torch.where(trained == 0, 0, expected / kept))
    assert (trained != 0).double().mean().item() == pytest.approx(kept, abs=0.03)
    torch.testing.assert_close(module.eval()(x), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fw.nn.FusedFFN.from_sequential(sequence(nn.Tanh())), "got Linear, Tanh, Linear"),
        (
            lambda: fw.nn.FusedFFN.from_sequential([nn.Linear(3, 3), nn.Dropout(), *sequence()[1:]]),
            "got Linear, Dropout, GELU, Linear",
        ),
        (
            lambda: fw.nn.FusedFFN.from_sequential(sequence(None, 7), residual=True),
            "24 features for a residual",
        ),
        (lambda: fw.nn.FusedFFN(dropout=2), "dropout must"),
        (lambda: fw.nn.FusedFFN(activation_dropout=-1), "activation_dropout must"),
        (lambda: fw.nn.FusedFFN(0), "embed_dim must"),
        (lambda: fw.nn.FusedFFN(activation="elu"), "activation must"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=f"FusedFFN: .*{message}"):
        make()


def add_lora(module):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["fc1"], init_lora_weights=False), module)


@pytest.mark.parametrize(
    "change",
    [
        add_lora,
        lambda m: m.fc2.register_forward_hook(lambda layer, args, out: out * 2),
        lambda m: prune.l1_unstructured(m.fc1, "weight", 0.5),
        lambda m: nn.utils.parametrizations.spectral_norm(m.fc2),
    ],
    ids=["lora", "hook", "pruning", "parametrization"],
)
def test_a_changed_linear_is_not_bypassed(change, path):
    module, x = fw.nn.FusedFFN(24, 40, device=DEVICE), tokens()
    before = module(x)
    change(module)
    after = module.eval()(x)
    torch.testing.assert_close(after, x + module.fc2(nn.functional.gelu(module.fc1(x))))
    assert not torch.allclose(before, after)


@pytest.mark.kernels
def test_the_module_compiles_as_one_graph():
    torch.compiler.reset()
    module, x = fw.nn.FusedFFN(24, 40, device=DEVICE), tokens()
    with kernels("ffn_kernel"):
        torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


@pytest.mark.kernels
@pytest.mark.slow
def test_the_training_example_gives_curves_that_agree():
    interpreter = {} if GPU else {"TRITON_INTERPRET": "1"}
    steps = "200" if GPU else "2"
    done = python(
        str(ROOT / "examples" / "train_ffn.py"), "--steps", steps, FUSEWRIGHT_BACKEND="triton", **interpreter
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    *_, last, difference = done.stdout.splitlines()
    assert float(difference.split()[-1]) < 1e-3
    assert last.split()[0] == steps and (not GPU or float(last.split()[-1]) < 0.5)
