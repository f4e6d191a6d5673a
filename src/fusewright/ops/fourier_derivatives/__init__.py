"""A network on Fourier features with its first and second derivatives, for `nn.FourierMLP`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.fourier_derivatives import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

ACTIVATIONS = ("tanh", "sin")
MAX_FUSED_INPUTS, MAX_FUSED_WIDTH, MAX_FUSED_DEPTH = 4, 128, 8

_checks = Checks("fourier_derivatives")


def fourier_derivatives(
    x: Tensor, b: Tensor, *layers: Tensor, activation: str = "tanh"
) -> tuple[Tensor, ...]:
    """Return `u[..., out]`, and ∂u/∂xᵢ and ∂²u/∂xᵢ² as `[..., out, in]`.

    `layers` are a weight and a bias each for the first layer, for the stack of the other hidden ones,
    and for the output.
    """
    return _op(x, b, *layers, activation)


def check(checks: Checks, x: Tensor, b: Tensor, *rest: Any) -> None:
    first, first_bias, hidden, hidden_bias, last, last_bias, activation = rest
    checks.float_tensor("x", x)
    checks.matching("b", b, x, (x.shape[-1], "frequencies"), or_float32=True)
    checks.matching("first_weight", first, x, ("width", 2 * b.shape[1]), or_float32=True)
    width = first.shape[0]
    checks.matching("first_bias", first_bias, x, (width,), or_float32=True)
    checks.matching("hidden_weight", hidden, x, ("layers", width, width), or_float32=True)
    checks.matching("hidden_bias", hidden_bias, x, (hidden.shape[0], width), or_float32=True)
    checks.matching("last_weight", last, x, ("outputs", width), or_float32=True)
    checks.matching("last_bias", last_bias, x, (last.shape[0],), or_float32=True)
    checks.choice("activation", activation, ACTIVATIONS)


def _is_supported(x: Tensor, b: Tensor, first: Tensor, _: Tensor, hidden: Tensor, *__: object) -> bool:
    return x.shape[-1] <= MAX_FUSED_INPUTS and len(first) <= MAX_FUSED_WIDTH and len(hidden) < MAX_FUSED_DEPTH


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Any) -> tuple[Tensor | None, ...]:
    return mask_grads(_gradients(*grads, *args, needs[0] or needs[1]), needs)


_ARGUMENTS = (
    "Tensor x, Tensor b, Tensor first, Tensor first_bias, Tensor hidden, Tensor hidden_bias, Tensor last,"
    " Tensor last_bias, str activation"
)
_op = Op(
    f"fourier_derivatives({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    check=lambda *args: check(_checks, *args),
    reference=reference.fourier_derivatives,
    backward=_backward,
    is_supported=_is_supported,
    decomposition=reference.fourier_derivatives,
)
# The gradients of x and b are empty unless `for_features`.
_gradients = Op(
    f"fourier_derivatives_gradients(Tensor grad_u, Tensor grad_du, Tensor grad_d2u, {_ARGUMENTS},"
    f" bool for_features) -> ({', '.join(['Tensor'] * 8)})",
    reference=reference.gradients,
    plan="fourier_derivatives.backward:plan",
)
