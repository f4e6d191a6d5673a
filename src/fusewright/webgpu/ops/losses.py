"""Losses. In a backward pass, `grad_out` may be a number: 1.0 for the loss itself."""

from fusewright.ops.cross_entropy.checks import REDUCTIONS, check_options
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.elementwise import Operand, check_operand, mul, pointwise, same_shape
from fusewright.webgpu.ops.reduce import sum_all
from fusewright.webgpu.ops.rowwise import run_per_row
from fusewright.webgpu.tensor import Shape, Tensor


def mse_loss(self: Core, input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the squared error of `input` against `target`: its mean, its sum, or that of each element."""
    shape = same_shape(self, "mse_loss", None, input=input, target=target)
    Checks("mse_loss").choice("reduction", reduction, REDUCTIONS)
    losses = pointwise(self, "squared_difference", shape, input, target)
    return losses if reduction == "none" else sum_all(self, losses, scale=_reduction_scale(input, reduction))


def mse_loss_backward(
    self: Core, grad_out: Operand, input: Tensor, target: Tensor, *, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `mse_loss` for `input` and `target`. `grad_out` may be a number."""
    shape = same_shape(self, "mse_loss_backward", None, input=input, target=target)
    _check_grad_out(self, "mse_loss_backward", grad_out, shape, reduction)
    scale = mul(self, grad_out, 2 * _reduction_scale(input, reduction))
    grad_input = pointwise(self, "scaled_difference", shape, input, target, scale)
    return grad_input, mul(self, grad_input, -1.0)


def cross_entropy(
    self: Core, logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """Return the loss of `logits[..., classes]` for int32 labels. A label out of range gives NaN."""
    op = "cross_entropy"
    uniforms = _check_cross_entropy(
        self, op, logits, target, ignore_index, reduction, label_smoothing, softcap
    )
    losses = self.empty(target.shape)
    reads, writes = {"labels": target}, {"losses": losses}
    run_per_row(self, "cross_entropy", logits, reads, writes, uniforms, HAS_SOFTCAP=softcap is not None)
    if reduction == "none":
        return losses
    total = sum_all(self, losses)
    if reduction == "sum":
        return total
    return pointwise(self, "div_by_count", (), total, _count_labels(self, target, ignore_index))


def cross_entropy_backward(
    self: Core, grad_out: Operand, logits: Tensor, target: Tensor, *, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """Return the gradient of `cross_entropy` for `logits`. `grad_out` may be a number."""
    op = "cross_entropy_backward"
    uniforms = _check_cross_entropy(
        self, op, logits, target, ignore_index, reduction, label_smoothing, softcap
    )
    _check_grad_out(self, op, grad_out, target.shape, reduction)
    count = _count_labels(self, target, ignore_index) if reduction == "mean" else 1.0
    grad_losses = pointwise(self, "div_by_count", target.shape, grad_out, count)
    grad_logits = self.empty(logits.shape, op=op)
    reads, writes = {"labels": target, "grad": grad_losses}, {"out": grad_logits}
    run_per_row(self, "cross_entropy", logits, reads, writes, uniforms, HAS_SOFTCAP=softcap is not None)
    return grad_logits


def _check_cross_entropy(
    core: Core, op: str, logits: Tensor, target: Tensor, ignore_index: int, reduction: str,
    label_smoothing: float, softcap: float | None,
) -> dict[str, float]:  # fmt: skip
    """Returns the shader's uniforms."""
    core.check(op, "logits", logits, least_dims=1)
    core.check(op, "target", target, logits.shape[:-1], dtypes=("int32",))
    Checks(op).integer("the number of classes", logits.shape[-1], 1)
    check_options(Checks(op), ignore_index, reduction, label_smoothing, softcap)
    Checks(op).integer("ignore_index", ignore_index, -(2**31), 2**31 - 1)
    return {
        "ignore_index": int(ignore_index),
        "smoothing": float(label_smoothing),
        "softcap": float(softcap or 1),
    }


def _check_grad_out(core: Core, op: str, grad_out: Operand, shape: Shape, reduction: str) -> None:
    Checks(op).choice("reduction", reduction, REDUCTIONS)
    check_operand(core, op, "grad_out", grad_out, shape if reduction == "none" else ())


def _count_labels(core: Core, target: Tensor, ignore_index: int) -> Tensor:
    """The number of labels that are not ignored, as a scalar on the device."""
    mask, uniforms = core.empty(target.shape), {"count": target.size, "ignore_index": int(ignore_index)}
    core.run("label_mask", cdiv(target.size, 256), {"labels": target}, {"out": mask}, uniforms)
    return sum_all(core, mask)


def _reduction_scale(x: Tensor, reduction: str) -> float:
    return 1 / max(x.size, 1) if reduction == "mean" else 1.0
