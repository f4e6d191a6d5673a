"""A GGUF file as a checkpoint."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files
from fusewright.llm.loader.gguf import hparams, reader, sampling, tokenizer
from fusewright.llm.loader.gguf.tensors import Stored, mtp_state_dict, state_dict
from fusewright.llm.models.hparams import HParams
from fusewright.llm.models.registry import GGUF_FAMILIES


def open_gguf(files: Files, filename: str) -> Checkpoint:
    name = str(Path(files.name, filename))
    metadata, tensors = _read_parts(files, filename)
    architecture = metadata.get("general.architecture")
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"{name} is not a model: its general.type is {metadata['general.type']!r}")
    if not isinstance(architecture, str) or architecture not in GGUF_FAMILIES:
        supported = ", ".join(sorted(GGUF_FAMILIES))
        raise ValueError(f"{name}: unsupported architecture {architecture!r}; supported are {supported}")
    family = GGUF_FAMILIES[architecture]
    stored = {tensor.name: Stored.of(name, tensor) for tensor in tensors}
    file = HParams(name, family.model_type, metadata, {key: tensor.data for key, tensor in stored.items()})
    spec = hparams.build_spec(name, family, file)
    weights = {key: stored[key] for key in file.tensors}
    return Checkpoint(
        family,
        spec,
        sampling.generation_config(name, metadata),
        name,
        partial(state_dict, name, family, spec, weights, file.num_layers),
        partial(_tokenizer, name, metadata),
        partial(mtp_state_dict, name, family, spec, weights),
    )


def _read_parts(files: Files, filename: str) -> tuple[dict[str, Any], list[Any]]:
    metadata, tensors = reader.read(files.require(filename))
    if isinstance(count := metadata.get("split.count"), int) and count > 1:
        if not filename.endswith(ending := f"-00001-of-{count:05}.gguf"):
            raise ValueError(f"{filename} is one of {count} parts; give the one whose name ends in {ending}")
        for part in range(2, count + 1):
            path = files.require(f"{filename.removesuffix(ending)}-{part:05}-of-{count:05}.gguf")
            tensors += reader.read(path)[1]
    return metadata, tensors


def _tokenizer(name: str, metadata: Mapping[str, Any]) -> Any | None:
    try:
        return tokenizer.build_tokenizer(metadata)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(
            f"the tokenizer in {name} could not be built: {error}; give one with tokenizer="
        ) from error
