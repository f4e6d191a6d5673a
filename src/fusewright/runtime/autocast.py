"""Casting arguments as autocast would."""

from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.compat import is_autocasting


def autocast_like_linear(*args: Any) -> tuple[Any, ...]:
    """Cast the tensors as autocast would for `F.linear`."""
    if not is_autocasting():
        return args
    return tuple(_autocast(arg) for arg in args)


def promote_pair(a: Any, b: Any) -> tuple[Any, Any]:
    """Promote two floating-point tensors to the dtype of their sum, as autocast would."""
    if not all(isinstance(arg, Tensor) and arg.is_floating_point() for arg in (a, b)) or a.dtype == b.dtype:
        return a, b
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def _autocast(arg: Any) -> Any:
    if not isinstance(arg, Tensor) or not arg.is_floating_point() or arg.dtype == torch.float64:
        return arg
    device_type = arg.device.type
    if not torch.is_autocast_enabled(device_type):
        return arg
    dtype = torch.get_autocast_dtype(device_type)
    return arg if arg.dtype == dtype else arg.to(dtype)  # a `to` that does nothing still takes 2 µs
