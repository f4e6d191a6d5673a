"""Where a model comes from: a folder, the Hub, or a transformers model in memory.

Only JSON, safetensors and tokenizer files are ever opened. No checkpoint's code runs, and nothing is
unpickled.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusewright.llm.config import FAMILIES, MAX_LAYERS, check_family
from fusewright.runtime.checks import Checks

_MERGE_FIRST = (
    "PEFT adapters are not applied; merge first, with model.merge_and_unload(), and load the result"
)


@dataclass(frozen=True)
class Checkpoint:
    config: Any  # a transformers config
    generation: Mapping[str, Any]  # the generation config's settings
    open_tensors: Callable[[], Mapping[str, Tensor]]  # may download, so it is called last
    files: "Files | None"


class Files:
    """The files of a folder or of a Hub repository. Those of the Hub are fetched one by one."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        path = Path(self.name).expanduser()
        self.folder = path if path.is_dir() else None
        if self.name.lower().endswith(".gguf"):
            raise ValueError(f"{self.name}: GGUF files are not supported; use a safetensors checkpoint")
        if path.is_file():
            raise ValueError(f"{self.name} is a file; give the folder that holds it and config.json")

    def find(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except hub_errors.EntryNotFoundError:  # also when offline and the file is not in the cache
            return None
        except hub_errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its licence, then run `hf auth login`"
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a model on the Hub") from error

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        if self.folder is not None:
            raise FileNotFoundError(f"{self.name} has no {name}")
        raise FileNotFoundError(f"{self.name} is not a folder, and its {name} could not be had from the Hub")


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
    raise TypeError(
        f"load: source must be a Hub name, a folder or a transformers model, got {type(source).__name__}"
    )


def _from_memory(model: Any) -> Checkpoint:
    if hasattr(model, "active_peft_config") or any(hasattr(part, "base_layer") for part in model.modules()):
        raise ValueError(_MERGE_FIRST)
    check_family(model.config.model_type)
    if model.get_output_embeddings() is None:
        expected = FAMILIES[model.config.model_type]
        raise ValueError(f"unsupported architecture {type(model).__name__}: it needs to be a {expected}")
    return Checkpoint(model.config, model.generation_config.to_dict(), model.state_dict, None)


def _from_files(files: Files) -> Checkpoint:
    if files.find("adapter_config.json"):
        raise ValueError(f"{files.name}: {_MERGE_FIRST}")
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
    return Checkpoint(config, generation, partial(_map_tensors, files), files)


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
