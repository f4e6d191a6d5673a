"""The SwiGLU activation."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.ops.swiglu import reference
from fusewright.runtime.autocast import is_autocasting, promoted_alike
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import only_needed
from fusewright.runtime.op import Op

_checks = Checks("swiglu")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    if is_autocasting():
        gate, up = promoted_alike(gate, up)
    return _op(gate, up)


def _check(gate: Tensor, up: Tensor) -> None:
    _checks.floats("gate", gate)
    _checks.beside("up", up, gate, tuple(gate.shape))


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Tensor) -> tuple[Tensor | None, ...]:
    return only_needed(_gradients(grads[0], *args), needs)


_op = Op(
    "swiglu(Tensor gate, Tensor up) -> Tensor", check=_check, reference=reference.swiglu, backward=_backward
)
_gradients = Op(
    "swiglu_gradients(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    reference=reference.gradients,
    plan="swiglu.kernels:plan_backward",
)
