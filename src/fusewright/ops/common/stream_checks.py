"""Argument handling shared by the hyper-connection ops."""

from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.checks import Checks

MAX_STREAMS = 16  # a thread keeps its columns of every stream in registers


def check_streams(checks: Checks, name: str, x: Any) -> int:
    """Check `x[..., num_streams, hidden_size]`, and return `num_streams`."""
    checks.float_tensor(name, x)
    if x.ndim < 2 or not 1 <= x.shape[-2] <= MAX_STREAMS or x.shape[-1] == 0:
        checks.fail(
            name,
            f"have shape [..., n, width] with n from 1 to {MAX_STREAMS} and width above 0",
            list(x.shape),
        )
    return x.shape[-2]


def promote_streams(checks: Checks, x: Any, name: str, update: Any) -> Any:
    """`x` in the dtype of `x + update`. They may differ only under autocast, which promotes additions."""
    if not isinstance(x, Tensor) or not isinstance(update, Tensor) or x.dtype == update.dtype:
        return x
    checks.float_tensor("x", x)
    if not is_autocasting():
        checks.fail(name, f"have the input's dtype, {x.dtype}", update.dtype, TypeError)
    return x.to(torch.promote_types(x.dtype, update.dtype))
