"""A server as a process: its model, its socket, and how it ends."""

import contextlib
import gc
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI

from fusewright.llm import load
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.server import limits
from fusewright.server.app import create_app
from fusewright.server.settings import Settings
from fusewright.webgpu.adapters import prefers_webgpu

# The engine gives up the GIL several times a step, and each time waits this long for a busy thread to return
# it. Python's default of 5 ms is several decode steps.
SWITCH_INTERVAL = 1e-4
SEND_BUFFER_BYTES = 2**17  # Linux would grow it to megabytes, and so hide a client that has stopped reading


def load_app(source: Any, settings: Settings, **loading: Any) -> FastAPI:
    """Load the model for serving, and tune the interpreter, in a process that will do nothing else."""
    device = loading.get("device", "auto")
    is_paged = device != "webgpu" and not (device == requested_backend() == "auto" and prefers_webgpu())
    loading = {"continuous_batching": True, "prefix_caching": is_paged, "speculate": "auto", **loading}
    llm = load(source, **loading)
    app = create_app(llm, settings)
    llm.warmup(llm.max_batch)
    llm.token_bytes(0)  # builds the table, as the second request does that of the grammars
    prompt = [{"role": "user", "content": "Hi"}] if llm.tokenizer.chat_template else "Hi"
    with contextlib.suppress(ValueError, FloatingPointError):  # requests will get the same error
        llm.generate(prompt, max_new_tokens=2)
        llm.generate(prompt, max_new_tokens=2, regex=".")
    tune_interpreter()
    return app


def tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)
    gc.freeze()  # or a full collection would stall every stream while it walks PyTorch and transformers


def bind(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use is reported at once. It does not listen yet."""
    Checks("serve").integer("port", port, 0, 65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_error:
            listener = on_error.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            listener.bind(address)
            on_error.pop_all()
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


class Server(uvicorn.Server):
    """Ends after a signal, when the open requests have been answered, or when the engine has failed."""

    def __init__(self, app: FastAPI, on_ready: Callable[[], None]) -> None:
        self.service, self._on_ready = app.state.service, on_ready
        config = uvicorn.Config(
            app,
            http="h11",  # httptools puts no bound on a request's headers
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_level="warning",
            access_log=False,  # a URL may hold a key
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they close it first
            timeout_graceful_shutdown=limits.DRAIN_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self, listener: socket.socket) -> None:
        signal.signal(signal.SIGTERM, self.handle_exit)  # uvicorn raises it again once it has drained
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.service.failure is not None
