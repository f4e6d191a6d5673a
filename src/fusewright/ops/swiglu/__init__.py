"""The SwiGLU activation, and GeGLU."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.swiglu import reference
from fusewright.runtime.autocast import is_autocasting, promote_pair
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("swiglu")


def swiglu(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """Return `silu(gate) * up`, or GeGLU with `activation="gelu_tanh"`."""
    if is_autocasting():
        gate, up = promote_pair(gate, up)
    return _op(gate, up, activation)


def _check(gate: Tensor, up: Tensor, activation: str) -> None:
    _checks.choice("activation", activation, reference.GATE_ACTIVATIONS)
    _checks.float_tensor("gate", gate)
    _checks.matching("up", up, gate, tuple(gate.shape))


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Any) -> tuple[Tensor | None, ...]:
    return mask_grads(_gradients(grads[0], *args), needs)


_op = Op(
    'swiglu(Tensor gate, Tensor up, str activation="silu") -> Tensor',
    check=_check,
    reference=reference.swiglu,
    backward=_backward,
)
_gradients = Op(
    'swiglu_gradients(Tensor grad, Tensor gate, Tensor up, str activation="silu") -> (Tensor, Tensor)',
    reference=reference.gradients,
    plan="swiglu.kernels:plan_backward",
)
