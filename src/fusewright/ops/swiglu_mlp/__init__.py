"""The whole Llama MLP, which recomputes its activation instead of saving it. Used by `patch`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.swiglu.reference import GATE_ACTIVATIONS
from fusewright.ops.swiglu_mlp import reference
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("swiglu_mlp")


def swiglu_mlp(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, activation: str = "silu"
) -> Tensor:
    """Return `(silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T`, or GeGLU with `activation="gelu_tanh"`."""
    return _op(*autocast_like_linear(x, w_gate, w_up, w_down), activation)[0]


def _check(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str) -> None:
    _checks.choice("activation", activation, GATE_ACTIVATIONS)
    _checks.float_tensor("x", x)
    _checks.matching("w_gate", w_gate, x, ("hidden", x.shape[-1]))
    _checks.matching("w_up", w_up, x, tuple(w_gate.shape))
    _checks.matching("w_down", w_down, x, ("outputs", w_gate.shape[0]))


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> tuple[Tensor | None, ...]:
    *inputs, activation, gate, up = saved
    return mask_grads(_gradients(grads[0], *inputs, gate, up, *needs[:4], activation), needs)


_ACTIVATION = 'str activation="silu"'
_TENSORS = "Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down"
# The last two outputs are the gate and up projections.
_op = Op(
    f"swiglu_mlp({_TENSORS}, {_ACTIVATION}) -> (Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.swiglu_mlp,
    backward=_backward,
    saved_outputs=(1, 2),
)
_gradients = Op(
    f"swiglu_mlp_gradients(Tensor grad, {_TENSORS}, Tensor gate, Tensor up, bool needs_grad_x,"
    f" bool needs_grad_w_gate, bool needs_grad_w_up, bool needs_grad_w_down, {_ACTIVATION})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=reference.gradients,
    plan="swiglu_mlp.kernels:plan_backward",
)
# The gradients of the contiguous matrices `gate` and `up`, and the activation if it is needed. Without
# `w_down`, `grad` is the activation's own gradient.
activation_gradients = Op(
    "swiglu_mlp_activation_gradients(Tensor grad, Tensor? w_down, Tensor gate, Tensor up,"
    " bool needs_activation, str activation) -> (Tensor, Tensor, Tensor)",
    reference=reference.activation_gradients,
    plan="swiglu_mlp.kernels:plan_activation_backward",
)
