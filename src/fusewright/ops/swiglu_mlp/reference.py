from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.common.linear import as_matrix, linear_gradients
from fusewright.ops.swiglu import reference as swiglu
from fusewright.runtime.layout import grads_or_empty, without_autocast

# From the result's gradient, w_down, gate and up, to the gradients of those two, and the activation.
ThroughActivation = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


@without_autocast
def swiglu_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> tuple[Tensor, ...]:
    gate, up = F.linear(x, w_gate), F.linear(x, w_up)
    return F.linear(swiglu.swiglu(gate, up), w_down), gate.detach(), up.detach()


def gradients(*args: Any) -> tuple[Tensor, ...]:
    return gradients_by(_through_activation, *args)


@without_autocast
def gradients_by(through: ThroughActivation, grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (w_gate, w_up, w_down, gate, up), needs, grad = rest[:5], rest[5:], as_matrix(grad)
    grad_gate, grad_up, hidden = through(grad, w_down, as_matrix(gate), as_matrix(up))
    grad_down = grad.T @ hidden if needs[3] else None
    del hidden
    return grads_or_empty(
        (*linear_gradients(needs, (grad_gate, grad_up), x, (w_gate, w_up)), grad_down), (x, *rest[:3])
    )


def _through_activation(grad: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return *swiglu.gradients(grad @ w_down, gate, up), swiglu.swiglu(gate, up)
