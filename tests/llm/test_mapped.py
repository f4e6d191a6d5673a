"""Checkpoints are mapped read-only, so their size is not bound by the host's memory."""

import json
import struct
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.bench import experts, experts_loading, gguf_experts
from fusewright.bench.shapes import initial_model
from fusewright.llm.loader import memory, shards, sources, weights
from fusewright.llm.loader.files import Files

SETTINGS = experts.TINY_SHAPES["qwen3-30b-a3b"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")


def mapped(folder):
    return shards.map_tensors(Files(folder), lambda names: {name: name for name in names})


def write_by_hand(folder, header, data, padding=0):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    (file := folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return file


def beyond_memory():
    return 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)


def test_tensors_are_those_that_safetensors_reads(tmp_path):
    raw = torch.randint(2, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {name: raw.clone().view(dtype) for name, dtype in shards._DTYPES.items()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 4)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    got, expected = mapped(tmp_path), load_file(tmp_path / "model.safetensors")
    assert {n: (t.dtype, t.shape, t.tolist()) for n, t in got.items()} == {
        n: (t.dtype, t.shape, t.tolist()) for n, t in expected.items()
    }


def test_a_header_without_padding_gives_aligned_tensors(tmp_path):
    header = {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}
    write_by_hand(tmp_path, header, struct.pack("<2f", 1, 2), padding=1)
    tensor = mapped(tmp_path)["a"]
    assert tensor.tolist() == [1, 2] and tensor.data_ptr() % 4 == 0


def test_an_unknown_type_is_named(tmp_path):
    write_by_hand(tmp_path, {"a": {"dtype": "C64", "shape": [1], "data_offsets": [0, 8]}}, bytes(8))
    with pytest.raises(ValueError, match="tensor a has the unsupported type C64"):
        mapped(tmp_path)


@on_linux
def test_a_shard_larger_than_memory_is_refused_with_its_size(tmp_path):
    wide = {"hidden_size": 4096, "moe_intermediate_size": beyond_memory() // 2**18}
    assert experts_loading.write_zeros(tmp_path, SETTINGS | wide) > beyond_memory()
    with pytest.raises(MemoryError, match=r"the weights need [\d.]+ GiB and [\d.]+ GiB are free; try"):
        fw.load(tmp_path, device="cpu")


@on_linux
def test_a_gguf_file_larger_than_memory_loads(tmp_path):
    config = initial_model(SETTINGS, torch.float32, "meta").config
    gguf_experts.write_random(path := tmp_path / "model.gguf", config, "Q4_K_M")
    expected = fw.load(path, device="cpu").logits([1, 2, 3])
    with path.open("r+b") as file:
        file.truncate(beyond_memory())
    assert torch.equal(fw.load(path, device="cpu").logits([1, 2, 3]), expected)


@on_linux
def test_what_was_read_does_not_stay_resident(tmp_path):
    size = experts_loading.write_zeros(tmp_path, SETTINGS | {"num_hidden_layers": 16})
    checkpoint = sources.open_checkpoint(tmp_path, None)
    host = weights.HostWeights(checkpoint.spec, checkpoint.family, checkpoint.open_tensors())
    host.to_model(lambda t: t.clone() if isinstance(t, torch.Tensor) else t.stack("cpu", t.dtype))
    (resident,) = [m.rss for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path))]
    assert resident < size / 8


def test_a_refusal_of_int8_suggests_int4(tmp_path, monkeypatch):
    size = experts_loading.write_zeros(tmp_path, SETTINGS)
    monkeypatch.setattr(memory, "available", lambda device: size * 2 // 5)
    with pytest.raises(MemoryError, match=r"try quantize='int4' \([\d.]+ GiB\)$"):
        fw.load(tmp_path, device="cpu", quantize="int8")
    assert fw.load(tmp_path, device="cpu", quantize="int4").weight_bytes < size * 2 // 5
