"""Checkpoints in Hugging Face's format: a folder, a Hub repository, or a transformers model in memory."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers

from fusewright.llm.loader import quantized, shards
from fusewright.llm.loader.adapter import in_memory, saved
from fusewright.llm.loader.adapter.merge import merge
from fusewright.llm.loader.checkpoint import Checkpoint, StateDict
from fusewright.llm.loader.files import Files, read_json
from fusewright.llm.loader.generation import with_eos_token
from fusewright.llm.loader.gguf.locate import gguf_models
from fusewright.llm.loader.quantized.config import split_config
from fusewright.llm.loader.tokenizer import load_tokenizer
from fusewright.llm.models.build import shared_kv_modules, weight_slots
from fusewright.llm.models.family import Family
from fusewright.llm.models.registry import MULTIMODAL_TYPES, family_of
from fusewright.llm.models.spec import MAX_LAYERS, ModelSpec
from fusewright.runtime.checks import Checks

_check = Checks("config")


def from_model(model: Any) -> Checkpoint:
    """With any PEFT adapters in it merged, as its forward pass would now apply them."""
    has_adapter = in_memory.has_adapter(model)
    model = in_memory.unwrap(model)
    config = _text_config(model.config)
    family = family_of(config.model_type)
    if model.get_output_embeddings() is None:
        raise _wrong_class(type(model).__name__, family)
    spec = _build_spec(family, config)

    def open_tensors(select: shards.Selection) -> StateDict:
        if has_adapter:
            return merge(*in_memory.read(model, select), spec, family)
        state = model.state_dict()
        return {new: state[old] for old, new in select(state).items()}

    return Checkpoint(
        family,
        spec,
        model.generation_config.to_dict(),
        f"the generation_config of the {type(model).__name__} in memory",
        partial(open_tensors, _text_names(family, spec)),
        lambda: None,
        partial(open_tensors, shards.mtp_names),
        in_memory=True,
        has_adapter=has_adapter,
    )


def from_files(files: Files) -> Checkpoint:
    if (path := files.find("config.json")) is None:
        if others := gguf_models(files):
            example = Path(files.name, others[0])
            raise ValueError(f"{files.name} has no config.json; to load a GGUF file, name it: {example}")
        raise files.missing("config.json")
    settings, quantization = split_config(read_json(path))
    config = _text_config(_parse_config(path, settings))
    family = family_of(config.model_type)
    named = settings.get("architectures")
    # Early Llama checkpoints spell it LLaMAForCausalLM.
    if named and not any(name.lower() in str(named).lower() for name in _classes(family)):
        raise _wrong_class(named, family)
    spec = _build_spec(family, config)

    def open_tensors(select: shards.Selection) -> StateDict:
        tensors = shards.map_tensors(files, select)
        if quantization is None:
            return tensors
        return quantized.state_dict(tensors, quantization, weight_slots(spec, family.names))

    source = files.expect("generation_config.json")
    generation_config = read_json(source) if source else _flattened(settings)
    open_tokenizer = cache(partial(load_tokenizer, files, config))
    generation_config = with_eos_token(generation_config, _eos_token_id(open_tokenizer))
    return Checkpoint(
        family,
        spec,
        generation_config,
        str(source or path),
        partial(open_tensors, _text_names(family, spec)),
        open_tokenizer,
        partial(open_tensors, shards.mtp_names),
    )


def with_adapter(base: Checkpoint, files: Files, config: dict[str, Any]) -> Checkpoint:
    """A tokenizer that was saved with the adapter replaces the model's: it may have more tokens."""
    family = base.family
    adapter = saved.read(files, config, _text_names(family, base.spec), base.spec, family)
    embedding = adapter.weights.get(f"{family.names['embedding']}.weight")
    spec = base.spec if embedding is None else replace(base.spec, vocab_size=len(embedding))
    own_tokenizer = cache(partial(load_tokenizer, files, None))
    return replace(
        base,
        spec=spec,
        generation_config=with_eos_token(dict(base.generation_config), _eos_token_id(own_tokenizer)),
        open_tensors=lambda: merge(base.open_tensors(), adapter, spec, family),
        open_tokenizer=lambda: own_tokenizer() or base.open_tokenizer(),
        has_adapter=True,
    )


def _parse_config(path: Path, settings: dict[str, Any]) -> Any:
    if (model_type := settings.get("model_type")) not in MULTIMODAL_TYPES:
        family_of(model_type)
    elif not isinstance(text := settings.get("text_config"), dict):
        _check.fail("text_config", "be an object", type(text).__name__)
    for part in (settings, settings.get("text_config")):  # before a list that long is built
        if isinstance(part, dict) and isinstance(layers := part.get("num_hidden_layers"), int):
            _check.integer("num_hidden_layers", layers, 1, MAX_LAYERS)
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
    except Exception as error:  # its validators raise types of their own
        raise ValueError(f"{path} is not a valid config: {error}") from error


def _text_config(config: Any) -> Any:
    """With what a multimodal config says of the whole model."""
    if config.model_type not in MULTIMODAL_TYPES:
        return config
    text = copy.deepcopy(config.text_config)
    # Either may tie the head. One that is stored all the same, and differs, is still used.
    text.tie_word_embeddings = bool(text.tie_word_embeddings or config.tie_word_embeddings)
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return text


def _build_spec(family: Family, config: Any) -> ModelSpec:
    if varied := sorted({*(config.per_layer_attributes or ())} - {*family.per_layer_settings}):
        raise ValueError(f"config: per_layer_config must not override {', '.join(varied)}")
    return family.build_spec(config)


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config may name its end tokens at either level."""
    if settings["model_type"] not in MULTIMODAL_TYPES:
        return settings
    return settings["text_config"] | {key: value for key, value in settings.items() if value is not None}


def _text_names(family: Family, spec: ModelSpec) -> shards.Selection:
    return partial(shards.text_names, ignored=(*family.ignored, *shared_kv_modules(spec, family.names)))


def _classes(family: Family) -> tuple[str, ...]:
    return family.architecture, *family.multimodal.values()


def _wrong_class(named: Any, family: Family) -> ValueError:
    return ValueError(f"unsupported architecture {named}: it needs to be a {' or '.join(_classes(family))}")


def _eos_token_id(open_tokenizer: Callable[[], Any]) -> int | None:
    with contextlib.suppress(ValueError):  # a broken tokenizer is an error only if no other is given
        return getattr(open_tokenizer(), "eos_token_id", None)
    return None
