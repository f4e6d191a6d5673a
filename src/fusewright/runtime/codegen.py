"""Functions generated for one argument list, because a loop over the arguments takes three times as long."""

import functools
from types import CodeType
from typing import Any


def define(source: str, scope: dict[str, Any]) -> dict[str, Any]:
    """Run `source` with `scope` as its globals, and return those. Values belong in `scope`, never in text."""
    exec(_compile(source), scope)
    return scope


@functools.cache
def _compile(source: str) -> CodeType:
    return compile(source, "<fusewright>", "exec")
