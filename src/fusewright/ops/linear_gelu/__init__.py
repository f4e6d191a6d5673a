"""A linear layer with its activation applied before the result leaves the chip."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.ops.common.linear import linear_gradients
from fusewright.ops.linear_gelu import reference
from fusewright.runtime import gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import matrix_shape
from fusewright.runtime.op import Function, Op

_checks = Checks("linear_gelu")


def linear_gelu(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, approximate: str = "none"
) -> Tensor:
    """Return `gelu(x @ weight.T + bias)`: the erf form, or with `approximate="tanh"` the tanh form."""
    _checks.choice("approximate", approximate, ("none", "tanh"))
    x, weight, bias = autocast_like_linear(x, weight, bias)
    return linear_activation(x, weight, bias, "gelu" if approximate == "none" else "gelu_tanh")


def linear_activation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    keep = gradients.wanted(x, weight, bias)
    replayed = keep and (
        is_compiling() or (getattr(x, "is_cuda", False) and torch.cuda.is_current_stream_capturing())
    )
    return _op(x, weight, bias, activation, keep, replayed)[0]


def plan_linear_activation(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Function:
    """`linear_activation` for checked arguments like these. Where PyTorch runs it, it adds no host time."""
    activate = reference.ACTIVATIONS[activation]
    left_to_pytorch = (
        x.is_cuda
        and not is_compiling()
        and requested_backend() == "auto"
        and not _wins(x, weight, bias, activation, gradients.wanted(x, weight, bias), False)
    )

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if left_to_pytorch and not torch._C._cuda_isCurrentStreamCapturing():
            return activate(F.linear(x, weight, bias))
        return linear_activation(x, weight, bias, activation)

    return run


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> None:
    _checks.floats("x", x)
    _checks.beside("weight", weight, x, ("outputs", x.shape[-1]))
    if bias is not None:
        _checks.beside("bias", bias, x, (weight.shape[0],))


def _wins(x: Tensor, weight: Tensor, _: Tensor | None, activation: str, keep: bool, replayed: bool) -> bool:
    """By measurements on an H100."""
    rows, width = matrix_shape(x)
    if keep:
        # A backward pass in Python costs the host more than our kernels save the GPU, unless the host
        # is out of the picture or the products are long enough to hide it.
        return replayed or rows * weight.numel() >= 2**36
    if x.dtype == torch.float32:
        return rows == 1
    return rows <= 16 or width <= 1536  # past that, cuBLAS gains more than the fusion saves


def _backward(
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    keep: bool,
    replayed: bool,
    before: Tensor,
) -> tuple[Tensor | None, ...]:
    grad_before, sums = _through_activation(grads[0], before, activation)
    grad_bias = sums.sum(0) if needs[2] else None
    return *linear_gradients(needs, (grad_before,), x, (weight,)), grad_bias, None, None, None


# The second result is the activation's input if `keep`, for the backward pass, and otherwise empty.
# `replayed` says that the call is being compiled or captured.
_op = Op(
    "linear_gelu(Tensor x, Tensor weight, Tensor? bias, str activation, bool keep, bool replayed)"
    " -> (Tensor, Tensor)",
    check=_check,
    reference=reference.linear_activation,
    backward=_backward,
    saved_outputs=(1,),
    wins=_wins,
)
_through_activation = Op(
    "activation_backward(Tensor grad, Tensor before, str activation) -> (Tensor, Tensor)",
    reference=reference.activation_backward,
    plan="linear_gelu.kernels:plan_backward",
)
