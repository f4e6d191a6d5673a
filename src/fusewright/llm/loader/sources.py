"""Opens whatever `load` is given.

Only JSON, safetensors, GGUF and tokenizer files are ever read. No checkpoint's code runs, and nothing is
unpickled.
"""

import os
from typing import Any

import torch

from fusewright.llm.loader import hf
from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files, refuse_revision
from fusewright.llm.loader.gguf.locate import locate_gguf
from fusewright.runtime.checks import Checks
from fusewright.runtime.compat import unwrap_compiled


def open_checkpoint(source: Any, revision: str | None = None) -> Checkpoint:
    if revision is not None and not (isinstance(revision, str) and revision):
        Checks("load").fail("revision", "be the name of a branch, tag or commit", repr(revision), TypeError)
    if isinstance(source, torch.nn.Module) and hasattr(source, "config"):
        refuse_revision(revision, "a model in memory")
        return hf.from_model(unwrap_compiled(source))
    if not isinstance(source, (str, os.PathLike)):
        kinds = "a Hub name, a folder, a GGUF file or a transformers model"
        raise TypeError(f"load: source must be {kinds}, got {type(source).__name__}")
    if located := locate_gguf(os.fspath(source), revision):
        from fusewright.llm.loader.gguf.checkpoint import open_gguf  # imports gguf

        return open_gguf(*located)
    return hf.from_files(Files(source, revision))
