"""A server in a process of its own, and streaming clients for it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.bench.results import Mismatch

_MODEL_NAME = "bench"


@contextlib.contextmanager
def running_server(arguments: Sequence[str]) -> Iterator[int]:
    """`fusewright serve` on loopback. Yields its port once it listens."""
    command = [sys.executable, "-m", "fusewright", "serve", *arguments, "--port", "0"]
    command += ["--served-model-name", _MODEL_NAME]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if ready := re.match(r"Serving .*:(\d+)$", line):
                    yield int(ready[1])
                    return
            raise Mismatch(f"the server did not start: {line}")
        finally:
            process.kill()


class Streamed(NamedTuple):
    first_token_seconds: float
    events: list[bytes]  # parsed later, and so not while other clients are being timed

    @property
    def text(self) -> str:
        choices = (choice for event in self.events for choice in json.loads(event)["choices"])
        return "".join(choice["delta"].get("content", "") for choice in choices)

    @property
    def usage(self) -> dict[str, Any]:
        if "usage" not in (last := json.loads(self.events[-1])):
            raise Mismatch(f"a stream ended with {last}")
        return last["usage"]


class Client(http.client.HTTPConnection):
    """Keeps its connection open between requests."""

    def __init__(self, port: int) -> None:
        super().__init__("127.0.0.1", port)

    def chat(self, messages: Any, max_tokens: int, options: Mapping[str, Any]) -> Streamed:
        body = {"model": _MODEL_NAME, "messages": messages, "max_tokens": max_tokens, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        self.request(
            "POST", "/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        if (response := self.getresponse()).status != 200:
            raise Mismatch(f"the server answered {response.status}: {response.read().decode()}")
        received = b""
        while received.count(b"\n\n") < 2 and (
            piece := response.read1()
        ):  # the first event has only the role
            received += piece
        first_token_seconds = time.perf_counter() - start
        events = re.findall(rb"^data: ({.*)", received + response.read(), re.MULTILINE)
        return Streamed(first_token_seconds, events)
