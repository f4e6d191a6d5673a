"""The ops. Each folder holds one: its public function, reference, kernels and spec."""

import importlib
import pkgutil

from fusewright.ops.add_rms_norm import add_rms_norm
from fusewright.ops.attention import attention
from fusewright.ops.cross_entropy import cross_entropy
from fusewright.ops.ffn import ffn
from fusewright.ops.fourier_features import fourier_features
from fusewright.ops.gate_up_swiglu import gate_up_swiglu
from fusewright.ops.gated_delta_rule import gated_delta_rule
from fusewright.ops.linear_cross_entropy import linear_cross_entropy
from fusewright.ops.linear_gelu import linear_gelu
from fusewright.ops.mhc_post import mhc_post
from fusewright.ops.mhc_pre import mhc_pre
from fusewright.ops.moe import moe
from fusewright.ops.qkv_projection import qkv_projection
from fusewright.ops.quantized_linear import QuantizedWeight, dequantize, quantize, quantized_linear
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.rope import rope
from fusewright.ops.sample import sample
from fusewright.ops.short_conv import short_conv
from fusewright.ops.sinkhorn import sinkhorn
from fusewright.ops.stream_mix import stream_mix
from fusewright.ops.swiglu import swiglu
from fusewright.ops.swiglu_mlp import swiglu_mlp
from fusewright.ops.top_k import top_k
from fusewright.runtime.spec import Spec

__all__ = [
    "QuantizedWeight",
    "add_rms_norm",
    "attention",
    "cross_entropy",
    "dequantize",
    "ffn",
    "fourier_features",
    "gate_up_swiglu",
    "gated_delta_rule",
    "linear_cross_entropy",
    "linear_gelu",
    "mhc_post",
    "mhc_pre",
    "moe",
    "qkv_projection",
    "quantize",
    "quantized_linear",
    "rms_norm",
    "rope",
    "sample",
    "short_conv",
    "sinkhorn",
    "specs",
    "stream_mix",
    "swiglu",
    "swiglu_mlp",
    "top_k",
]


def specs() -> dict[str, Spec]:
    """The spec of every op, by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "common")
    return {name: importlib.import_module(f"{__name__}.{name}.spec").SPEC for name in names}
