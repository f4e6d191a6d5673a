"""Streaming clients for an OpenAI-compatible server on loopback."""

import contextlib
import http.client
import json
import re
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fusewright.bench.results import Mismatch

HOST, MODEL_NAME = "127.0.0.1", "bench"
TIMEOUT_SECONDS = 600


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until_healthy(port: int, check_alive: Callable[[], None]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        check_alive()
        with contextlib.suppress(ConnectionError, Mismatch):
            get(port, "/health")
            return
        time.sleep(0.02)
    raise Mismatch(f"the server did not start in {TIMEOUT_SECONDS} s")


def get(port: int, path: str) -> bytes:
    with contextlib.closing(Client(port)) as client:
        client.request("GET", path)
        return client.response().read()


class Streamed(NamedTuple):
    first_token_seconds: float
    events: list[bytes]  # parsed later, and so not while other clients are being timed

    @property
    def text(self) -> str:
        choices = (choice for event in self.events for choice in json.loads(event)["choices"])
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    @property
    def usage(self) -> dict[str, Any]:
        if not (last := json.loads(self.events[-1])).get("usage"):
            raise Mismatch(f"a stream ended with {last}")
        return last["usage"]


class Client(http.client.HTTPConnection):
    """Keeps its connection open between requests."""

    def __init__(self, port: int) -> None:
        super().__init__(HOST, port, TIMEOUT_SECONDS)

    def response(self) -> http.client.HTTPResponse:
        if (response := self.getresponse()).status != 200:
            raise Mismatch(f"the server answered {response.status}: {response.read().decode()}")
        return response

    def chat(self, messages: Any, max_tokens: int, options: Mapping[str, Any]) -> Streamed:
        body = {"model": MODEL_NAME, "messages": messages, "max_tokens": max_tokens, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        self.request(
            "POST", "/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        response, received = self.response(), b""
        # The first event has only the role.
        while received.count(b"\n\n") < 2 and (piece := response.read1()):
            received += piece
        first_token_seconds = time.perf_counter() - start
        events = re.findall(rb"^data: ({.*)", received + response.read(), re.MULTILINE)
        return Streamed(first_token_seconds, events)
