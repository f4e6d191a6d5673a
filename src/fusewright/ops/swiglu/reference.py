from torch import Tensor

from fusewright.ops.linear_gelu.reference import ACTIVATIONS, activation_grad
from fusewright.runtime.layout import upcast_all

GATE_ACTIVATIONS = ("silu", "gelu_tanh")


def swiglu(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def gradients(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    dtype = gate.dtype
    grad, gate, up = upcast_all(grad, gate, up)
    return activation_grad(grad * up, gate, activation).to(dtype), swiglu(gate, grad, activation).to(dtype)
