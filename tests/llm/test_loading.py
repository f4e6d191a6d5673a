"""Checkpoints as people save them, and every way of refusing one."""

import copy
import json
import pickle

import pytest
import torch
from models import FAMILIES, build, byte_tokenizer, their_logits, token_ids
from safetensors.torch import load_file, save_file
from support import DEVICE

import fusewright as fw
from fusewright.llm.loader import memory

IDS = token_ids(40)
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model():
    return build(FAMILIES["llama"])


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "modèle ü")
    byte_tokenizer().save_pretrained(tmp_path / "modèle ü")
    return tmp_path / "modèle ü"


def edit_config(folder, **changes):
    settings = {**json.loads((folder / "config.json").read_text()), **changes}
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not ...}))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_loads_as(source, model):
    ours = fw.load(source, device=DEVICE).logits(IDS, prefill=len(IDS))
    torch.testing.assert_close(ours, their_logits(model, IDS), rtol=0, atol=2e-5)


@pytest.mark.parametrize("family", ["llama-llama3", "mistral", "qwen2-windowed", "qwen3"])
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_single_and_sharded(family, shard, tmp_path):
    model = build(FAMILIES[family])
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors").exists() == (shard == "1GB")
    assert_loads_as(tmp_path, model)
    assert fw.load(str(tmp_path), device=DEVICE).tokenizer is None


def test_the_older_spellings_of_rope(tmp_path):
    model = build(FAMILIES["llama-linear"])
    model.save_pretrained(tmp_path)
    edit_config(
        tmp_path, rope_parameters=..., rope_theta=5000, rope_scaling={"type": "linear", "factor": 4.0}
    )
    assert_loads_as(tmp_path, model)


def test_yarn_extends_the_context():
    assert fw.load(build({**FAMILIES["llama-yarn"], "max_position_embeddings": 256})).max_context == 1024


def test_a_head_that_differs_is_kept_though_the_config_ties_it(folder, model):
    edit_config(folder, tie_word_embeddings=True)
    assert_loads_as(folder, model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, encoding):
    messages = [{"role": "user", "content": "Hi"}]
    clean = fw.load(folder, device=DEVICE).generate(messages, max_new_tokens=8)
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert fw.load(folder, device=DEVICE).generate(messages, max_new_tokens=8) == clean


def test_a_loaded_model_does_not_depend_on_its_files(folder, model):
    llm = fw.load(folder, device=DEVICE)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    torch.testing.assert_close(llm.logits(IDS, prefill=40), their_logits(model, IDS), rtol=0, atol=2e-5)


def test_end_tokens_come_from_the_config_if_there_is_no_generation_config(folder):
    first = fw.load(folder, device=DEVICE).generate(IDS, max_new_tokens=1).token_ids
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=first[0])
    assert fw.load(folder, device=DEVICE).generate(IDS).token_ids == first


def test_a_model_in_memory_is_left_unchanged(model):
    before = copy.deepcopy(model.train().state_dict())
    for dtype in ("float32", torch.float16):
        fw.load(model, device=DEVICE, dtype=dtype).generate(IDS, max_new_tokens=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())


def test_auto_keeps_16_bits_on_a_gpu_only():
    llm = fw.load(build(dtype=torch.float16))
    assert (llm.device, llm.dtype) == (DEVICE, torch.float16 if DEVICE.type == "cuda" else torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'"),
        ({"model_type": ...}, "unsupported architecture None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act must .* 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type must .* 'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"head_dim": 514}, "head_dim must"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must"),
        ({"num_hidden_layers": 10**9, "model_type": "qwen2", "architectures": ...}, "num_hidden_layers must"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_unsupported_configs(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        fw.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"missing the weight {UP}"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), rf"{UP} must have shape \[72, 48\], got \[48, 72\]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} is torch.int8"),
    ],
)
def test_bad_weights(folder, change, message):
    edit_weights(folder, change)
    with pytest.raises(ValueError, match=message):
        fw.load(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-10], "model.safetensors is truncated"),
        ("model.safetensors", lambda content: b"", "model.safetensors is truncated"),
        (
            "model.safetensors",
            lambda content: b"version https://git-lfs.github.com/spec/v1\n",
            "git lfs pull",
        ),
        ("config.json", lambda content: content[:-10], "config.json is not valid JSON"),
        ("tokenizer.json", lambda content: content[:-10], "tokenizer .* could not be loaded"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        fw.load(folder)


def test_a_missing_shard(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        fw.load(tmp_path)


def test_what_is_not_applied_is_said(folder):
    edit_weights(folder, lambda t: t.update({"value_head.weight": torch.ones(1)}))
    (folder / "generation_config.json").write_text('{"num_beams": 4}')
    with pytest.warns(UserWarning) as caught:
        fw.load(folder)
    assert all(word in str([str(w.message) for w in caught]) for word in ("value_head.weight", "num_beams"))


def test_no_code_runs_and_nothing_is_unpickled(folder, model, monkeypatch):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer["auto_map"] = {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    assert_loads_as(folder, model)
    assert not (folder / "ran").exists()

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(FileNotFoundError, match=r"pickled .* never loaded"):
        fw.load(folder)


def test_too_little_memory(folder, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 1000)
    with pytest.raises(MemoryError, match="too little memory"):
        fw.load(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("device", value) for value in ("tpu", "cuda:99", 0)],
        *[("dtype", value) for value in ("int8", "nn", torch.int64)],
        *[("max_context", value) for value in (0, 1025)],
        ("quantize", "int3"),
        ("tokenizer", 3),
    ],
)
def test_bad_arguments_are_named(model, name, value):
    with pytest.raises((TypeError, ValueError), match=f"load: {name} must"):
        fw.load(model, **{name: value})


def test_bad_sources(model, folder):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model"):
        fw.load(folder / "absent")
    for source, message in [
        (folder / "config.json", "give the folder"),
        (model.model, "LlamaModel"),
        (7, "source must"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fw.load(source)
