"""Loading a transformers tokenizer from a folder or the Hub."""

import codecs
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from fusewright.llm.loader.files import Files

_VOCAB_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def load_tokenizer(files: Files, config: Any) -> Any | None:
    # Given no vocabulary, transformers would quietly build an empty tokenizer.
    if not any(files.find(name) for name in _VOCAB_FILES):
        return None
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = files.name if files.folder is None else _without_boms(files.folder, Path(scratch))
            loaded = transformers.AutoTokenizer.from_pretrained(
                source, config=config, trust_remote_code=False
            )
        if not isinstance(limit := loaded.model_max_length, (int, float)):  # or the first prompt would fail
            raise TypeError(f"model_max_length must be a number, got {limit!r}")
        return loaded
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"the tokenizer of {files.name} could not be loaded: {error}") from error


def _without_boms(folder: Path, scratch: Path) -> Path:
    """`folder`, or a copy of its text files if an editor gave some a byte-order mark."""
    texts = {
        path: path.read_bytes() for kind in ("json", "jinja", "txt") for path in folder.glob(f"*.{kind}")
    }
    if not any(content.startswith(_BOMS) for content in texts.values()):
        return folder
    for path, content in texts.items():
        if content.startswith(_BOMS):
            encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-16"
            content = content.decode(encoding).encode()
        (scratch / path.name).write_bytes(content)
    for path in folder.glob("*.model"):
        shutil.copy(path, scratch)
    return scratch
