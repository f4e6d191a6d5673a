"""RMS normalisation. Forward only, for the generator; not exported."""

from torch import Tensor

from fusewright.ops.rms_norm import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op

MAX_WIDTH = 2**16


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return `x / sqrt(mean(x²) + eps) * weight` over the last dimension."""
    return _op(x, weight, eps)


def _check(x: Tensor, weight: Tensor | None, eps: float) -> None:
    check = Checks("rms_norm")
    check.floats("x", x)
    check.integer("the last dimension of x", x.shape[-1], 1, MAX_WIDTH)
    check.number("eps", eps, 0)
    if weight is not None:
        check.beside("weight", weight, x, (x.shape[-1],), or_float32=True)


_op = Op(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor", check=_check, reference=reference.rms_norm
)
