"""Where a model comes from: a folder, the Hub, or a transformers model in memory.

Only JSON, safetensors, GGUF and tokenizer files are ever opened. No checkpoint's code runs, and nothing is
unpickled.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusewright.llm.config import FAMILIES, MAX_LAYERS, check_family
from fusewright.llm.files import Files
from fusewright.llm.prompts import load_tokenizer
from fusewright.runtime.checks import Checks

_MERGE_FIRST = (
    "PEFT adapters are not applied; merge first, with model.merge_and_unload(), and load the result"
)


@dataclass(frozen=True)
class Checkpoint:
    config: Any  # a transformers config
    generation: Mapping[str, Any]  # the generation config's settings
    open_tensors: Callable[[], Mapping[str, Any]]  # may download, so it is called last
    open_tokenizer: Callable[[], Any]
    in_memory: bool = False
    rope_divisors: Tensor | None = None  # of each frequency, on top of what the config says


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark is understood
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def open_checkpoint(source: Any) -> Checkpoint:
    if isinstance(source, (str, os.PathLike)):
        return _from_files(Files(source))
    if isinstance(source, torch.nn.Module) and hasattr(source, "config"):
        return _from_memory(getattr(source, "_orig_mod", source))  # through torch.compile's wrapper
    kinds = "a Hub name, a folder, a .gguf file or a transformers model"
    raise TypeError(f"load: source must be {kinds}, got {type(source).__name__}")


def _from_memory(model: Any) -> Checkpoint:
    if hasattr(model, "active_peft_config") or any(hasattr(part, "base_layer") for part in model.modules()):
        raise ValueError(_MERGE_FIRST)
    check_family(model.config.model_type)
    if model.get_output_embeddings() is None:
        expected = FAMILIES[model.config.model_type]
        raise ValueError(f"unsupported architecture {type(model).__name__}: it needs to be a {expected}")
    return Checkpoint(model.config, model.generation_config.to_dict(), model.state_dict, lambda: None, True)


def _from_files(files: Files) -> Checkpoint:
    if files.find("adapter_config.json"):
        raise ValueError(f"{files.name}: {_MERGE_FIRST}")
    if files.folder and not files.find("config.json") and (others := sorted(files.folder.glob("*.gguf"))):
        raise ValueError(f"{files.name} has no config.json; to load a GGUF file, name it: {others[0]}")
    path = files.require("config.json")
    settings = read_json(path)
    check_family(settings.get("model_type"))
    if isinstance(layers := settings.get("num_hidden_layers"), int):  # before a list that long is built
        Checks("config").integer("num_hidden_layers", layers, 1, MAX_LAYERS)
    expected = FAMILIES[settings["model_type"]]
    # Early Llama checkpoints spell it LLaMAForCausalLM.
    if (named := settings.get("architectures")) and expected.lower() not in str(named).lower():
        raise ValueError(f"unsupported architecture {named}: it needs to be a {expected}")
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(dict(settings))
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"{path} is not a valid config: {error}") from error
    generation = read_json(found) if (found := files.find("generation_config.json")) else settings
    return Checkpoint(
        config, generation, partial(_map_tensors, files), partial(load_tokenizer, files, config)
    )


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
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise ValueError(f"{index} must have a weight_map that names files beside it")
    return [files.require(name) for name in sorted(set(names.values()))]
