"""The files of a folder or of a Hub repository."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from fusewright.llm.loader.hub import Repository


class Files:
    """Files on the Hub are downloaded one by one, as they are asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(source), revision
        path = Path(self.name).expanduser()
        self.folder = path if path.is_dir() else None
        if path.is_file():
            raise ValueError(
                f"{self.name} is a file; give the folder that holds it and config.json, or a GGUF file"
            )
        if self.folder is not None:
            refuse_revision(revision, f"the folder {self.name}")
        self._repository = Repository(self.name, revision)

    def find(self, name: str) -> Path | None:
        if self.folder is None:
            return self._repository.download(name)
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} is a broken link to {path.readlink()}")
        return path if path.is_file() else None

    def expect(self, name: str) -> Path | None:
        """`find`, for an optional file whose absence changes the result and so must not be a guess."""
        if (path := self.find(name)) is None and self.folder is None:
            self._repository.confirm_absent(name)
        return path

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.missing(name)

    def missing(self, wanted: str, hint: str = "") -> OSError:
        """The error for something that was not found. If only the cache was searched, it says why."""
        unavailable = self._repository.unavailable(wanted) if self.folder is None else None
        return unavailable or FileNotFoundError(f"{self.name} has no {wanted}{hint}")

    def glob(self, pattern: str) -> list[str]:
        """Names that match, without hidden ones such as macOS's `._*`. No file is opened."""
        if self.folder is None:
            names = [name for name in self._repository.list_files() if PurePosixPath(name).match(pattern)]
        else:
            names = [path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern)]
        return sorted(name for name in names if not PurePosixPath(name).name.startswith("."))


def refuse_revision(revision: str | None, source: str) -> None:
    if revision is not None:
        raise ValueError(f"load: revision {revision!r} needs a Hub repository, but the source is {source}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a byte-order mark is understood
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content
