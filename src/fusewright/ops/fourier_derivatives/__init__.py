"""An MLP on Fourier features, with its first and second derivatives, for `nn.FourierMLP`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.fourier_derivatives import reference
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

ACTIVATIONS = ("tanh", "sin", "silu")
MAX_FUSED_IN_FEATURES, MAX_FUSED_HIDDEN_SIZE, MAX_FUSED_DEPTH = 4, 128, 8

_checks = Checks("fourier_derivatives")


def fourier_derivatives(
    x: Tensor, b: Tensor, *layers: Tensor, activation: str = "tanh", hessian: bool = False
) -> tuple[Tensor, ...]:
    """Return `u[..., out]`, and ∂u/∂xᵢ and ∂²u/∂xᵢ² as `[..., out, in]`.

    With `hessian` the last is ∂²u/∂xᵢ∂xⱼ, as `[..., out, in, in]`. `layers` are the six tensors of
    `reference.Layers`. If `b` has no frequencies, the first layer takes `x` itself.
    """
    return _op(x, b, *layers, activation, hessian)


def _check(x: Tensor, b: Tensor, *layers_and_options: Any) -> None:
    *layers, activation, _ = layers_and_options
    first_weight, first_bias, hidden_weight, hidden_bias, last_weight, last_bias = layers
    _checks.float_tensor("x", x)
    _checks.matching("b", b, x, (x.shape[-1], "frequencies"), or_float32=True)
    _checks.matching("first_weight", first_weight, x, ("width", 2 * b.shape[1] or len(b)), or_float32=True)
    hidden_size = first_weight.shape[0]
    _checks.matching("first_bias", first_bias, x, (hidden_size,), or_float32=True)
    _checks.matching("hidden_weight", hidden_weight, x, ("layers", hidden_size, hidden_size), or_float32=True)
    _checks.matching("hidden_bias", hidden_bias, x, (hidden_weight.shape[0], hidden_size), or_float32=True)
    _checks.matching("last_weight", last_weight, x, ("outputs", hidden_size), or_float32=True)
    _checks.matching("last_bias", last_bias, x, (last_weight.shape[0],), or_float32=True)
    _checks.choice("activation", activation, ACTIVATIONS)


def _is_supported(
    x: Tensor, b: Tensor, first_weight: Tensor, first_bias: Tensor, hidden_weight: Tensor, *_: object
) -> bool:
    return (
        x.shape[-1] <= MAX_FUSED_IN_FEATURES
        and len(first_weight) <= MAX_FUSED_HIDDEN_SIZE
        and len(hidden_weight) < MAX_FUSED_DEPTH
    )


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *args: Any) -> tuple[Tensor | None, ...]:
    needs_grad_x, needs_grad_b = needs[:2]
    return mask_grads(_gradients(*grads, *args, needs_grad_x or needs_grad_b), needs)


_ARGUMENTS = (
    "Tensor x, Tensor b, Tensor first, Tensor first_bias, Tensor hidden, Tensor hidden_bias, Tensor last,"
    " Tensor last_bias, str activation, bool hessian"
)
_op = Op(
    f"fourier_derivatives({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.fourier_derivatives,
    backward=_backward,
    is_supported=_is_supported,
    limits=f"up to {MAX_FUSED_IN_FEATURES} inputs, a width of {MAX_FUSED_HIDDEN_SIZE}"
    f" and a depth of {MAX_FUSED_DEPTH}",
    decomposition=reference.fourier_derivatives,
)
# The gradients of x and b are empty unless `needs_grad_features`.
_gradients = Op(
    f"fourier_derivatives_gradients(Tensor grad_u, Tensor grad_du, Tensor grad_d2u, {_ARGUMENTS},"
    f" bool needs_grad_features) -> ({', '.join(['Tensor'] * 8)})",
    reference=reference.gradients,
    plan="fourier_derivatives.backward:plan",
)
