"""Fused GPU kernels for small models and small layers."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright import nn, optim, testing, webgpu
    from fusewright.graphs import capture
    from fusewright.hf import PatchReport, patch, unpatch
    from fusewright.llm import LLM, Chat, Completion, Stream, load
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
        gated_delta_rule,
        linear_cross_entropy,
        linear_gelu,
        mhc_post,
        mhc_pre,
        moe,
        qkv_projection,
        quantize,
        quantized_linear,
        rms_norm,
        rope,
        sample,
        short_conv,
        sinkhorn,
        stream_mix,
        swiglu,
        swiglu_mlp,
        top_k,
    )
    from fusewright.runtime.backend import backend

__version__ = "0.2.0"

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
    "capture",
    "cross_entropy",
    "dequantize",
    "expand_streams",
    "ffn",
    "fourier_features",
    "gate_up_swiglu",
    "gated_delta_rule",
    "linear_cross_entropy",
    "linear_gelu",
    "load",
    "mhc_post",
    "mhc_pre",
    "moe",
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
    "short_conv",
    "sinkhorn",
    "stream_mix",
    "swiglu",
    "swiglu_mlp",
    "testing",
    "top_k",
    "unpatch",
    "webgpu",
]


# Names load on first use: PyTorch and transformers take seconds to import, and `--help` needs neither.
_SUBMODULES = ("nn", "ops", "optim", "runtime", "testing", "webgpu")
_HOMES = {  # the other public names are ops
    "backend": "runtime.backend",
    "capture": "graphs",
    **dict.fromkeys(("expand_streams", "reduce_streams"), "nn"),
    **dict.fromkeys(("PatchReport", "patch", "unpatch"), "hf"),
    **dict.fromkeys(("LLM", "Chat", "Completion", "Stream", "load"), "llm"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"fusewright.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'fusewright' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fusewright.{_HOMES.get(name, 'ops')}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})


# An exported program needs the operators registered by `import fusewright`. Only our own command skips that.
if "torch" in sys.modules or not any(Path(arg).stem == "fusewright" for arg in sys.orig_argv):
    importlib.import_module("fusewright.nn")
