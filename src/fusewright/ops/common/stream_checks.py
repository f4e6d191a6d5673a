"""Argument check shared by the hyper-connection ops."""

from typing import Any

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
