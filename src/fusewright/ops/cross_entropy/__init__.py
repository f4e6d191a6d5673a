"""Cross-entropy over the last dimension, without materialising the probabilities."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.cross_entropy import reference
from fusewright.ops.cross_entropy.checks import check_labels, check_loss
from fusewright.runtime.checks import Checks
from fusewright.runtime.gradients import mask_grads
from fusewright.runtime.op import Op

_checks = Checks("cross_entropy")


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The float32 loss of `logits[..., classes]` for the integer labels `target[...]`.

    With `softcap`, the logits first become `softcap·tanh(logits / softcap)`. If every label is ignored,
    the loss and gradients are 0. An out-of-range label raises on the CPU, and gives NaN on a GPU.
    """
    args = (logits, target, ignore_index, reduction, label_smoothing, softcap)
    if getattr(target, "is_cpu", False):
        _check(*args)
        check_labels(_checks, target, logits.shape[-1], ignore_index)
    return _op(*args)[0]


def _check(logits: Tensor, target: Tensor, *options: Any) -> None:
    _checks.float_tensor("logits", logits)
    check_loss(_checks, logits, logits.shape[-1], target, *options)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> tuple[Tensor | None, ...]:
    return mask_grads([_gradient(*saved, grads[0])], needs)


OPTIONS_SCHEMA = "int ignore_index, str reduction, float label_smoothing, float? softcap"
# The other outputs are `lse`, each row's logsumexp as two terms (row_max and log Σ exp(logits − row_max)),
# and the reduction's divisor.
_op = Op(
    f"cross_entropy(Tensor logits, Tensor target, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    check=_check,
    reference=reference.cross_entropy,
    backward=_backward,
    saved_outputs=(1, 2),
)
_gradient = Op(
    f"cross_entropy_gradient(Tensor logits, Tensor target, {OPTIONS_SCHEMA}, Tensor lse, Tensor divisor,"
    " Tensor grad) -> Tensor",
    reference=reference.gradient,
    plan="cross_entropy.kernels:plan_backward",
)
