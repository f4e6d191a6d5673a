"""The RMS norms of a patched model, alone and as part of another fusion."""

from typing import Any

import torch
from torch import Tensor

from fusewright.hf.binding import only_argument, settings_of
from fusewright.ops import rms_norm
from fusewright.ops.rms_norm import upcast_if_mixed
from fusewright.runtime.layout import upcast


def norm(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    x = only_argument(args, kwargs)
    out = rms_norm(x, upcast_if_mixed(scale_of(module), x), eps_of(module))
    if not settings_of(module)["norm_promotes"] or module.weight.dtype == out.dtype:
        return out
    return out.to(torch.promote_types(module.weight.dtype, out.dtype))


def scale_of(module: Any) -> Any:
    """What a patched norm multiplies by, if anything. 1 + w is float32, as 16 bits would round w away."""
    if not module.__dict__.get("with_scale", True):
        return None
    offset = settings_of(module)["norm_offset"]
    return upcast(module.weight) + offset if offset else module.weight


def eps_of(module: Any) -> float:
    return module.variance_epsilon if "variance_epsilon" in module.__dict__ else module.eps
