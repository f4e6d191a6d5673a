"""Every other process that the benchmark runs on the GPU.

On an H100 our decode step gets about 3% quicker once two CUDA contexts have been alive together. So the GPU
has one process at a time: rivals, servers and cold starts all run, one after another, before this process
makes its own context. That also leaves each of them all the memory and all the cores.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar

from fusewright.bench.results import Mismatch

T = TypeVar("T")
Command = Sequence[str | Path]

STOP_SECONDS = 60
SHOWN_CHARACTERS = 8000  # vLLM prints its engine's traceback, which has the cause, before its own
_gpu_is_ours = ContextVar("gpu_is_ours", default=False)


@contextlib.contextmanager
def gpu_to_ourselves() -> Iterator[None]:
    """This process uses the GPU inside the block, so starting another there is a bug."""
    token = _gpu_is_ours.set(True)
    try:
        yield
    finally:
        _gpu_is_ours.reset(token)


def call(function: Callable[..., T], *arguments: Any, environment: Mapping[str, str] | None = None) -> T:
    """In a fresh interpreter, which has exited when this returns. What it prints goes to standard error."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "call.pickle").write_bytes(pickle.dumps((function, arguments)))
        with _start([sys.executable, "-m", __name__, file], environment, stdout=2) as process:
            if status := process.wait():
                raise ChildProcessError(f"its process ended with status {status}")
        return pickle.loads(file.read_bytes())


def run(name: str, command: Command, environment: Mapping[str, str] | None = None, **options: Any) -> str:
    """Returns the program's output, once it and all its children have exited."""
    with _start(command, environment, **_CAPTURE, **options) as process:
        output = process.communicate()[0]
    if process.returncode:
        raise _failure(name, output)
    return output


@contextlib.contextmanager
def background(
    name: str, command: Command, environment: Mapping[str, str], **options: Any
) -> Iterator[Callable[[], None]]:
    """Yields a function that raises if the program has ended. After the block, it and its children have.

    A wrong answer or a broken connection in the block is raised with the end of the program's output.
    """
    with ThreadPoolExecutor(1) as pool, _start(command, environment, **_CAPTURE, **options) as process:
        assert process.stdout is not None
        output = pool.submit(process.stdout.read)  # ends when the last child has closed the pipe

        def check_alive() -> None:
            if process.poll() is not None:
                raise _failure(name, output.result())

        try:
            yield check_alive
        except (Mismatch, ConnectionError, TimeoutError, HTTPException) as error:
            _stop(process)
            raise _failure(name, output.result(), f" ({error})") from error


_CAPTURE: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}


@contextlib.contextmanager
def _start(
    command: Command, environment: Mapping[str, str] | None, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    if _gpu_is_ours.get():
        raise RuntimeError(
            f"{command[0]} would be a second process on the GPU; start it in its job's `before`"
        )
    with subprocess.Popen(command, env={**os.environ, **(environment or {})}, **options) as process:
        try:
            yield process
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()  # and not yet `kill`, so that it can stop its own children
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        process.kill()


def _failure(name: str, output: str, cause: str = "") -> ChildProcessError:
    return ChildProcessError(f"{name} failed{cause}:\n{output[-SHOWN_CHARACTERS:]}")


def _answer(file: Path) -> None:
    function, arguments = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
