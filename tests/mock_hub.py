"""A Hub with one repository, in this process. It replaces the HTTP transport, so no request leaves."""

import contextlib
import hashlib
import importlib
import re
import time

import pytest
from huggingface_hub import constants, errors

httpx = importlib.import_module(errors.HTTPError.__module__.partition(".")[0])  # httpx, or its successor

REPO = "owner/model"
TOKEN = "hf_granted"


class MockHub:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.failures = {}  # from a pattern for a URL's path to a status, or to None for no connection
        self.access = "public"  # or "gated" or "private"
        self.is_mirror = False  # which sends no error codes, and has no API
        self.requests, self.waited = [], 0

    def publish(self, files, branch="main"):
        commit = self.refs[branch] = hashlib.sha1(f"{branch} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def sleep(self, seconds):
        self.waited += seconds

    def handle(self, request):
        self.requests.append(path := request.url.path)
        for pattern, status in self.failures.items():
            if re.search(pattern, path):
                if status is None:
                    raise httpx.ConnectError("Network is unreachable")
                return httpx.Response(status)
        route = re.fullmatch(rf"(?:/api/models)?/{REPO}/(resolve|tree)/([^/]+)/?(.*)", path)
        granted = request.headers.get("authorization") == f"Bearer {TOKEN}"
        if route is None or (self.access == "private" and not granted):
            return self._error(401, "RepoNotFound")
        action, revision, name = route.groups()
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return self._error(404, "RevisionNotFound")
        files = self.commits[commit]
        if action == "tree":
            entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
            return httpx.Response(404) if self.is_mirror else httpx.Response(200, json=entries)
        if self.access == "gated" and not granted:
            return self._error(401, "GatedRepo")
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return self._error(404, "EntryNotFound", headers)
        headers |= {"ETag": hashlib.sha1(files[name]).hexdigest(), "Content-Length": str(len(files[name]))}
        return httpx.Response(200, headers=headers, content=files[name] * (request.method == "GET"))

    def _error(self, status, code, headers=None):
        return httpx.Response(
            status, headers={} if self.is_mirror else {"X-Error-Code": code, **(headers or {})}
        )


@contextlib.contextmanager
def mock_hub(cache):
    hub = MockHub()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: hub.handle(request))
        patch.setattr(time, "sleep", hub.sleep)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("HF_TOKEN", "hf_no_access")
        yield hub
