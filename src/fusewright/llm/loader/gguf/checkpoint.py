"""A GGUF file as a checkpoint: its config, and its tensors under transformers' names."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from fusewright.llm.loader.checkpoint import Checkpoint, LazyQuantized
from fusewright.llm.loader.files import Files
from fusewright.llm.loader.gguf import blocks, reader, tokenizer
from fusewright.llm.models.family import Family, translate
from fusewright.llm.models.registry import GGUF_FAMILIES
from fusewright.llm.models.rope import with_freq_factors
from fusewright.llm.models.spec import MAX_LAYERS
from fusewright.runtime.checks import Checks

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# From transformers' names to the file's keys.
SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def open_gguf(source: str | os.PathLike[str]) -> Checkpoint:
    """A path, or `owner/repository/file.gguf` on the Hub."""
    name = os.fspath(source)
    metadata, tensors = _read_parts(name)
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
    config = _config(name, family, metadata, tensors)
    spec = family.build_spec(config)
    if (factors := tensors.pop("rope_freqs.weight", None)) is not None:
        spec = spec.with_ropes({rope: with_freq_factors(rope, _tensor(factors)) for rope in spec.ropes})
    return Checkpoint(
        family,
        spec,
        _generation_config(metadata),
        partial(_state_dict, family, tensors, config.head_dim),
        partial(_tokenizer, name, metadata),
    )


def _read_parts(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    metadata, tensors = reader.read(_find(name))
    if isinstance(count := metadata.get("split.count"), int) and count > 1:
        if not name.endswith(ending := f"-00001-of-{count:05}.gguf"):
            raise ValueError(f"{name} is one of {count} parts; give the one whose name ends in {ending}")
        for part in range(2, count + 1):
            tensors += reader.read(_find(f"{name.removesuffix(ending)}-{part:05}-of-{count:05}.gguf"))[1]
    return metadata, {tensor.name: tensor for tensor in tensors}


def _find(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    if path.parent.is_dir() or not (parts := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)[/:](.+)", name)):
        raise FileNotFoundError(f"{name} is neither a file nor owner/repository/file.gguf on the Hub")
    return Files(parts[1]).require(parts[2])


def _check_type(name: str, tensor: Any) -> None:
    ggml_type = tensor.tensor_type.name
    if ggml_type not in FLOAT_TYPES and (ggml_type not in blocks.QUANT_TYPES or len(tensor.shape) != 2):
        known = ", ".join([*FLOAT_TYPES, *blocks.QUANT_TYPES])
        raise ValueError(
            f"{name}: tensor {tensor.name} has the unsupported type {ggml_type}; supported are {known}"
        )


def _generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING_KEYS.items()}
    sampling = {name: metadata[key] for name, key in keys.items() if key in metadata}
    return {
        "eos_token_id": tokenizer.eos_token_ids(metadata),
        "do_sample": "temperature" in sampling,
        **sampling,
    }


def _config(name: str, family: Family, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> Any:
    check, architecture = Checks(name), metadata["general.architecture"]
    hparams = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    for key in SIZE_KEYS.values():
        check.integer(
            f"{architecture}.{key}", hparams.get(key), 1, MAX_LAYERS if key == "block_count" else 2**31
        )
    if "token_embd.weight" not in tensors:
        raise ValueError(f"{name} is missing the tensor token_embd.weight")
    settings = {field: hparams[key] for field, key in SIZE_KEYS.items()}
    head_dim = (
        hparams.get("attention.key_length") or settings["hidden_size"] // settings["num_attention_heads"]
    )
    if hparams.get("rope.dimension_count", head_dim) != head_dim:
        check.fail(
            f"{architecture}.rope.dimension_count",
            f"be the head size, {head_dim}",
            hparams["rope.dimension_count"],
        )
    rope = {
        "rope_type": hparams.get("rope.scaling.type", "none"),
        "rope_theta": hparams.get("rope.freq_base", 10_000.0),
    }
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    else:
        rope["factor"] = hparams.get("rope.scaling.factor", 1.0)
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = hparams.get(
            "rope.scaling.original_context_length", hparams["context_length"]
        )
    settings |= {
        "vocab_size": int(tensors["token_embd.weight"].shape[-1]),
        "num_key_value_heads": hparams.get("attention.head_count_kv", settings["num_attention_heads"]),
        "head_dim": head_dim,
        "rms_norm_eps": hparams.get("attention.layer_norm_rms_epsilon", 1e-5),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    try:
        return transformers.CONFIG_MAPPING[family.model_type].from_dict(
            {"bos_token_id": None, "eos_token_id": None, **settings}
        )
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"{name} does not describe a valid model: {error}") from error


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
