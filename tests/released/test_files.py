"""State dicts and pickles written by the release still load, and give the outputs recorded with them."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from released import examples, interface

import fusewright as fw

DATA = Path(__file__).parent / "data"


def load(name):
    return torch.load(DATA / f"{name}.pt", weights_only=True)


def unpickle(name):
    return torch.load(DATA / f"{name}.pickled.pt", weights_only=False)


def assert_whole(loaded, fresh, inherited=()):
    """An attribute added since the release needs a class-level default or a `__setstate__`."""
    assert type(loaded) is type(fresh)
    assert not [name for name in vars(fresh) if name not in inherited and not hasattr(loaded, name)]


def test_every_released_module_has_files():
    released = interface.read(DATA / "interface.txt")
    modules = {key.split()[0] for key in released if key.endswith("extends torch.nn.modules.module.Module")}
    assert modules == {f"fw.nn.{name}" for name in examples.MODULES}


@pytest.mark.parametrize("name", examples.MODULES)
def test_module_state_dict(name):
    saved, module = load(name), examples.module(name)
    module.load_state_dict(saved["state_dict"], strict=True)
    torch.testing.assert_close(
        examples.outputs(module, saved["inputs"]), saved["outputs"], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("name", examples.MODULES)
def test_pickled_module(name):
    saved, module, fresh = load(name), unpickle(name), examples.module(name)
    for loaded_part, fresh_part in zip(module.modules(), fresh.modules(), strict=True):
        assert_whole(loaded_part, fresh_part)
    assert repr(module) == repr(fresh)
    torch.testing.assert_close(module.state_dict(), saved["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        examples.outputs(module, saved["inputs"]), saved["outputs"], rtol=1e-4, atol=1e-4
    )


def assert_next_step(optimizer):
    expected = load("AdamW.next-step")
    examples.step(optimizer, expected["grads"])
    assert optimizer.skipped_steps == 1
    torch.testing.assert_close(optimizer.grad_norm, expected["grad_norm"])
    for index, param in enumerate(examples.parameters_of(optimizer)):
        wanted = {"param": expected["params"][index], **expected["state"][index]}
        found = {"param": param, **optimizer.state[param]}
        for name, tensor in wanted.items():
            torch.testing.assert_close(found[name], tensor)
            if tensor.dtype == torch.bfloat16:  # stochastic rounding must draw the same bits
                assert (found[name] != tensor).float().mean() < 0.02


def test_adamw_state_dict():
    saved = load("AdamW")
    first, second, third = saved["params"]
    optimizer = fw.optim.AdamW([{"params": [first, second]}, {"params": [third]}], max_grad_norm=2.0)
    optimizer.load_state_dict(saved["state_dict"])
    assert_next_step(optimizer)


def test_pickled_adamw():
    optimizer = unpickle("AdamW")
    params = copy.deepcopy(examples.parameters_of(optimizer))
    assert_whole(optimizer, examples.adamw(params), inherited=vars(torch.optim.Optimizer(params, {})))
    assert_next_step(optimizer)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_pickled_quantized_weight(format):
    saved, weight = load(f"QuantizedWeight-{format}"), unpickle(f"QuantizedWeight-{format}")
    fresh = fw.quantize(saved["dequantized"], format, group_size=32)
    assert_whole(weight, fresh)
    assert (weight.shape, weight.nbytes, weight.format) == (fresh.shape, fresh.nbytes, fresh.format)
    torch.testing.assert_close(fw.dequantize(weight), saved["dequantized"])
    torch.testing.assert_close(fw.quantized_linear(saved["x"], weight), saved["output"], rtol=1e-4, atol=1e-4)


def test_pickled_completion():
    completion = pickle.loads((DATA / "Completion.pickle").read_bytes())
    assert_whole(completion, fresh := fw.Completion("Hello", [7, 8, 2], "stop"))
    assert completion == fresh


@pytest.mark.parametrize("family", examples.MODEL_CONFIGS)
def test_pickled_config(family):
    config, fresh = pickle.loads((DATA / f"config-{family}.pickle").read_bytes()), examples.llm(family).config
    assert_whole(config, fresh)
    assert_whole(config.rotary, fresh.rotary)
    prefix = f"llm[{family}].config"
    released = {
        key: text for key, text in interface.read(DATA / "interface.txt").items() if key.startswith(prefix)
    }
    assert released and not interface.incompatibilities(released, interface.describe_values(prefix, config))
