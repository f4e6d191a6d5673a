"""Fused GPU kernels for small models and small layers."""

import importlib
from typing import TYPE_CHECKING, Any

from fusewright import nn, testing
from fusewright.nn import expand_streams, reduce_streams
from fusewright.ops import (
    ffn,
    fourier_features,
    gate_up_swiglu,
    linear_gelu,
    mhc_post,
    mhc_pre,
    qkv_projection,
    sample,
    sinkhorn,
    stream_mix,
    top_k,
)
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
    "expand_streams",
    "ffn",
    "fourier_features",
    "gate_up_swiglu",
    "linear_gelu",
    "load",
    "mhc_post",
    "mhc_pre",
    "nn",
    "qkv_projection",
    "reduce_streams",
    "sample",
    "sinkhorn",
    "stream_mix",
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
