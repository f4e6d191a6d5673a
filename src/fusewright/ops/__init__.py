"""The ops. Each folder holds one: its public function, reference, kernels and spec."""

import importlib
import pkgutil

from fusewright.ops.ffn import ffn
from fusewright.ops.gate_up_swiglu import gate_up_swiglu
from fusewright.ops.linear_gelu import linear_gelu
from fusewright.ops.qkv_projection import qkv_projection
from fusewright.ops.sample import sample
from fusewright.ops.top_k import top_k
from fusewright.runtime.spec import Spec

__all__ = ["ffn", "gate_up_swiglu", "linear_gelu", "qkv_projection", "sample", "specs", "top_k"]


def specs() -> dict[str, Spec]:
    """The spec of every op, by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "common")
    return {name: importlib.import_module(f"{__name__}.{name}.spec").SPEC for name in names}
