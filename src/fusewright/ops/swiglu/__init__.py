"""The SwiGLU activation. Forward only, for the generator; not exported."""

from torch import Tensor

from fusewright.ops.swiglu import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.op import Op


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    return _op(gate, up)


def _check(gate: Tensor, up: Tensor) -> None:
    check = Checks("swiglu")
    check.floats("gate", gate)
    check.beside("up", up, gate, tuple(gate.shape))


_op = Op("swiglu(Tensor gate, Tensor up) -> Tensor", check=_check, reference=reference.swiglu)
