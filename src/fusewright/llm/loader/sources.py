"""Opens whatever `load` is given.

Only JSON, safetensors, GGUF and tokenizer files are ever read. No checkpoint's code runs, and nothing is
unpickled.
"""

import os
import warnings
from typing import Any

import torch

from fusewright.llm.loader import hf
from fusewright.llm.loader.adapter import saved
from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files, refuse_revision
from fusewright.llm.loader.gguf.locate import locate_gguf
from fusewright.runtime.checks import Checks


def open_checkpoint(source: Any, revision: str | None = None, adapter: Any = None) -> Checkpoint:
    if revision is not None and not (isinstance(revision, str) and revision):
        Checks("load").fail("revision", "be the name of a branch, tag or commit", repr(revision), TypeError)
    if adapter is None:
        return _open(source, revision)
    if not isinstance(adapter, (str, os.PathLike)):
        Checks("load").fail("adapter", "be a folder or a Hub name", type(adapter).__name__, TypeError)
    if os.path.isfile(adapter):
        Checks("load").fail("adapter", f"be the folder that holds {saved.CONFIG}", f"the file {adapter}")
    config = saved.read_config(files := Files(adapter))
    if (base := _open(source, revision, for_adapter=True)).has_adapter:
        raise ValueError(
            "load: the source has an adapter already; give its base model, or leave adapter= out"
        )
    return hf.with_adapter(base, files, config)


def is_model(source: Any) -> bool:
    return isinstance(source, torch.nn.Module) and hasattr(source, "config")


def _open(source: Any, revision: str | None, *, for_adapter: bool = False) -> Checkpoint:
    if is_model(source):
        refuse_revision(revision, "a model in memory")
        return hf.from_model(source)
    if not isinstance(source, (str, os.PathLike)):
        kinds = "a Hub name, a folder, a GGUF file or a transformers model"
        raise TypeError(f"load: source must be {kinds}, got {type(source).__name__}")
    if located := locate_gguf(os.fspath(source), revision):
        if for_adapter:
            raise ValueError(
                "load: an adapter cannot be merged into a GGUF file; load safetensors with quantize="
            )
        from fusewright.llm.loader.gguf.checkpoint import open_gguf  # imports gguf

        return open_gguf(*located)
    files = Files(source, revision)
    if files.find(saved.CONFIG):
        if not (files.find("config.json") and files.glob("model*.safetensors")):
            return _with_its_base(files)
        if not for_adapter:  # nothing says whether the model has it merged already
            warnings.warn(
                f"{files.name} holds both a model and an adapter, and only the model is loaded; to merge the"
                f" adapter into it, pass adapter={files.name!r}",
                stacklevel=4,
            )
    return hf.from_files(files)


def _with_its_base(files: Files) -> Checkpoint:
    config = saved.read_config(files)
    name, advice = config.get("base_model_name_or_path"), f"give the model, with adapter={files.name!r}"
    if not (isinstance(name, str) and name):
        raise ValueError(f"{files.name} is an adapter that names no base model; {advice}")
    try:
        base = hf.from_files(Files(name, None if os.path.isdir(name) else config.get("revision")))
    except FileNotFoundError as error:
        raise type(error)(
            f"{files.name} is an adapter whose base model is missing ({error}); {advice}"
        ) from error
    return hf.with_adapter(base, files, config)
