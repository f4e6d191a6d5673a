"""One revision of a Hub repository, read through huggingface_hub and its cache."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

# `HTTPError` is the base class of the HTTP client's errors, whichever client this version uses.
_HUB_ERRORS = (errors.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled)


class HubUnavailableError(ConnectionError, FileNotFoundError):
    """The Hub gave no answer about a file that is not in the cache."""


class Repository:
    """A file is absent only if the Hub says so, or if the cache has to stand in for the Hub."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id, self.revision = repo_id, revision

    def download(self, name: str) -> Path | None:
        with self._explained(name):
            if self._outage:
                cached = self._cached(name)
                return Path(cached) if isinstance(cached, str) else None
            try:
                return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.revision))
            except _HUB_ERRORS as error:
                if _is_not_found(error):
                    return None
                raise

    def list_files(self) -> list[str]:
        with self._explained("the list of files"):
            if not self._outage:
                try:
                    return huggingface_hub.list_repo_files(self.repo_id, revision=self.revision)
                except _HUB_ERRORS as error:
                    if _is_not_found(error):
                        return []  # a mirror that serves files only
                    if self._snapshot is None or not _is_transient(error):
                        raise
            assert self._snapshot is not None
            files = (path for path in self._snapshot.rglob("*") if path.is_file())
            return [path.relative_to(self._snapshot).as_posix() for path in files]

    def confirm_absent(self, name: str) -> None:
        """For a file that `download` did not find: report it if it may only be missing from the cache."""
        if not self._outage or self._cached(name) is not None:  # the cache also records what is absent
            return
        if _status(self._outage) and _is_transient(self._outage):
            raise self._explain(self._outage, name) from self._outage
        message = f"{self.repo_id}: loading without {name}, which is not cached ({_reason(self._outage)})"
        warnings.warn(message, stacklevel=2)

    def unavailable(self, wanted: str) -> OSError | None:
        """Why the Hub was not asked for `wanted`, if it was not."""
        return self._explain(self._outage, wanted) if self._outage else None

    def _cached(self, name: str) -> object:
        return huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.revision)

    @cached_property
    def _snapshot(self) -> Path | None:
        """The cache's folder for this revision, however few of its files are there."""
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return Path(
                huggingface_hub.snapshot_download(
                    self.repo_id, revision=self.revision, local_files_only=True, ignore_patterns="*"
                )
            )
        return None

    @cached_property
    def _outage(self) -> Exception | None:
        """Why a cached repository cannot be read from the Hub.

        One request decides for the whole load. `hf_hub_download` would back off and retry for every
        optional file that is not in the cache.
        """
        if self._snapshot is None:
            return None
        url = huggingface_hub.hf_hub_url(self.repo_id, constants.CONFIG_NAME, revision=self.revision)
        try:
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except _HUB_ERRORS as error:
            return None if _is_not_found(error) or isinstance(error, errors.RevisionNotFoundError) else error
        return None

    @contextlib.contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except errors.HFValidationError as error:
            raise FileNotFoundError(f"{self.repo_id} is neither a folder nor a model on the Hub") from error
        except _HUB_ERRORS as error:
            raise self._explain(error, wanted) from error

    def _explain(self, error: BaseException, wanted: str) -> OSError:
        """A one-line error, in place of huggingface_hub's paragraphs."""
        error = _cause(error)
        name, log_in = self.repo_id, "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(f"{name} is gated: accept its licence on the Hub, then {log_in}")
        if isinstance(error, errors.RevisionNotFoundError):
            return FileNotFoundError(f"{name} has no branch, tag or commit {self.revision!r}")
        if isinstance(error, errors.RepositoryNotFoundError):
            return FileNotFoundError(
                f"{name} is neither a folder nor a model on the Hub; if it is private, {log_in}"
            )
        if _status(error) in (401, 403):
            return PermissionError(f"access to {name} was denied ({_reason(error)}); {log_in}")
        return HubUnavailableError(f"could not get {wanted} of {name} from the Hub: {_reason(error)}")


def _cause(error: BaseException) -> BaseException:
    """huggingface_hub reports most failed requests as a miss in its cache."""
    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error


def _is_not_found(error: BaseException) -> bool:
    """A 404 for the file itself. Mirrors send it without the header that makes it `EntryNotFound`."""
    error = _cause(error)
    elsewhere = isinstance(error, (errors.RepositoryNotFoundError, errors.RevisionNotFoundError))
    return _status(error) == 404 and not elsewhere


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_transient(error: BaseException) -> bool:
    status = _status(error)
    return status is None or status == 429 or status >= 500


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"HTTP {status}"
    return " ".join(f"{type(error).__name__}: {error}".split())
