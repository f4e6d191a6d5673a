"""The LM head fused with cross-entropy, chunked over tokens."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.ops.common.linear import as_matrix
from fusewright.ops.cross_entropy import OPTIONS_SCHEMA, cross_entropy
from fusewright.ops.cross_entropy.checks import check_labels, check_loss
from fusewright.ops.linear_cross_entropy import reference
from fusewright.runtime import compat, gradients
from fusewright.runtime.autocast import autocast_like_linear
from fusewright.runtime.backend import can_synchronize, requested_backend
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import matrix_shape
from fusewright.runtime.op import Op

MIN_CHUNK_SIZE = 128  # tokens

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
    skip_ignored: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `cross_entropy(x @ weight.T + linear_bias, target, ...)` without materialising all logits.

    With `return_predictions` it returns the loss and each token's argmax, the lowest index on ties.
    A mean or sum computes its gradients in the forward pass, so call it under `no_grad` if none is needed.
    `skip_ignored` does no work for ignored labels, whose predictions are then `ignore_index`. To find them
    it waits for the device, so compiled code and CUDA graphs get the same results without the saving.
    """
    x, weight, bias = autocast_like_linear(x, weight, linear_bias)
    options = (ignore_index, reduction, label_smoothing, softcap)
    if skip_ignored or getattr(target, "is_cpu", False):
        _check(x, weight, bias, target, None, *options)
        if target.is_cpu:
            check_labels(_checks, target, len(weight), ignore_index)
    loss_of = _loss_of_labelled if skip_ignored else _loss
    loss, predictions = loss_of(x, weight, bias, target, options, bool(return_predictions))
    return (loss, predictions) if return_predictions else loss


def _loss_of_labelled(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: tuple[Any, ...], predict: bool
) -> tuple[Tensor, Any]:
    ignore_index, reduction = options[:2]
    labelled = target.long() != ignore_index
    if not can_synchronize(x.device) or compat.is_transformed():
        loss, predictions = _loss(x, weight, bias, target, options, predict)
        return loss, predictions.where(labelled, ignore_index) if predict else None
    rows = labelled.flatten().nonzero()[:, 0]
    x, labels = as_matrix(x).index_select(0, rows), target.flatten()[rows]
    loss, predictions = _loss(x, weight, bias, labels, options, predict)

    def scatter(values: Tensor, fill: int) -> Tensor:
        return values.new_full((target.numel(),), fill).index_copy(0, rows, values).view(target.shape)

    loss = scatter(loss, 0) if reduction == "none" else loss
    return loss, scatter(predictions, ignore_index) if predict else None


def _loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: tuple[Any, ...], predict: bool
) -> tuple[Tensor, Any]:
    ignore_index, reduction, label_smoothing, softcap = options
    args: tuple[Any, ...] = (x, weight, bias, target, None, *options)
    if _should_materialize_logits(x, weight):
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
        return loss, logits.argmax(-1) if predict else None
    needs_grad = [reduction != "none" and gradients.requires_grad(arg) for arg in (x, weight, bias)]
    loss, predictions, *_ = _op(*args, predict, *needs_grad)
    return loss, predictions


def _should_materialize_logits(x: Any, weight: Any) -> bool:
    """Under `auto`: if they fit in the smallest chunk, or are smaller than the weight's float32 gradient."""
    if is_compiling() or not (isinstance(x, Tensor) and x.is_cuda and x.ndim):
        return False
    max_tokens = max(MIN_CHUNK_SIZE, x.shape[-1] * gradients.requires_grad(weight))
    return (
        matrix_shape(x)[0] <= max_tokens
        and requested_backend() == "auto"
        and not compat.may_hook_saved_tensors()
    )


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, grad_losses: Tensor | None,
    ignore_index: int, reduction: str, smoothing: float, softcap: float | None, *_: bool,
) -> None:  # fmt: skip
    _checks.float_tensor("x", x)
    _checks.matching("weight", weight, x, ("classes", x.shape[-1]))
    if bias is not None:
        _checks.matching("linear_bias", bias, x, (weight.shape[0],))
    check_loss(_checks, x, weight.shape[0], target, ignore_index, reduction, smoothing, softcap)


def _backward(
    needs: Sequence[bool], grads: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None,
    target: Tensor, grad_losses: Tensor | None, ignore_index: int, reduction: str, smoothing: float,
    softcap: float | None, predict: bool, needs_grad_x: bool, needs_grad_weight: bool, needs_grad_bias: bool,
    scale: Tensor, *accs: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    if reduction == "none":  # the per-token gradients are known only now, so run the op again
        options = (ignore_index, reduction, smoothing, softcap)
        outputs = _op(x, weight, bias, target, grads[0], *options, False, *needs[:3])
        scale, accs = outputs[2], outputs[3:]
    else:
        scale = scale * grads[0]
    input_grads = [
        _scale_gradient(acc, scale, x.dtype) if need else None for acc, need in zip(accs, needs, strict=False)
    ]
    return gradients.mask_grads(input_grads, needs)


# The outputs are the loss, the predictions, a scalar `scale`, and three float32 accumulators which, times
# `scale`, are the gradients of x, weight and bias. Outputs that are not requested are empty. `grad_losses`
# weights each token's loss in the accumulators.
_op = Op(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? grad_losses,"
    f" {OPTIONS_SCHEMA}, bool predict, bool needs_grad_x, bool needs_grad_weight, bool needs_grad_bias)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.linear_cross_entropy,
    backward=_backward,
    saved_outputs=(2, 3, 4, 5),
)
_scale_gradient = Op(
    "scaled_gradient(Tensor acc, Tensor scale, ScalarType dtype) -> Tensor",
    reference=lambda acc, scale, dtype: (acc * scale).to(dtype),
    plan="linear_cross_entropy.kernels:plan_scale_gradient",
)
