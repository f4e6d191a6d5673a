"""Writing a transformers model as a GGUF file, with its own weights or with random quantised blocks."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from fusewright.llm.gguf.blocks import KINDS
from fusewright.llm.gguf.checkpoint import FLOATS, LAYER_NAMES, NAMES, SIZES
from fusewright.runtime.layout import cdiv

# For each type, where its float16 factors lie in a block, and values that make weights of spread 1.
_FACTORS = {
    "Q8_0": (0, [1 / 74]),
    **{f"Q{bits}_0": (0, [3.5 / 2**bits]) for bits in (4, 5)},
    **{f"Q{bits}_1": (0, [3.5 / 2**bits, -1.7]) for bits in (4, 5)},
    **{f"Q{bits}_K": (0, [1 / 16 / 2**bits, (1 - 2**-bits) / 32]) for bits in (4, 5)},
    "Q6_K": (208, [1 / 1400]),
}


def random_blocks(kind: str, rows: int, width: int, seed: int = 0) -> np.ndarray:
    """The bytes of a matrix that keeps its input's scale."""
    count, size = width // (256 if kind.endswith("K") else 32), KINDS[kind].size
    generator, (start, factors) = np.random.default_rng(seed), _FACTORS[kind]
    raw = generator.bit_generator.random_raw(cdiv(rows * count * size, 8)).view("uint8")
    raw = raw[: rows * count * size].reshape(rows, count, size)
    halves = (generator.uniform(0.8, 1.2, (rows, count, 1)) * factors / width**0.5).astype("float16")
    raw[..., start : start + 2 * len(factors)] = halves.view("uint8")
    return raw.reshape(rows, -1)


def q4_k_m(name: str, layers: int) -> str:
    """The type that llama.cpp's Q4_K_M gives a matrix of a model with a tied embedding."""
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return "Q6_K"
    i, eighth = int(match[1]), layers // 8
    favoured = i < eighth or i >= 7 * layers // 8 or (i - eighth) % 3 == 2
    return "Q6_K" if favoured and match[2] in ("attn_v", "ffn_down") else "Q4_K"


def write(
    path: Path, model: Any, kind_of: Callable[[str], str], more: Mapping[str, Any] | None = None
) -> None:
    """A matrix whose kind is F32, F16 or BF16 keeps its values. A quantised one gets random blocks."""
    config, family = model.config, model.config.model_type
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own = {key: getattr(config, name) for name, key in SIZES.items()} | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    writer = gguf.GGUFWriter(path, family)
    for key, value in ({f"{family}.{key}": value for key, value in own.items()} | dict(more or {})).items():
        unsigned = type(value) is int
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
        )
    for seed, (name, weight) in enumerate(model.named_parameters()):
        for theirs, ours in (NAMES | LAYER_NAMES).items():
            name = re.sub(rf"(^|\.){ours}\.", rf"\g<1>{theirs}.", name)
        name = name.replace("model.layers", "blk")
        kind = kind_of(name) if weight.ndim == 2 else "F32"
        if kind in KINDS:
            raw = random_blocks(kind, len(weight), weight.shape[1], seed)
        else:
            if family == "llama" and re.search(r"\.attn_[qk]\.", name):
                weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            raw = weight.detach().to("cpu", FLOATS[kind]).view(torch.uint8).numpy()
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
