"""A GGUF file as a checkpoint: its config, and its tensors under transformers' names."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from fusewright.llm.checkpoint import Checkpoint
from fusewright.llm.config import MAX_LAYERS
from fusewright.llm.files import Files
from fusewright.llm.gguf import blocks, reader, vocabulary
from fusewright.llm.weights import Deferred
from fusewright.runtime.checks import Checks

ARCHITECTURES = ("llama", "qwen2", "qwen3")
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def open_gguf(source: str | os.PathLike[str]) -> Checkpoint:
    """A path, or `owner/repository/file.gguf` on the Hub."""
    name = os.fspath(source)
    metadata, stored = reader.read(_find(name))
    if isinstance(count := metadata.get("split.count"), int) and count > 1:
        if not name.endswith(ending := f"-00001-of-{count:05}.gguf"):
            raise ValueError(f"{name} is one of {count} parts; give the one whose name ends in {ending}")
        for part in range(2, count + 1):
            stored += reader.read(_find(f"{name.removesuffix(ending)}-{part:05}-of-{count:05}.gguf"))[1]
    if (family := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise ValueError(
            f"{name}: unsupported architecture {family!r}; supported are {', '.join(ARCHITECTURES)}"
        )
    if metadata.get("general.type", "model") != "model" or metadata.get(f"{family}.expert_count"):
        raise ValueError(f"{name} is an adapter or a mixture of experts, and neither is supported")
    for tensor in stored:
        kind = tensor.tensor_type.name
        if kind not in FLOATS and (kind not in blocks.KINDS or len(tensor.shape) != 2):
            known = ", ".join([*FLOATS, *blocks.KINDS])
            raise ValueError(
                f"{name}: tensor {tensor.name} has the unsupported type {kind}; supported are {known}"
            )
    tensors = {tensor.name: tensor for tensor in stored}
    config = _config(name, family, metadata, tensors)
    sampling = {
        ours: metadata[key]
        for ours, own in _SAMPLING.items()
        if (key := f"general.sampling.{own}") in metadata
    }
    generation = {
        "eos_token_id": vocabulary.end_tokens(metadata),
        "do_sample": "temperature" in sampling,
        **sampling,
    }
    divisors = tensors.pop("rope_freqs.weight", None)
    return Checkpoint(
        config,
        generation,
        lambda: {_renamed(key): _tensor(tensor, config) for key, tensor in tensors.items()},
        partial(_tokenizer, name, metadata),
        rope_divisors=None if divisors is None else _tensor(divisors, config),
    )


def _find(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    if path.parent.is_dir() or not (parts := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)[/:](.+)", name)):
        raise FileNotFoundError(f"{name} is neither a file nor owner/repository/file.gguf on the Hub")
    return Files(parts[1]).require(parts[2])


def _config(name: str, family: str, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> Any:
    check, own = Checks(name), {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    for key in SIZES.values():
        check.integer(f"{family}.{key}", own.get(key), 1, MAX_LAYERS if key == "block_count" else 2**31)
    if "token_embd.weight" not in tensors:
        raise ValueError(f"{name} is missing the tensor token_embd.weight")
    settings = {ours: own[key] for ours, key in SIZES.items()}
    head_dim = own.get("attention.key_length") or settings["hidden_size"] // settings["num_attention_heads"]
    if own.get("rope.dimension_count", head_dim) != head_dim:
        check.fail(
            f"{family}.rope.dimension_count", f"be the head size, {head_dim}", own["rope.dimension_count"]
        )
    rope = {
        "rope_type": own.get("rope.scaling.type", "none"),
        "rope_theta": own.get("rope.freq_base", 10_000.0),
    }
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    else:
        rope["factor"] = own.get("rope.scaling.factor", 1.0)
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = own.get(
            "rope.scaling.original_context_length", own["context_length"]
        )
    settings |= {
        "vocab_size": int(tensors["token_embd.weight"].shape[-1]),
        "num_key_value_heads": own.get("attention.head_count_kv", settings["num_attention_heads"]),
        "head_dim": head_dim,
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", 1e-5),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    try:
        return transformers.CONFIG_MAPPING[family].from_dict(
            {"bos_token_id": None, "eos_token_id": None, **settings}
        )
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"{name} does not describe a valid model: {error}") from error


def _renamed(name: str) -> str:
    if layer := re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name):
        return f"model.layers.{layer[1]}.{LAYER_NAMES.get(layer[2], layer[2])}.{layer[3]}"
    stem, _, kind = name.partition(".")
    return f"{NAMES.get(stem, stem)}.{kind}"


def _tensor(stored: Any, config: Any) -> Any:
    kind = stored.tensor_type.name
    shape = tuple(map(int, stored.shape[::-1]))
    raw = torch.from_numpy(stored.data)
    if (
        config.model_type == "llama"
        and re.search(r"\.attn_[qk]\.", stored.name)
        and len(raw) % config.head_dim == 0
    ):
        # These files put the two channels that RoPE turns together side by side.
        raw = raw.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if kind in FLOATS:
        return raw.view(FLOATS[kind])
    return Deferred(shape, blocks.KINDS[kind].format, partial(blocks.repack, kind, raw, shape[1]))


def _tokenizer(name: str, metadata: Mapping[str, Any]) -> Any | None:
    try:
        return vocabulary.build_tokenizer(metadata)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(
            f"the tokenizer in {name} could not be built: {error}; give one with tokenizer="
        ) from error
