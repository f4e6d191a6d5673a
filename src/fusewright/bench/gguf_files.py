"""Writing a transformers model as a GGUF file, with its own weights or with random quantised blocks."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from fusewright.bench.shapes import initial_model
from fusewright.llm.loader.gguf.blocks import QUANT_TYPES
from fusewright.llm.loader.gguf.tensors import FLOAT_TYPES
from fusewright.llm.models.dense import GGUF_NAMES, HF_NAMES
from fusewright.llm.models.family import translate
from fusewright.llm.models.hparams import SIZE_KEYS
from fusewright.runtime.layout import cdiv

# For each type, where its float16 scales lie in a block, and values that make weights of unit variance.
_SCALES = {
    "Q8_0": (0, [1 / 74]),
    **{f"Q{bits}_0": (0, [3.5 / 2**bits]) for bits in (4, 5)},
    **{f"Q{bits}_1": (0, [3.5 / 2**bits, -1.7]) for bits in (4, 5)},
    **{f"Q{bits}_K": (0, [1 / 16 / 2**bits, (1 - 2**-bits) / 32]) for bits in (4, 5)},
    "Q6_K": (208, [1 / 1400]),
}
_E2M1_RMS = 2.93


def random_blocks(ggml_type: str, rows: int, width: int, seed: int = 0, gain: float = 1.0) -> np.ndarray:
    """The bytes of a matrix that multiplies its input's standard deviation by about `gain`."""
    count, size = width // (256 if ggml_type.endswith("K") else 32), QUANT_TYPES[ggml_type].block_bytes
    generator = np.random.default_rng(seed)
    raw = generator.bit_generator.random_raw(cdiv(rows * count * size, 8)).view("uint8")
    raw = raw[: rows * count * size].reshape(rows, count, size)
    stds = generator.uniform(0.8, 1.2, (rows, count, 1)) * gain / width**0.5
    if ggml_type == "MXFP4":
        raw[..., :1] = 127 + np.log2(stds / _E2M1_RMS).round()
    else:
        start, scales = _SCALES[ggml_type]
        raw[..., start : start + 2 * len(scales)] = (stds * scales).astype("float16").view("uint8")
    return raw.reshape(rows, -1)


def q4_k_m(name: str, config: Any, width: int | None = None) -> str:
    """The type that llama.cpp's Q4_K_M gives a matrix. The default `width` is that of a dense model's."""
    if match := re.match(r"blk\.(\d+)\.(\w+)", name):
        i, layers = int(match[1]), config.num_hidden_layers
        favoured = i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2
        is_wide = favoured and match[2].startswith(("attn_v", "attn_qkv", "ffn_down"))
    else:
        is_wide = config.tie_word_embeddings or name == "output.weight"
    if (width or (config.intermediate_size if "ffn_down" in name else config.hidden_size)) % 256:
        return "Q8_0" if is_wide else "Q5_0"
    return "Q6_K" if is_wide else "Q4_K"


@contextlib.contextmanager
def temporary(write: Callable[[Path], None]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write(file := Path(folder) / "model.gguf")
        yield file


def write_random(path: Path, settings: dict[str, Any], mixture: str) -> None:
    """A file of Q4_K_M, or of a single type, that llama.cpp runs too. It has no tokenizer."""
    model, generator = initial_model(settings, torch.float32, "meta"), torch.Generator().manual_seed(0)
    vectors = {
        name: torch.normal(float("norm" in name), 0.2, weight.shape, generator=generator)
        for name, weight in model.named_parameters()
        if weight.ndim == 1
    }
    model.load_state_dict(vectors, strict=False, assign=True)  # the matrices never exist unquantised
    config = model.config
    more = no_tokenizer(config.model_type, config)
    write(path, model, lambda name: q4_k_m(name, config) if mixture == "Q4_K_M" else mixture, more)


def no_tokenizer(architecture: str, config: Any) -> dict[str, Any]:
    return {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": config.vocab_size}


def write(
    path: Path, model: Any, type_of: Callable[[str], str], more: Mapping[str, Any] | None = None
) -> None:
    """A matrix whose ggml_type is F32, F16 or BF16 keeps its values. A quantised one gets random blocks."""
    config, family = model.config, model.config.model_type

    def tensors() -> Iterator[tuple[str, str, np.ndarray]]:
        for seed, (name, weight) in enumerate(model.named_parameters()):
            name = translate(name, HF_NAMES, GGUF_NAMES)
            ggml_type = type_of(name) if weight.ndim == 2 else "F32"
            if ggml_type in QUANT_TYPES:
                raw = random_blocks(ggml_type, len(weight), weight.shape[1], seed)
            else:
                if family == "llama" and re.search(r"\.attn_[qk]\.", name):
                    weight = weight.unflatten(0, (-1, 2, _head_dim(config) // 2))
                    weight = weight.transpose(1, 2).flatten(0, 2)
                raw = weight.detach().to("cpu", FLOAT_TYPES[ggml_type]).view(torch.uint8).numpy()
            yield name, ggml_type, raw

    save(path, family, common_hparams(config), more or {}, tensors())


def common_hparams(config: Any) -> dict[str, Any]:
    return {key: getattr(config, name) for name, key in SIZE_KEYS.items() if hasattr(config, name)} | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_dim(config),
        "attention.value_length": _head_dim(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def save(
    path: Path,
    architecture: str,
    hparams: Mapping[str, Any],
    more: Mapping[str, Any],
    tensors: Iterable[tuple[str, str, np.ndarray]],
) -> None:
    """`hparams` go under the architecture's name. A tensor is a name, a ggml type and rows of bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({f"{architecture}.{key}": v for key, v in hparams.items()} | dict(more)).items():
        unsigned = type(value) is int and value >= 0
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
        )
    for name, ggml_type, raw in tensors:
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType[ggml_type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
