"""A model's head and its loss together, a chunk of tokens at a time."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.ops.cross_entropy import OPTIONS, cross_entropy
from fusewright.ops.cross_entropy.checks import check_labels, check_loss
from fusewright.ops.linear_cross_entropy import reference
from fusewright.runtime import compat, gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.backend import requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import matrix_shape
from fusewright.runtime.op import Op

LEAST_CHUNK = 128  # tokens

_checks = Checks("linear_cross_entropy")


@overload
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, return_predictions: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, return_predictions: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def linear_cross_entropy(  # type: ignore[misc]
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    return_predictions: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `cross_entropy(x @ weight.T + linear_bias, target, ...)` without holding all the logits.

    With `return_predictions` it returns the loss and each token's likeliest class, the lowest on ties.
    A mean or sum works out its gradients at once, so call it under `no_grad` if none is wanted.
    """
    x, weight, bias = autocast_like_linear(x, weight, linear_bias)
    args = (x, weight, bias, target, None, ignore_index, reduction, label_smoothing, softcap)
    if getattr(target, "is_cpu", False):
        _check(*args)
        check_labels(_checks, target, len(weight), ignore_index)
    if _has_few_tokens(x, weight):
        _check(*args)
        logits = F.linear(x, weight, bias)
        loss = cross_entropy(
            logits,
            target,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
        )
        return (loss, logits.argmax(-1)) if return_predictions else loss
    early = [reduction != "none" and gradients.requires_grad(arg) for arg in (x, weight, bias)]
    loss, predictions, *_ = _op(*args, bool(return_predictions), *early)
    return (loss, predictions) if return_predictions else loss


def _has_few_tokens(x: Any, weight: Any) -> bool:
    """Whether `auto` should hold the logits: they fit any chunk, or are less than a float32 gradient."""
    if is_compiling() or not (isinstance(x, Tensor) and x.is_cuda and x.ndim):
        return False
    most = max(LEAST_CHUNK, x.shape[-1] * gradients.requires_grad(weight))
    return (
        matrix_shape(x)[0] <= most and requested_backend() == "auto" and not compat.may_hook_saved_tensors()
    )


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, _: object, *options: Any) -> None:
    _checks.float_tensor("x", x)
    _checks.matching("weight", weight, x, ("classes", x.shape[-1]))
    if bias is not None:
        _checks.matching("linear_bias", bias, x, (weight.shape[0],))
    check_loss(_checks, x, weight.shape[0], target, *options[:4])


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> tuple[Tensor | None, ...]:
    tensors, options, (unit, *sums) = saved[:4], saved[5:9], saved[-4:]
    if options[1] == "none":  # only now are the tokens' weights known
        factor, *sums = _op(*tensors, grads[0], *options, False, *needs[:3])[2:]
    else:
        factor = unit * grads[0]
    found = [
        _scaled(total, factor, saved[0].dtype) if need else None
        for total, need in zip(sums, needs, strict=False)
    ]
    return gradients.mask_grads(found, needs)


# The results are the loss, the predictions, a `unit`, and float32 sums which times the unit are the gradients
# of x, weight and bias. Those not asked for are empty. `upstream` weighs each token's loss in the sums.
_op = Op(
    f"linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? upstream, {OPTIONS},"
    f" bool predict, bool for_x, bool for_weight, bool for_bias) -> ({', '.join(['Tensor'] * 6)})",
    check=_check,
    reference=reference.linear_cross_entropy,
    backward=_backward,
    saved_outputs=(2, 3, 4, 5),
)
_scaled = Op(
    "scaled_gradient(Tensor sums, Tensor factor, ScalarType dtype) -> Tensor",
    reference=lambda sums, factor, dtype: (sums * factor).to(dtype),
    plan="linear_cross_entropy.kernels:plan_scaled",
)
