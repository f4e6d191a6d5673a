from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix, linear_gradients
from fusewright.ops.swiglu import reference as swiglu
from fusewright.runtime.layout import grads_or_empty, without_autocast

# (grad_out, w_down, gate, up) -> (grad_gate, grad_up, the recomputed activation)
ActivationBackward = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


@without_autocast
def swiglu_mlp(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str = "silu"
) -> tuple[Tensor, ...]:
    gate, up = F.linear(x, w_gate), F.linear(x, w_up)
    return F.linear(swiglu.swiglu(gate, up, activation), w_down), gate.detach(), up.detach()


def gradients(*args: Any) -> tuple[Tensor, ...]:
    return gradients_with(partial(activation_gradients, needs_activation=True, activation=args[-1]), *args)


@without_autocast
def gradients_with(
    activation_backward: ActivationBackward, grad: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor,
    w_down: Tensor, gate: Tensor, up: Tensor, *needs: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`needs` says which of x, w_gate, w_up and w_down need a gradient. The activation's name follows."""
    grad, needs_grad_w_down = as_matrix(grad), needs[3]
    grad_gate, grad_up, activation = activation_backward(grad, w_down, as_matrix(gate), as_matrix(up))
    grad_w_down = grad.T @ activation if needs_grad_w_down else None
    del activation
    grads = (*linear_gradients(needs[:3], (grad_gate, grad_up), x, (w_gate, w_up)), grad_w_down)
    return grads_or_empty(grads, (x, w_gate, w_up, w_down))


def activation_gradients(
    grad: Tensor, w_down: Tensor | None, gate: Tensor, up: Tensor, needs_activation: bool, activation: str
) -> tuple[Tensor, ...]:
    grad = grad if w_down is None else grad @ w_down
    return *swiglu.gradients(grad, gate, up, activation), swiglu.swiglu(gate, up, activation)
