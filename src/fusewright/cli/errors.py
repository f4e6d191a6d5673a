"""User errors are reported in one line. Anything else is a bug, and keeps its traceback."""

import sys

import torch

from fusewright.bench.results import Mismatch
from fusewright.webgpu import NoAdapterError

USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, torch.OutOfMemoryError, Mismatch, NoAdapterError)


def report(problem: object, kind: str = "error") -> None:
    print(f"fusewright: {kind}: {' '.join(str(problem).split()) or type(problem).__name__}", file=sys.stderr)
