"""Fused GPU kernels for small models and small layers."""

import importlib
from typing import TYPE_CHECKING, Any

from fusewright import nn, testing
from fusewright.ops import ffn, gate_up_swiglu, linear_gelu, qkv_projection, sample, top_k
from fusewright.runtime.backend import backend

if TYPE_CHECKING:
    from fusewright.llm import LLM, Chat, Completion, Stream, load

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Chat",
    "Completion",
    "Stream",
    "backend",
    "ffn",
    "gate_up_swiglu",
    "linear_gelu",
    "load",
    "nn",
    "qkv_projection",
    "sample",
    "testing",
    "top_k",
]


def __getattr__(name: str) -> Any:
    # The generator imports transformers, which takes seconds, so it loads on first use.
    if name in __all__:
        return getattr(importlib.import_module("fusewright.llm"), name)
    raise AttributeError(f"module 'fusewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
