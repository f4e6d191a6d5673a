"""Opens whatever `load` is given.

Only JSON, safetensors, GGUF and tokenizer files are ever read. No checkpoint's code runs, and nothing is
unpickled.
"""

import os
from typing import Any

import torch

from fusewright.llm.loader import hf
from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files
from fusewright.runtime.compat import unwrap_compiled


def open_checkpoint(source: Any, revision: str | None = None) -> Checkpoint:
    if isinstance(source, torch.nn.Module) and hasattr(source, "config"):
        return hf.from_model(unwrap_compiled(source))
    if not isinstance(source, (str, os.PathLike)):
        kinds = "a Hub name, a folder, a .gguf file or a transformers model"
        raise TypeError(f"load: source must be {kinds}, got {type(source).__name__}")
    if os.fspath(source).lower().endswith(".gguf") and not os.path.isdir(source):
        from fusewright.llm.loader.gguf.checkpoint import open_gguf  # imports gguf

        return open_gguf(source)
    return hf.from_files(Files(source, revision))
