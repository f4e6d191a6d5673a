"""Which GGUF file a source names: a path, `owner/repository/file.gguf` or `owner/repository:Q4_K_M`."""

import re
from pathlib import Path

from fusewright.llm.loader.files import Files, refuse_revision

MAGIC = b"GGUF"

_IN_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)([/:])(.+)")
# Vision projectors, importance matrices, and the parts after the first of a split model.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/.])imatrix\.gguf$|-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)


def locate_gguf(source: str, revision: str | None) -> tuple[Files, str] | None:
    """The folder or repository and the file's name in it, or None for another kind of source."""
    path, has_suffix = Path(source).expanduser(), source.lower().endswith(".gguf")
    if path.is_dir():
        return None
    if path.is_file():
        if not (has_suffix or _has_magic(path)):  # by the suffix too, so that the reader names any damage
            return None
        refuse_revision(revision, f"the file {source}")
        return Files(path.parent), path.name
    if match := _IN_REPOSITORY.fullmatch(source):
        repository, separator, name = match.groups()
        if separator == ":" or (has_suffix and not path.parent.is_dir()):
            files = Files(repository, revision)
            return files, name if has_suffix else _pick(files, name)
    if has_suffix:
        raise FileNotFoundError(f"{source} is neither a file nor owner/repository/file.gguf on the Hub")
    return None


def gguf_models(files: Files) -> list[str]:
    return [name for name in files.glob("*.[gG][gG][uU][fF]") if not _NOT_A_MODEL.search(name)]


def _has_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _pick(files: Files, quantization: str) -> str:
    """The tag must be a whole field of the name: F16 is not BF16, and Q6_K is not Q6_K_L."""
    field = re.compile(rf"(?<![a-z0-9]){re.escape(quantization)}[-./]", re.IGNORECASE)
    models = gguf_models(files)
    matches = [name for name in models if field.search(name)]
    if len(matches) > 1:
        raise ValueError(
            f"{files.name} has several {quantization} files; name one, as in {files.name}/{matches[0]}:"
            f" {', '.join(matches)}"
        )
    if not matches:
        raise files.missing(f"{quantization} file", f"; its GGUF files are: {', '.join(models) or 'none'}")
    return matches[0]
