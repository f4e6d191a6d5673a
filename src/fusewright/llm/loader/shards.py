"""The text model's tensors in a checkpoint's safetensors files."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusewright.llm.loader import mapped
from fusewright.llm.loader.files import Files, read_json

# Where multimodal models keep their text model, in memory and in files of any age.
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")
_MTP_HEAD = re.compile(r"(?:model\.)?(?:language_model\.)?(mtp\..*)")
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

Selection = Callable[[Iterable[str]], dict[str, str]]  # of a checkpoint's names, and what we call each


def text_names(names: Iterable[str], ignored: tuple[str, ...]) -> dict[str, str]:
    """The text model's tensors, with the names that they would have in it alone. `ignored` are prefixes."""
    renamed = {name: name for name in names}
    if inner := {name: name[match.end() :] for name in renamed if (match := _TEXT_MODEL.match(name))}:
        head = {name: name for name in renamed if name.startswith("lm_head.")}
        renamed = head | {
            old: new if new.startswith("lm_head.") else f"model.{new}" for old, new in inner.items()
        }
    return {old: new for old, new in renamed.items() if not new.startswith(ignored)}


def mtp_names(names: Iterable[str]) -> dict[str, str]:
    return {name: match[1] for name in names if (match := _MTP_HEAD.match(name))}


def map_tensors(files: Files, select: Selection) -> dict[str, Tensor]:
    """Memory-mapped, so nothing is read until it is used. A shard with none of them is not fetched."""
    shard_of = {name: shard for shard in map(_Shard, _shards(files, select)) for name in shard.entries}
    return {new: shard_of[old].tensor(old) for old, new in select(shard_of).items()}


class _Shard:
    """safetensors checks the file, but its own tensors would need a writable mapping."""

    def __init__(self, path: Path) -> None:
        with open_safetensors(path, "numpy") as checked:
            names = checked.keys()
        mapped.track(file := np.memmap(path, mode="r"))
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        header = json.loads(file[8:start].tobytes())
        self.entries = {name: header[name] for name in names}
        self._path, self._data = path, file[start:]

    def tensor(self, name: str) -> Tensor:
        entry = self.entries[name]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{self._path}: tensor {name} has the unsupported type {entry['dtype']}")
        raw = mapped.as_tensor(self._data[slice(*entry["data_offsets"])])
        if not len(raw):
            return torch.empty(entry["shape"], dtype=dtype)
        aligned = raw.clone() if raw.data_ptr() % dtype.itemsize else raw
        return aligned.view(dtype).view(entry["shape"])


def open_safetensors(path: Path, framework: str = "pt") -> Any:
    try:
        return safe_open(path, framework=framework)
    except SafetensorError as error:
        with path.open("rb") as file:
            pointer = file.read(32).startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer; run `git lfs pull`" if pointer else f"truncated or damaged ({error})"
        raise ValueError(f"{path} is {cause}") from error


def _shards(files: Files, select: Selection) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    if (index := files.find("model.safetensors.index.json")) is None:
        if len(named := files.glob("gptq_model-*.safetensors")) == 1:  # AutoGPTQ's default name
            return [files.require(named[0])]
        raise files.missing(
            "model.safetensors or model.safetensors.index.json",
            " (pickled .bin and .pt weights are never loaded)",
        )
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or any(Path(str(name)).name != name for name in shard_of.values()):
        raise ValueError(f"{index} must have a weight_map that names files beside it")
    return [files.require(name) for name in sorted({shard_of[name] for name in select(shard_of)})]
