"""Checkpoints in Hugging Face's format: a folder, a Hub repository, or a transformers model in memory."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files
from fusewright.llm.loader.tokenizer import load_tokenizer
from fusewright.llm.models.registry import family_of
from fusewright.llm.models.spec import MAX_LAYERS
from fusewright.runtime.checks import Checks

_MERGE_FIRST = (
    "PEFT adapters are not applied; merge first, with model.merge_and_unload(), and load the result"
)


def from_model(model: Any) -> Checkpoint:
    if hasattr(model, "active_peft_config") or any(hasattr(part, "base_layer") for part in model.modules()):
        raise ValueError(_MERGE_FIRST)
    family = family_of(model.config.model_type)
    if model.get_output_embeddings() is None:
        raise ValueError(
            f"unsupported architecture {type(model).__name__}: it needs to be a {family.architecture}"
        )
    spec, generation_config = family.build_spec(model.config), model.generation_config.to_dict()
    return Checkpoint(family, spec, generation_config, model.state_dict, lambda: None, in_memory=True)


def from_files(files: Files) -> Checkpoint:
    if files.find("adapter_config.json"):
        raise ValueError(f"{files.name}: {_MERGE_FIRST}")
    if files.folder and not files.find("config.json") and (others := sorted(files.folder.glob("*.gguf"))):
        raise ValueError(f"{files.name} has no config.json; to load a GGUF file, name it: {others[0]}")
    path = files.require("config.json")
    settings = _read_json(path)
    family = family_of(settings.get("model_type"))
    if isinstance(layers := settings.get("num_hidden_layers"), int):  # before a list that long is built
        Checks("config").integer("num_hidden_layers", layers, 1, MAX_LAYERS)
    # Early Llama checkpoints spell it LLaMAForCausalLM.
    if (named := settings.get("architectures")) and family.architecture.lower() not in str(named).lower():
        raise ValueError(f"unsupported architecture {named}: it needs to be a {family.architecture}")
    try:
        config = transformers.CONFIG_MAPPING[family.model_type].from_dict(dict(settings))
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"{path} is not a valid config: {error}") from error
    generation_config = _read_json(found) if (found := files.find("generation_config.json")) else settings
    return Checkpoint(
        family,
        family.build_spec(config),
        generation_config,
        partial(_map_tensors, files),
        partial(load_tokenizer, files, config),
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark is understood
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _map_tensors(files: Files) -> dict[str, Tensor]:
    """Every tensor, memory-mapped: nothing is read until it is used."""
    tensors = {}
    for path in _shards(files):
        try:
            with safe_open(path, framework="pt") as shard:
                tensors.update({name: shard.get_tensor(name) for name in shard.keys()})
        except SafetensorError as error:
            with path.open("rb") as file:
                pointer = file.read(32).startswith(b"version https://git-lfs")
            cause = "a Git LFS pointer; run `git lfs pull`" if pointer else f"truncated or damaged ({error})"
            raise ValueError(f"{path} is {cause}") from error
    return tensors


def _shards(files: Files) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    if (index := files.find("model.safetensors.index.json")) is None:
        raise FileNotFoundError(
            f"{files.name} has no model.safetensors or model.safetensors.index.json"
            " (pickled .bin and .pt weights are never loaded)"
        )
    names = _read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise ValueError(f"{index} must have a weight_map that names files beside it")
    return [files.require(name) for name in sorted(set(names.values()))]
