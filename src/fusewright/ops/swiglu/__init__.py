"""The SwiGLU activation."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.ops.swiglu import reference
from fusewright.runtime.autocast import is_autocasting, promote_pair
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("swiglu")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    if is_autocasting():
        gate, up = promote_pair(gate, up)
    return _op(gate, up)


def _check(gate: Tensor, up: Tensor) -> None:
    _checks.float_tensor("gate", gate)
    _checks.matching("up", up, gate, tuple(gate.shape))


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Tensor) -> tuple[Tensor | None, ...]:
    return mask_grads(_gradients(grads[0], *args), needs)


_op = Op(
    "swiglu(Tensor gate, Tensor up) -> Tensor", check=_check, reference=reference.swiglu, backward=_backward
)
_gradients = Op(
    "swiglu_gradients(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    reference=reference.gradients,
    plan="swiglu.kernels:plan_backward",
)
