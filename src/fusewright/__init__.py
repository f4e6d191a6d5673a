"""Fused GPU kernels for small models and small layers."""

import importlib
from typing import TYPE_CHECKING, Any

from fusewright import nn, optim, testing
from fusewright.nn import expand_streams, reduce_streams
from fusewright.ops import (
    QuantizedWeight,
    add_rms_norm,
    attention,
    cross_entropy,
    dequantize,
    ffn,
    fourier_features,
    gate_up_swiglu,
    linear_cross_entropy,
    linear_gelu,
    mhc_post,
    mhc_pre,
    qkv_projection,
    quantize,
    quantized_linear,
    rms_norm,
    rope,
    sample,
    sinkhorn,
    stream_mix,
    swiglu,
    top_k,
)
from fusewright.runtime.backend import backend

if TYPE_CHECKING:
    from fusewright import webgpu
    from fusewright.hf import PatchReport, patch, unpatch
    from fusewright.llm import LLM, Chat, Completion, Stream, load

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Chat",
    "Completion",
    "PatchReport",
    "QuantizedWeight",
    "Stream",
    "add_rms_norm",
    "attention",
    "backend",
    "cross_entropy",
    "dequantize",
    "expand_streams",
    "ffn",
    "fourier_features",
    "gate_up_swiglu",
    "linear_cross_entropy",
    "linear_gelu",
    "load",
    "mhc_post",
    "mhc_pre",
    "nn",
    "optim",
    "patch",
    "qkv_projection",
    "quantize",
    "quantized_linear",
    "reduce_streams",
    "rms_norm",
    "rope",
    "sample",
    "sinkhorn",
    "stream_mix",
    "swiglu",
    "testing",
    "top_k",
    "unpatch",
    "webgpu",
]


def __getattr__(name: str) -> Any:
    if name == "webgpu":
        return importlib.import_module("fusewright.webgpu")
    # These import transformers, which takes seconds, so they load on first use.
    if name in __all__:
        subpackage = "hf" if name in ("PatchReport", "patch", "unpatch") else "llm"
        return getattr(importlib.import_module(f"fusewright.{subpackage}"), name)
    raise AttributeError(f"module 'fusewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
