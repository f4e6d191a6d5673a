"""A GGUF file as a checkpoint: its spec, and its tensors under transformers' names."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fusewright.llm.loader.checkpoint import Checkpoint, LazyQuantized
from fusewright.llm.loader.files import Files
from fusewright.llm.loader.gguf import blocks, hparams, reader, sampling, tokenizer
from fusewright.llm.models.family import Family, translate
from fusewright.llm.models.registry import GGUF_FAMILIES
from fusewright.llm.models.rope import with_freq_factors

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def open_gguf(files: Files, filename: str) -> Checkpoint:
    name = str(Path(files.name, filename))
    metadata, tensors = _read_parts(files, filename)
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in GGUF_FAMILIES:
        raise ValueError(
            f"{name}: unsupported architecture {architecture!r}; supported are {', '.join(GGUF_FAMILIES)}"
        )
    if metadata.get("general.type", "model") != "model" or metadata.get(f"{architecture}.expert_count"):
        raise ValueError(f"{name} is an adapter or a mixture of experts, and neither is supported")
    for tensor in tensors.values():
        _check_type(name, tensor)
    family = GGUF_FAMILIES[architecture]
    spec = hparams.build_spec(name, family, metadata, tensors)
    if (factors := tensors.pop("rope_freqs.weight", None)) is not None:
        spec = spec.with_ropes({rope: with_freq_factors(rope, _tensor(factors)) for rope in spec.ropes})
    return Checkpoint(
        family,
        spec,
        sampling.generation_config(name, metadata),
        name,
        partial(_state_dict, family, tensors, spec.attentions[0].head_dim),
        partial(_tokenizer, name, metadata),
    )


def _read_parts(files: Files, filename: str) -> tuple[dict[str, Any], dict[str, Any]]:
    metadata, tensors = reader.read(files.require(filename))
    if isinstance(count := metadata.get("split.count"), int) and count > 1:
        if not filename.endswith(ending := f"-00001-of-{count:05}.gguf"):
            raise ValueError(f"{filename} is one of {count} parts; give the one whose name ends in {ending}")
        for part in range(2, count + 1):
            path = files.require(f"{filename.removesuffix(ending)}-{part:05}-of-{count:05}.gguf")
            tensors += reader.read(path)[1]
    return metadata, {tensor.name: tensor for tensor in tensors}


def _check_type(name: str, tensor: Any) -> None:
    ggml_type = tensor.tensor_type.name
    if ggml_type not in FLOAT_TYPES and (ggml_type not in blocks.QUANT_TYPES or len(tensor.shape) != 2):
        known = ", ".join([*FLOAT_TYPES, *blocks.QUANT_TYPES])
        raise ValueError(
            f"{name}: tensor {tensor.name} has the unsupported type {ggml_type}; supported are {known}"
        )


def _state_dict(family: Family, tensors: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    assert family.gguf is not None
    state = {}
    for name, stored in tensors.items():
        permuted = family.gguf.permutes_qk and re.search(r"\.attn_[qk]\.", name)
        state[translate(name, family.gguf.names, family.names)] = _tensor(
            stored, head_dim if permuted else None
        )
    return state


def _tensor(stored: Any, permuted_head_dim: int | None = None) -> Any:
    ggml_type, shape = stored.tensor_type.name, tuple(map(int, stored.shape[::-1]))
    raw = torch.from_numpy(stored.data)
    if permuted_head_dim and len(raw) % permuted_head_dim == 0:
        # The file puts the two channels that RoPE rotates together side by side.
        raw = raw.unflatten(0, (-1, permuted_head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if ggml_type in FLOAT_TYPES:
        return raw.view(FLOAT_TYPES[ggml_type])
    return LazyQuantized(
        shape, blocks.QUANT_TYPES[ggml_type].format, partial(blocks.repack, ggml_type, raw, shape[1])
    )


def _tokenizer(name: str, metadata: Mapping[str, Any]) -> Any | None:
    try:
        return tokenizer.build_tokenizer(metadata)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(
            f"the tokenizer in {name} could not be built: {error}; give one with tokenizer="
        ) from error
