"""The gate and up projections of a SwiGLU MLP with its activation, in one launch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import is_skinny, linear_gradients
from fusewright.ops.gate_up_swiglu import reference
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import upcast
from fusewright.runtime.op import Op


def gate_up_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """Return `silu(x @ w_gate.T) * (x @ w_up.T)`.

    `x` is `[..., hidden_size]`, and both weights are `[intermediate_size, hidden_size]`.
    """
    return _op(*autocast_like_linear(x, w_gate, w_up))


def _check(x: Tensor, w_gate: Tensor, w_up: Tensor) -> None:
    check = Checks("gate_up_swiglu")
    check.float_tensor("x", x)
    check.matching("w_gate", w_gate, x, ("intermediate_size", x.shape[-1]))
    check.matching("w_up", w_up, x, tuple(w_gate.shape))


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, w_gate: Tensor, w_up: Tensor
) -> tuple[Tensor | None, ...]:
    # The kernel does not store gate and up, so they are recomputed.
    gate, up = upcast(F.linear(x, w_gate)), F.linear(x, w_up)
    sigmoid = gate.sigmoid()
    grad_up = grads[0] * (gate * sigmoid)
    grad_gate = grads[0] * (sigmoid * (1 + gate * (1 - sigmoid)) * up)
    return tuple(linear_gradients(needs, (grad_gate.to(x.dtype), grad_up.to(x.dtype)), x, (w_gate, w_up)))


def _is_profitable(x: Tensor, w_gate: Tensor, w_up: Tensor) -> bool:
    """Not for training, where `_backward` would repeat both matmuls."""
    return is_skinny(x) and not gradients.requires_grad(x, w_gate, w_up)


_op = Op(
    "gate_up_swiglu(Tensor x, Tensor w_gate, Tensor w_up) -> Tensor",
    check=_check,
    reference=reference.gate_up_swiglu,
    backward=_backward,
    is_profitable=_is_profitable,
)
