"""Which code path runs: our Triton kernels or plain PyTorch."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fusewright.runtime import compat

BACKENDS = ("auto", "triton", "reference")
FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_VARIABLE = "FUSEWRIGHT_BACKEND"
RAW_VARIABLE = compat.raw_key(_VARIABLE)
_override: ContextVar[str | None] = ContextVar("fusewright_backend", default=None)
current_override = _override.get  # of the innermost `with` block, or None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose the code path, "auto", "triton" or "reference", inside a `with` block and for this thread.

    `auto` takes the fastest right path, `triton` runs our kernel or says why it can't, and `reference` is
    plain PyTorch. Outside any block, the environment variable `FUSEWRIGHT_BACKEND` decides.
    """
    token = _override.set(_validated(name, "backend"))
    try:
        yield
    finally:
        _override.reset(token)


def call_with_backend(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` under `backend(name)`, without the overhead of a context manager."""
    token = _override.set(name)
    try:
        return function(*args)
    finally:
        _override.reset(token)


def requested_backend() -> str:
    if name := current_override():
        return name
    if RAW_VARIABLE not in compat.raw_environment():
        return "auto"
    return _validated(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def _validated(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


def uses_kernels(user: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `user`, an op or a model, runs fused. Raises if `triton` was asked for and cannot run."""
    requested = requested_backend()
    if requested == "reference":
        return False
    if requested == "auto":
        return device.type == "cuda" and dtype in FUSED_DTYPES and triton_unavailable_reason(device) is None
    if dtype not in FUSED_DTYPES:
        raise TypeError(f"{user}: the triton backend takes float32, float16 or bfloat16, got {dtype}")
    if reason := triton_unavailable_reason(device):
        raise ValueError(f"{user}: the triton backend cannot run on {device}: {reason}")
    return True


@functools.cache
def triton_unavailable_reason(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on `device`, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (it exists for Linux only)"
    try:
        from fusewright.runtime.launch import unavailable_reason

        return unavailable_reason(device)
    except Exception as error:  # a broken install fails in many ways, and the reference path still works
        return f"Triton failed to start (it needs a C compiler and Python's headers): {error}"


def can_synchronize(device: torch.device) -> bool:
    """Whether the host may read a tensor's values: not while compiling, or capturing a CUDA graph."""
    return not (
        torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    )
