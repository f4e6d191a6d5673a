"""The text model's tensors in a checkpoint's safetensors files."""

import contextlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusewright.llm.loader.files import Files, read_json

# Where multimodal models keep their text model, in memory and in files of any age.
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")
_MTP_HEAD = re.compile(r"(?:model\.)?(?:language_model\.)?(mtp\..*)")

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
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(open_safetensors(path)) for path in _shards(files, select)]
        shard_of = {name: shard for shard in shards for name in shard.keys()}
        return {new: shard_of[old].get_tensor(old) for old, new in select(shard_of).items()}


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            pointer = file.read(32).startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer; run `git lfs pull`" if pointer else f"truncated or damaged ({error})"
        raise ValueError(f"{path} is {cause}") from error


def _shards(files: Files, select: Selection) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    if (index := files.find("model.safetensors.index.json")) is None:
        raise files.missing(
            "model.safetensors or model.safetensors.index.json",
            " (pickled .bin and .pt weights are never loaded)",
        )
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or any(Path(str(name)).name != name for name in shard_of.values()):
        raise ValueError(f"{index} must have a weight_map that names files beside it")
    return [files.require(name) for name in sorted({shard_of[name] for name in select(shard_of)})]
