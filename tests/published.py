"""Tiny checkpoints that are laid out as their families' published ones are."""

import copy
import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fusewright.llm.models import registry

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


class Wrapper(NamedTuple):
    prefix: str  # of the text model's weights in the published files
    tower: str  # and of a part that is not for text
    settings: dict


WRAPPERS = {
    "qwen3_5": Wrapper(
        "model.language_model.",
        "model.visual.",
        {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}},
    ),
    "gemma3": Wrapper("language_model.model.", "vision_tower.", {"vision_config": _TOWER}),
    "gemma4": Wrapper("model.language_model.", "model.audio_tower.", {"vision_config": _TOWER}),
    "gemma4_unified": Wrapper("model.language_model.", "model.embed_vision.", {}),
    "lfm2_vl": Wrapper("model.language_model.", "model.vision_tower.", {"vision_config": _TOWER}),
    "mistral3": Wrapper("language_model.model.", "vision_tower.", {"vision_config": _TOWER}),
}
WRAPPERS["qwen3_5_moe"] = WRAPPERS["qwen3_5"]


def wrapper_of(settings):
    return next(iter(registry.FAMILIES[settings["model_type"]].multimodal), None)


def published_config(settings):
    family = registry.FAMILIES[settings["model_type"]]
    if (kind := wrapper_of(settings)) is None:
        return {**settings, "architectures": [family.architecture]}
    outer = {"model_type": kind, "architectures": [family.multimodal[kind]], **WRAPPERS[kind].settings}
    return outer | {"text_config": dict(settings), "tie_word_embeddings": settings["tie_word_embeddings"]}


def published_tensors(model, settings):
    tensors = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    if settings["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    if (kind := wrapper_of(settings)) is None:
        return tensors
    prefix = WRAPPERS[kind].prefix
    head = "language_model." * prefix.startswith("language_model.")
    return {
        prefix + name.removeprefix("model.") if name.startswith("model.") else head + name: tensor
        for name, tensor in tensors.items()
    } | {f"{WRAPPERS[kind].tower}weight": torch.ones(2, dtype=torch.int8)}


def per_expert(tensors):
    """With a module for each expert in the place of the stacks. LFM2's have names of their own."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - result.keys():
        prefix, _, stack = name.rpartition(".")
        gate, up, down = (
            ("w1", "w3", "w2") if "feed_forward" in name else ("gate_proj", "up_proj", "down_proj")
        )
        modules = (down,) if stack == "down_proj" else (gate, up)
        for index, matrix in enumerate(tensors[name]):
            for module, rows in zip(modules, matrix.chunk(len(modules)), strict=True):
                result[f"{prefix}.{index}.{module}.weight"] = rows.clone()
    return result


def with_mxfp4_experts(model):
    """gpt-oss's tensors with random blocks. The model gets the weights that transformers reads from them."""
    tensors, generator = {k: t.cpu().clone() for k, t in model.state_dict().items()}, torch.Generator()
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, columns, rows = tensors.pop(name).shape
        size = count, rows, columns // 32
        blocks = torch.randint(256, (*size, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 123, size, dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    return tensors


def publish(folder, config, **shards):
    """Each keyword is a shard."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weight_map = {name: f"model-{shard}.safetensors" for shard, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for shard, tensors in shards.items():
        save_file(tensors, folder / f"model-{shard}.safetensors")
    return folder


def wrapped(model, settings):
    """transformers' multimodal model around this text model's weights."""
    outer = published_config(settings)
    config = transformers.CONFIG_MAPPING[outer["model_type"]].from_dict(copy.deepcopy(outer))
    whole = getattr(transformers, outer["architectures"][0])(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    return whole.to(model.device).eval()
