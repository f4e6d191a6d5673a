"""User errors are reported in one line. Anything else is a bug, and keeps its traceback."""

import sys

import torch

from fusewright.bench.results import Mismatch, printable
from fusewright.webgpu import NoAdapterError

USER_ERRORS = (
    ValueError,
    TypeError,
    OSError,
    FloatingPointError,
    MemoryError,
    torch.OutOfMemoryError,
    Mismatch,
    NoAdapterError,
)


def report(problem: object, kind: str = "error") -> None:
    line = printable(" ".join(str(problem).split()))  # it may quote a model's files
    print(f"fusewright: {kind}: {line or type(problem).__name__}", file=sys.stderr)
