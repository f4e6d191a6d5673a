"""Checkpoints in Hugging Face's format: a folder, a Hub repository, or a transformers model in memory."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files, read_json
from fusewright.llm.loader.generation import with_eos_token, with_top_k_off
from fusewright.llm.loader.gguf.locate import gguf_models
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
    return Checkpoint(
        family,
        family.build_spec(model.config),
        with_top_k_off(model.generation_config.to_dict()),
        f"the generation_config of the {type(model).__name__} in memory",
        model.state_dict,
        lambda: None,
        in_memory=True,
    )


def from_files(files: Files) -> Checkpoint:
    if files.find("adapter_config.json"):
        raise ValueError(f"{files.name}: {_MERGE_FIRST}")
    if (path := files.find("config.json")) is None:
        if others := gguf_models(files):
            example = Path(files.name, others[0])
            raise ValueError(f"{files.name} has no config.json; to load a GGUF file, name it: {example}")
        raise files.missing("config.json")
    settings = read_json(path)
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
    spec = family.build_spec(config)
    source = files.expect("generation_config.json") or path
    open_tokenizer = cache(partial(load_tokenizer, files, config))
    generation_config = with_eos_token(with_top_k_off(read_json(source)), _eos_token_id(open_tokenizer))
    return Checkpoint(
        family, spec, generation_config, str(source), partial(_map_tensors, files), open_tokenizer
    )


def _eos_token_id(open_tokenizer: Callable[[], Any]) -> int | None:
    with contextlib.suppress(ValueError):  # a broken tokenizer is an error only if no other is given
        return getattr(open_tokenizer(), "eos_token_id", None)
    return None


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
        raise files.missing(
            "model.safetensors or model.safetensors.index.json",
            " (pickled .bin and .pt weights are never loaded)",
        )
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise ValueError(f"{index} must have a weight_map that names files beside it")
    return [files.require(name) for name in sorted(set(names.values()))]
