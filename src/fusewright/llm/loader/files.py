"""The files of a folder or of a Hub repository."""

import os
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors


class Files:
    """Files on the Hub are downloaded one by one, as they are asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(source), revision
        path = Path(self.name).expanduser()
        self.folder = path if path.is_dir() else None
        if path.is_file():
            raise ValueError(
                f"{self.name} is a file; give the folder that holds it and config.json, or a .gguf"
            )

    def find(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except hub_errors.EntryNotFoundError:  # also when offline and the file is not in the cache
            return None
        except hub_errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its licence, then run `hf auth login`"
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a model on the Hub") from error

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        if self.folder is not None:
            raise FileNotFoundError(f"{self.name} has no {name}")
        raise FileNotFoundError(f"{self.name} is not a folder, and its {name} could not be had from the Hub")
